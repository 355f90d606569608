//! The ports that nodes and srun listen on. Only this host is examined, so a firewall goes unnoticed.

use super::findings::Findings;
use crate::slurm::{conf::Conf, port_range};
use fenceline::{step::Settings, transport::DEFAULT_NODE_PORTS};
use std::{net::Ipv4Addr, net::TcpListener};

const TOPIC: &str = "ports";

const MOST_PROBES: usize = 256;
/// srun takes four for itself, Fenceline one in srun and one on each node.
const PORTS_OF_A_STEP: usize = 6;

pub fn examine(conf: &Conf, settings: &Settings, findings: &mut Findings) {
    let (range, users) = match conf.get("SrunPortRange") {
        None if !settings.direct_links => {
            return findings.ok(TOPIC, "nodes talk through Slurm; srun listens on an ephemeral port");
        }
        None => (DEFAULT_NODE_PORTS, "nodes; srun listens on an ephemeral port"),
        Some(entry) => match port_range(&entry.value) {
            Some(range) => (range, "nodes and srun (SrunPortRange)"),
            None => {
                let text = format!("{}: SrunPortRange={} is not a range of ports", entry.place, entry.value);
                return findings.fault(TOPIC, text, "write it as FIRST-LAST, such as 60001-63000");
            }
        },
    };
    let name = format!("TCP {}-{}", range.start(), range.end());
    let probes = range.clone().step_by(range.len().div_ceil(MOST_PROBES));
    let tried = probes.len();
    let free = probes.filter(|&port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok()).count();
    let text = format!("{name}: {free} of the {tried} ports tried are free");
    let remedy = "set SrunPortRange to a wide range that nothing else uses";
    if free < PORTS_OF_A_STEP {
        findings.fault(TOPIC, format!("{text}, and a step takes {PORTS_OF_A_STEP}"), remedy);
    } else if free < tried / 2 {
        findings.warn(TOPIC, text, remedy);
    } else {
        findings.ok(TOPIC, format!("a firewall must let {name} through to {users}"));
    }
}
