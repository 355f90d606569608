//! Finds a job's running steps and their nodes. It parses squeue's output, which is the same in every Slurm
//! release, while libslurm's structs are not.

use crate::{output::NotJobOwner, slurm, target::Target};
use anyhow::{Context, Result, bail, ensure};
use fenceline::step::{StepId, hostlist};
use std::collections::BTreeMap;

pub struct Step {
    /// The number that the plugin knows: an array task's own, or a heterogeneous job's first.
    pub job: u32,
    pub id: StepId,
    pub nodes: Vec<String>,
}

struct Job {
    id: u32,
    /// As squeue shows it: `4711`, `4700_11` or `4711+1`.
    label: String,
    leader: u32,
    uid: u32,
    user: String,
    state: String,
}

pub fn find(target: &Target) -> Result<Vec<Step>> {
    let name = &target.job;
    let listed = jobs(name)?;
    let named =
        listed.iter().find(|job| job.label == *name || job.id.to_string() == *name).or(listed.first());
    let job = named.with_context(|| format!("there is no job {name}"))?;
    let uid = nix::unistd::geteuid().as_raw();
    if uid != 0 && uid != job.uid {
        bail!(NotJobOwner { job: name.clone(), owner: job.user.clone() });
    }
    ensure!(job.state != "PENDING", "job {name} has not started");

    let mut components = jobs(&job.leader.to_string())?;
    components.retain(|component| component.leader == job.leader);
    let mut nodes_by_step = BTreeMap::<StepId, Vec<String>>::new();
    for component in &components {
        for (id, nodes) in steps_of(component)? {
            nodes_by_step.entry(id).or_default().extend(nodes);
        }
    }
    nodes_by_step.retain(|id, _| target.step.is_none_or(|wanted| wanted == *id));
    let which = target.step.map(|id| format!(" {id}")).unwrap_or_default();
    ensure!(!nodes_by_step.is_empty(), "job {} is {} and has no running step{which}", job.label, job.state);
    Ok(nodes_by_step.into_iter().map(|(id, nodes)| Step { job: job.leader, id, nodes }).collect())
}

fn jobs(name: &str) -> Result<Vec<Job>> {
    const FORMAT: &str = "--Format=JobID:|,JobArrayID:|,HetJobID:|,UserID:|,UserName:|,State:|";
    let lines = slurm::output_of("squeue", &["--noheader", "--all", "--states=all", FORMAT, "--jobs", name]);
    let lines = lines.with_context(|| format!("cannot find job {name}"))?;
    let parse = |line: &str| {
        let [id, label, leader, uid, user, state, ..] =
            line.split('|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (id, uid) = (id.parse().ok()?, uid.parse().ok()?);
        Some(Job {
            id,
            label: label.into(),
            leader: leader.parse().unwrap_or(id),
            uid,
            user: user.into(),
            state: state.into(),
        })
    };
    lines
        .lines()
        .map(|line| parse(line).with_context(|| format!("cannot read squeue's line {line:?}")))
        .collect()
}

/// The batch, extern and interactive steps are left out: they have names in place of numbers, and no PMIx server.
fn steps_of(job: &Job) -> Result<Vec<(StepId, Vec<String>)>> {
    let id = job.id.to_string();
    let lines =
        slurm::output_of("squeue", &["--noheader", "--all", "--steps", "--format=%i|%N", "--jobs", &id])?;
    let parse = |line: &str| {
        let (name, nodes) = line.trim().split_once('|')?;
        let (label, step) = name.split_once('.')?;
        let step = StepId(step.split('+').next()?.parse().ok()?);
        // An array's own number also brings the steps of its other tasks.
        (label == job.label || label == id).then_some((step, hostlist::expand(nodes)?))
    };
    Ok(lines.lines().filter_map(parse).collect())
}
