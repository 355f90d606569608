//! `fenceline doctor --cluster`: runs a short step on each node, and so learns what its running slurmd has loaded.

mod installation;
pub mod links;
mod nodes;

use super::findings::{Findings, Level};
use crate::arguments::Doctor;
use crate::output::{self, Exit, fold_nodes, table};
use anyhow::Result;
use fenceline::step::text::counted;
use installation::{Installation, NoAnswer};
use nodes::Srun;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal};
use std::sync::{Mutex, mpsc};
use std::{cmp::Reverse, fmt, thread};

/// The steps that run at once.
const PARALLEL: usize = 16;

#[derive(Serialize)]
struct Report {
    groups: Vec<Group>,
    findings: Findings,
}

/// Nodes that agree in everything.
#[derive(Serialize)]
struct Group {
    nodes: String,
    count: usize,
    #[serde(flatten)]
    installation: Installation,
}

pub fn run(options: &Doctor, json: bool) -> Result<Exit> {
    let mut findings = Findings::default();
    let nodes = nodes::list(options.nodes.as_deref(), &mut findings)?;
    let srun = Srun::new(&options.srun_options);
    let (mut alike, mut unanswered) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    let mut answered = Vec::new();
    for (node, answer) in ask_all(&nodes, &srun) {
        match answer {
            Ok(installation) => {
                answered.push(node);
                alike.entry(installation).or_default().push(&*node.name);
            }
            Err(why) => unanswered.entry(why).or_default().push(&*node.name),
        }
    }
    for (why, names) in unanswered {
        let names = fold_nodes(names);
        match why {
            NoAnswer::Busy => findings.warn(
                "nodes",
                format!("not asked, for lack of room: {names}"),
                "ask again later, or give srun a reservation or another partition after --",
            ),
            NoAnswer::Refused(why) => findings.warn(
                "nodes",
                format!("not asked, since Slurm refused the step: {names}: {why}"),
                "check --nodes, and the options for srun after --",
            ),
            NoAnswer::Failed(why) => findings.fault(
                "plugin",
                format!("{names} cannot run a step: {why}"),
                "run fenceline doctor there",
            ),
        }
    }
    let group = |(installation, names): (_, Vec<_>)| Group {
        count: names.len(),
        nodes: fold_nodes(names),
        installation,
    };
    let mut groups = Vec::from_iter(alike.into_iter().map(group));
    groups.sort_by_key(|group| Reverse(group.count));
    compare(&groups, &mut findings);
    answered.sort_by_key(|node| node.place);
    links::examine(&answered, &srun, &mut findings)?;

    let report = Report { groups, findings };
    output::print(&report, json)?;
    Ok(Exit::fault_if(report.groups.is_empty() || report.findings.count(Level::Fault) > 0))
}

fn ask_all<'a>(
    nodes: &'a [nodes::Node],
    srun: &Srun,
) -> Vec<(&'a nodes::Node, Result<Installation, NoAnswer>)> {
    let (queue, (sender, answers)) = (Mutex::new(nodes.iter()), mpsc::channel());
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for sender in vec![sender; PARALLEL] {
            scope.spawn(move || {
                std::iter::from_fn(next)
                    .try_for_each(|node| sender.send((node, installation::ask(node, srun))))
            });
        }
        let mut all = Vec::new();
        for answer in answers {
            all.push(answer);
            show_progress(all.len(), nodes.len());
        }
        all
    })
}

/// A terminal's line is rewritten. A file gets a line for each tenth.
fn show_progress(done: usize, all: usize) {
    let line = format!("asked {done} of {}", counted(all, "node"));
    if io::stderr().is_terminal() {
        eprint!("\r{line}{}", if done == all { "\n" } else { "" });
    } else if done * 10 / all > (done - 1) * 10 / all {
        eprintln!("{line}");
    }
}

/// Each group is held against the largest.
fn compare(groups: &[Group], findings: &mut Findings) {
    let Some((most, others)) = groups.split_first() else { return };
    if others.is_empty() {
        findings.ok("nodes", format!("{} agree in plugin, release, libpmix and settings", most.nodes));
    }
    for Group { nodes, installation: theirs, .. } in others {
        let usual = &most.installation;
        let difference = |what: &str, one: &str, other: &str| {
            format!("{what} is \"{one}\" on {nodes}, and \"{other}\" on {}", most.nodes)
        };
        if theirs.libpmix != usual.libpmix {
            let text = difference("libpmix", &theirs.libpmix, &usual.libpmix);
            if theirs.libpmix.split('.').next() == usual.libpmix.split('.').next() {
                findings.warn("libpmix", text, "install one version on all nodes");
            } else {
                findings.fault(
                    "libpmix",
                    text,
                    "install one major version on all nodes; these cannot share a step",
                );
            }
        }
        if theirs.release != usual.release || theirs.settings.is_empty() != usual.settings.is_empty() {
            let text = difference("Fenceline", &theirs.release_in_words(), &usual.release_in_words());
            findings.warn("release", text, "finish the upgrade");
            continue;
        }
        for key in BTreeSet::from_iter(theirs.settings.keys().chain(usual.settings.keys())) {
            let [one, other] = [theirs, usual].map(|side| side.settings.get(key).map_or("", String::as_str));
            if one != other {
                findings.warn(
                    "settings",
                    difference(key, one, other),
                    "give all nodes one mpi.conf, and restart their slurmd",
                );
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.groups.iter().map(|Group { nodes, installation: its, .. }| {
            [
                nodes.clone(),
                its.plugin.into(),
                its.release_in_words(),
                its.libpmix.clone(),
                its.changed_settings(),
            ]
        });
        writeln!(f, "{}", table(["NODES", "PLUGIN", "RELEASE", "LIBPMIX", "SETTINGS"], rows))?;
        writeln!(f, "{}\n{}", self.findings, self.findings.counts())
    }
}
