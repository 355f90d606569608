//! `fenceline doctor`: examines this host from its files alone, so it works while Slurm is down.

pub mod cluster;
mod daemons;
mod directories;
mod findings;
mod libraries;
mod plugins;
mod ports;
mod settings;

use crate::arguments::Doctor;
use crate::output::{self, Exit};
use crate::slurm::{self, conf::Conf};
use anyhow::Result;
use findings::{Findings, Level};
use serde::Serialize;
use std::path::{Path, PathBuf};
use std::{env, fmt};

#[derive(Serialize)]
struct Report {
    node: String,
    findings: Findings,
    settings: Vec<settings::InForce>,
}

pub fn run(options: &Doctor, json: bool) -> Result<Exit> {
    if options.cluster {
        return cluster::run(options, json);
    }
    let host = slurm::host_name()?;
    let host = host.split('.').next().unwrap_or_default();
    let node = options.node.clone().or_else(|| env::var("SLURMD_NODENAME").ok()).unwrap_or(host.into());
    let mut findings = Findings::default();

    let slurm_conf = read_slurm_conf(options, &mut findings);
    let glues =
        slurm_conf.as_ref().map(|(conf, _)| plugins::examine(conf, &mut findings)).unwrap_or_default();
    let (settings, in_force) =
        settings::examine(options.mpi_conf.as_deref(), slurm_conf.as_ref(), &glues, &mut findings);
    let installed =
        glues.first().and_then(|glue| glue.parent()).map_or_else(plugins::our_directory, Path::to_owned);
    libraries::examine(&installed, &settings, &mut findings);
    if let Some((conf, _)) = &slurm_conf {
        directories::examine(conf, &settings, &node, host, &mut findings);
        ports::examine(conf, &settings, &mut findings);
    }

    let report = Report { node, findings, settings: in_force };
    output::print(&report, json)?;
    Ok(Exit::fault_if(report.findings.count(Level::Fault) > 0))
}

/// The file's contents and its directory.
fn read_slurm_conf(options: &Doctor, findings: &mut Findings) -> Option<(Conf, PathBuf)> {
    const TOPIC: &str = "slurm.conf";
    let read = options.conf.clone().map_or_else(slurm::conf::locate, Ok).and_then(|file| {
        let home = file.parent().unwrap_or(Path::new("/")).to_owned();
        let conf = Conf::read(&file, &home)?;
        findings.ok(TOPIC, file.display());
        Ok((conf, home))
    });
    let remedy = "mend the file, or name the right one with SLURM_CONF or --conf";
    let (conf, home) = match read {
        Ok(read) => read,
        Err(error) => {
            findings.fault(TOPIC, format!("{error:#}"), remedy);
            return None;
        }
    };
    for (place, text) in &conf.unread {
        findings.fault(TOPIC, format!("{place}: Slurm cannot parse {text:?}"), "write it as Key=value");
    }
    Some((conf, home))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}", self.findings, settings::table(&self.settings))?;
        writeln!(f, "{} on {}", self.findings.counts(), output::printable(&self.node))
    }
}
