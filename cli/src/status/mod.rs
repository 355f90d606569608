//! `fenceline status`: asks a step's nodes through Slurm, which authenticates the user who asks.

mod answers;
mod report;
mod steps;

use crate::arguments::Status;
use crate::output::{self, Exit};
use crate::slurm::{self, Libslurm};
use answers::StatusClient;
use anyhow::{Context, Result};
use fenceline::transport::socket_name;
use report::{Report, StepReport};
use std::time::Duration;

pub fn run(options: &Status, json: bool) -> Result<Exit> {
    let steps = steps::find(&options.target)?;
    // A login host may have no slurm.conf of its own.
    let config = slurm::output_of("scontrol", &["show", "config"])?;
    let setting = |key| {
        let mut pairs = config.lines().filter_map(|line| line.split_once('='));
        pairs.find(|pair| pair.0.trim() == key).map(|pair| pair.1.trim())
    };
    let spool = setting("SlurmdSpoolDir").context("scontrol show config gives no SlurmdSpoolDir")?;
    let host = options.address.clone().map_or_else(slurm::host_name, Ok)?;
    let ports = setting("SrunPortRange").and_then(slurm::port_range);
    let mut client = StatusClient::open(Libslurm::open()?, host, ports)?;

    for step in &steps {
        client.ask(&step.nodes, format!("{spool}/{}", socket_name(step.job, step.id)))?;
    }
    let answers = client.collect(Duration::from_secs(options.timeout))?;
    let report = Report {
        steps: steps.iter().zip(answers).map(|(step, answers)| StepReport::new(step, answers)).collect(),
    };
    output::print(&report, json)?;
    Ok(Exit::fault_if(!report.steps.iter().all(StepReport::is_complete)))
}
