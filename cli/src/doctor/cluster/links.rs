//! Whether nodes reach each other on the ports that a step's links use.
//!
//! One task on each node listens, and prints its port. When all have, they are sent the list, call one another, and
//! print what fails. They keep listening until their input ends.

use super::nodes::{Node, Srun, first_error};
use crate::doctor::findings::Findings;
use crate::output::{Exit, fold_nodes};
use crate::slurm;
use anyhow::{Context, Result};
use fenceline::{step::text::counted, transport::DEFAULT_NODE_PORTS};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::{env, process::Stdio, thread, time::Duration};

/// In a larger partition, each node calls this many others, at even distances.
const MOST_CALLS: usize = 64;
const CONNECT_TIME: Duration = Duration::from_secs(3);
const TOPIC: &str = "links";

/// A line of a task's output.
#[derive(Serialize, Deserialize)]
enum Line {
    Listens { node: String, port: u16 },
    CannotCall { from: String, to: String, reason: String },
    Done,
}

#[derive(Serialize, Deserialize)]
struct Listener {
    node: String,
    address: String,
    port: u16,
}

pub fn examine(nodes: &[&Node], srun: &Srun, findings: &mut Findings) -> Result<()> {
    let config = slurm::output_of("scontrol", &["show", "config"])?;
    let ports =
        slurm::setting_in(&config, "SrunPortRange").and_then(slurm::port_range).unwrap_or(DEFAULT_NODE_PORTS);
    let ports = format!("{}-{}", ports.start(), ports.end());
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for &node in nodes {
        partitions.entry(Some(&node.partition).filter(|_| !srun.is_in_job)).or_default().push(node);
    }
    for nodes in partitions.values().filter(|nodes| nodes.len() > 1) {
        let names = fold_nodes(nodes.iter().map(|node| &*node.name).collect());
        eprintln!("testing the links between {}", counted(nodes.len(), "node"));
        match call_one_another(nodes, srun, &ports) {
            Err(error) => findings.warn(
                TOPIC,
                format!("not tested between {names}: {error:#}"),
                "the nodes need room for one step together, and this command at the same path",
            ),
            Ok(failures) if failures.is_empty() => findings.ok(TOPIC, format!("{names} reach each other")),
            Ok(failures) => {
                // Callers are folded for each callee, and then the callees that have the same callers.
                let mut alike = BTreeMap::<_, Vec<_>>::new();
                for ((to, reason), callers) in &failures {
                    alike
                        .entry((fold_nodes(callers.iter().map(String::as_str).collect()), reason))
                        .or_default()
                        .push(&**to);
                }
                for ((from, reason), to) in alike {
                    let text = format!("{from} cannot connect to {}: {reason}", fold_nodes(to));
                    findings.fault(
                        TOPIC,
                        text,
                        format!("let TCP {ports} through between nodes; steps go through Slurm meanwhile"),
                    );
                }
            }
        }
    }
    Ok(())
}

/// For each callee and reason, the callers that failed.
fn call_one_another(
    nodes: &[&Node],
    srun: &Srun,
    ports: &str,
) -> Result<BTreeMap<(String, String), Vec<String>>> {
    let mut errors = tempfile::tempfile()?;
    let mut command = srun.on(nodes, "none");
    command.arg("--kill-on-bad-exit").arg(env::current_exe()?).args(["call-nodes", ports]);
    let mut step =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone()?).spawn()?;
    let (mut input, output) = step.stdin.take().zip(step.stdout.take()).context("srun has no pipes")?;
    let addresses = BTreeMap::from_iter(nodes.iter().map(|node| (&node.name, &node.address)));
    let (mut listeners, mut failures, mut done) = (Vec::new(), BTreeMap::<_, Vec<_>>::new(), 0);
    let mut lines =
        BufReader::new(output).lines().map_while(Result::ok).flat_map(|line| serde_json::from_str(&line));
    while done < nodes.len() {
        match lines.next() {
            Some(Line::Listens { node, port }) => {
                let address = addresses.get(&node).map_or(node.clone(), |&address| address.clone());
                listeners.push(Listener { node, address, port });
                if listeners.len() == nodes.len() {
                    listeners.sort_by(|one, other| one.node.cmp(&other.node));
                    writeln!(input, "{}", serde_json::to_string(&listeners)?)?;
                }
            }
            Some(Line::CannotCall { from, to, reason }) => {
                failures.entry((to, reason)).or_default().push(from)
            }
            Some(Line::Done) => done += 1,
            None => break,
        }
    }
    drop(input);
    step.wait()?;
    let mut text = Vec::new();
    errors.rewind()?;
    errors.read_to_end(&mut text)?;
    anyhow::ensure!(done == nodes.len(), first_error(&text));
    Ok(failures)
}

/// The task's part.
pub fn call_nodes(ports: &str) -> Result<Exit> {
    let me = env::var("SLURMD_NODENAME").context("this is for fenceline doctor --cluster to run")?;
    let mut ports = slurm::port_range(ports).context("that is no range of ports")?;
    let listener = ports.find_map(|port| slurm::listen(port).ok()).context("no port of the range is free")?;
    let say = |line: Line| writeln!(io::stdout(), "{}", serde_json::to_string(&line)?);
    say(Line::Listens { node: me.clone(), port: listener.local_addr()?.port() })?;
    thread::spawn(move || listener.incoming().for_each(drop));

    let mut lines = io::stdin().lines();
    let mut others: Vec<Listener> = serde_json::from_str(&lines.next().context("the list did not come")??)?;
    let own_place = others.iter().position(|other| other.node == me).context("this node is not listed")?;
    others.rotate_left(own_place);
    let callees = others[1..].iter().step_by((others.len() - 1).div_ceil(MOST_CALLS).max(1));
    thread::scope(|scope| {
        for other in callees {
            let from = me.clone();
            scope.spawn(move || match call(other) {
                Ok(()) => Ok(()),
                Err(error) => {
                    say(Line::CannotCall { from, to: other.node.clone(), reason: error.to_string() })
                }
            });
        }
    });
    say(Line::Done)?;
    lines.for_each(drop);
    Ok(Exit::Success)
}

fn call(other: &Listener) -> io::Result<()> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in (&*other.address, other.port).to_socket_addrs()? {
        outcome =
            outcome.or_else(|_: io::Error| TcpStream::connect_timeout(&address, CONNECT_TIME).map(drop));
    }
    outcome
}
