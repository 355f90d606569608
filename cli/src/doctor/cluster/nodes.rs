//! The nodes to ask, and the srun that reaches them.

use crate::doctor::findings::Findings;
use crate::output::fold_nodes;
use crate::slurm;
use anyhow::{Context, Result, ensure};
use fenceline::step::hostlist;
use std::collections::{BTreeMap, HashSet};
use std::{env, process::Command};

/// How long srun may wait for room on a node, in seconds.
const WAIT_FOR_ROOM: &str = "--immediate=10";
/// A node that hangs must not hold the command for Slurm's own, much longer timeouts.
const TIME_LIMIT: [&str; 3] = ["timeout", "--kill-after=5", "90"];

pub struct Node {
    pub name: String,
    pub address: String,
    /// The default one, if the node is in it.
    pub partition: String,
    /// In Slurm's order.
    pub place: usize,
}

/// Those of `wanted`, or of the caller's allocation, or else all. Nodes that cannot run a job are left out.
pub fn list(wanted: Option<&str>, findings: &mut Findings) -> Result<Vec<Node>> {
    let wanted = wanted.map(String::from).or(env::var("SLURM_JOB_NODELIST").ok());
    let wanted =
        wanted.map(|list| hostlist::expand(&list).with_context(|| format!("{list:?} is no list of nodes")));
    let wanted = wanted.transpose()?.map(HashSet::<String>::from_iter);
    let lines = slurm::output_of("sinfo", &["--noheader", "--all", "--Node", "--format=%N|%o|%P|%T"])?;
    let (mut nodes, mut unusable) = (BTreeMap::<&str, Node>::new(), BTreeMap::<_, Vec<_>>::new());
    let mut known = HashSet::new();
    for (place, line) in lines.lines().enumerate() {
        let [name, address, partition, state] = line.split('|').collect::<Vec<_>>()[..] else { continue };
        known.insert(name);
        if wanted.as_ref().is_some_and(|wanted| !wanted.contains(name)) {
            continue;
        }
        // A mark after the state says that the node does not respond, or is powered down.
        if !["idle", "mixed", "allocated", "completing", "reserved", "maint", "planned"]
            .contains(&state.trim_end_matches(['+', '-', '$', '@']))
        {
            unusable.entry(state).or_default().push(name);
        } else if partition.ends_with('*') || !nodes.contains_key(name) {
            let partition = partition.trim_end_matches('*').into();
            nodes.insert(name, Node { name: name.into(), address: address.into(), partition, place });
        }
    }
    let unknown =
        Vec::from_iter(wanted.iter().flatten().map(String::as_str).filter(|name| !known.contains(name)));
    ensure!(unknown.is_empty(), "Slurm has no node {} in any partition", fold_nodes(unknown));
    for (state, names) in unusable {
        findings.warn(
            "nodes",
            format!("not asked, since {state}: {}", fold_nodes(names)),
            "ask again when they are back",
        );
    }
    Ok(nodes.into_values().collect())
}

pub struct Srun<'a> {
    options: &'a [String],
    pub is_in_job: bool,
}

impl<'a> Srun<'a> {
    pub fn new(options: &'a [String]) -> Self {
        Self { options, is_in_job: env::var_os("SLURM_JOB_ID").is_some() }
    }

    /// One task on each of the nodes, which are of one partition. The program is still to be added.
    pub fn on(&self, nodes: &[&Node], mpi: &str) -> Command {
        let mut command = Command::new(TIME_LIMIT[0]);
        let (names, count) =
            (fold_nodes(nodes.iter().map(|node| &*node.name).collect()), nodes.len().to_string());
        command.args(&TIME_LIMIT[1..]).args([
            "srun",
            "--quiet",
            "--job-name=fenceline-doctor",
            "--chdir=/",
            WAIT_FOR_ROOM,
        ]);
        command.args([
            "--mpi",
            mpi,
            "--nodelist",
            &names,
            "--nodes",
            &count,
            "--ntasks",
            &count,
            "--ntasks-per-node=1",
        ]);
        if self.is_in_job {
            command.arg("--overlap");
        } else {
            command.args(["--time=2", "--partition", &nodes[0].partition]);
        }
        // The caller's own variables would hide the site's settings, or reshape srun's output.
        for (name, _) in env::vars_os() {
            let starts = [
                "SLURM_PMIX_",
                "PMIX_",
                "FENCELINE_",
                "UCX_",
                "SLURM_LABELIO",
                "SLURM_EXPORT_ENV",
                "SRUN_EXPORT_ENV",
            ];
            if starts.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
                command.env_remove(name);
            }
        }
        command.args(self.options);
        command
    }
}

/// srun's first line, without the words that every one has.
pub fn first_error(stderr: &[u8]) -> String {
    let stderr = String::from_utf8_lossy(stderr);
    let own = stderr.lines().find_map(|line| line.strip_prefix("fenceline: "));
    let line = own.or(stderr.lines().next()).unwrap_or("srun did not end in time");
    line.rsplit("error: ").next().unwrap_or(line).into()
}
