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
    /// As squeue shows the job.
    pub label: String,
    /// The job's state, if Slurm has stopped its processes, and their servers with them.
    pub paused: Option<String>,
    pub nodes: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct NoStep {
    text: String,
    /// The job runs, and may start another step.
    pub may_come: bool,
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

pub fn of_caller() -> Result<Vec<Step>> {
    let uid = nix::unistd::geteuid().to_string();
    let mut jobs = listed(&["--user", &uid, "--states=running,suspended,stopped,completing"])?;
    jobs.sort_by_key(|job| job.id);
    if jobs.is_empty() { Ok(Vec::new()) } else { steps_of(&jobs, &["--user", &uid]) }
}

pub fn find(target: &Target) -> Result<Vec<Step>> {
    let name = &target.job;
    let found = jobs(name)?;
    let named = found.iter().find(|job| job.label == *name || job.id.to_string() == *name).or(found.first());
    let job = named.with_context(|| format!("there is no job {name}"))?;
    let uid = nix::unistd::geteuid().as_raw();
    if uid != 0 && uid != job.uid {
        bail!(NotJobOwner { job: name.clone(), owner: job.user.clone() });
    }
    ensure!(job.state != "PENDING", "job {name} has not started");

    let mut components = jobs(&job.leader.to_string())?;
    components.retain(|component| component.leader == job.leader);
    let ids = Vec::from_iter(components.iter().map(|component| component.id.to_string()));
    let mut steps = steps_of(&components, &["--jobs", &ids.join(",")])?;
    steps.retain(|step| target.step.is_none_or(|wanted| wanted == step.id));
    let which = target.step.map(|id| format!(" {id}")).unwrap_or_default();
    let text = format!("job {} is {} and has no running step{which}", job.label, job.state);
    ensure!(!steps.is_empty(), NoStep { text, may_come: job.state == "RUNNING" && target.step.is_none() });
    Ok(steps)
}

fn jobs(name: &str) -> Result<Vec<Job>> {
    listed(&["--states=all", "--jobs", name]).with_context(|| format!("cannot find job {name}"))
}

fn listed(filter: &[&str]) -> Result<Vec<Job>> {
    const FORMAT: &str = "--Format=JobID:|,JobArrayID:|,HetJobID:|,UserID:|,UserName:|,State:|";
    let lines = slurm::output_of("squeue", &[&["--noheader", "--all", FORMAT], filter].concat())?;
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
fn steps_of(jobs: &[Job], filter: &[&str]) -> Result<Vec<Step>> {
    let lines = slurm::output_of(
        "squeue",
        &[&["--noheader", "--all", "--steps", "--format=%i|%N"], filter].concat(),
    )?;
    let by_id = jobs.iter().map(|job| (job.id.to_string(), job));
    let by_name = BTreeMap::from_iter(by_id.chain(jobs.iter().map(|job| (job.label.clone(), job))));
    let parse = |line: &str| {
        let (name, nodes) = line.trim().split_once('|')?;
        let (label, step) = name.split_once('.')?;
        let step = StepId(step.split('+').next()?.parse().ok()?);
        // An array's own number also brings the steps of its other tasks.
        Some((*by_name.get(label)?, step, hostlist::expand(nodes)?))
    };
    let mut steps = BTreeMap::new();
    for (job, id, nodes) in lines.lines().filter_map(parse) {
        let paused = matches!(&*job.state, "SUSPENDED" | "STOPPED").then(|| job.state.to_lowercase());
        let label = job.label.split('+').next().unwrap_or_default().into();
        steps
            .entry((job.leader, id))
            .or_insert(Step { job: job.leader, id, label, paused, nodes: Vec::new() })
            .nodes
            .extend(nodes);
    }
    Ok(steps.into_values().collect())
}
