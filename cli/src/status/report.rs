//! Merges the nodes' answers into one picture of each step.

use super::{answers::Answer, steps::Step};
use crate::output::{printable, table};
use fenceline::step::{RankSet, hostlist, text::counted};
use fenceline::wire::{Awaited, WaitStatus};
use serde::Serialize;
use std::{collections::BTreeMap, fmt};

#[derive(Serialize)]
pub struct Report {
    pub steps: Vec<StepReport>,
}

#[derive(Serialize)]
pub struct StepReport {
    job: u32,
    step: u32,
    nodes: usize,
    answered: usize,
    ranks: Vec<Group>,
    waits: Vec<Wait>,
    unanswered: Vec<Unanswered>,
}

/// The ranks that are in one state.
#[derive(Debug, PartialEq, Serialize)]
struct Group {
    state: String,
    ranks: String,
    nodes: String,
}

#[derive(Serialize)]
struct Wait {
    collective: String,
    seconds: u64,
    waiting_for: Vec<Group>,
    unlisted_nodes: u32,
    likely_deadlock: Option<String>,
}

#[derive(Serialize)]
struct Unanswered {
    nodes: String,
    reason: String,
}

impl StepReport {
    pub fn new(step: &Step, answers: Vec<(String, Answer)>) -> Self {
        let nodes = answers.len();
        let mut answered = 0;
        let mut ranks = Vec::new();
        let mut waits = BTreeMap::<_, Vec<_>>::new();
        let mut silent = BTreeMap::<_, Vec<_>>::new();
        for (node, answer) in answers {
            match answer {
                Ok(status) => {
                    answered += 1;
                    ranks.extend(status.ranks);
                    for wait in status.waits {
                        waits.entry(wait.collective.clone()).or_default().push(wait);
                    }
                }
                Err(reason) => silent.entry(reason).or_default().push(node),
            }
        }
        let silence = |(reason, nodes): (_, Vec<String>)| Unanswered {
            nodes: hostlist::fold(nodes.iter().map(String::as_str)),
            reason,
        };
        Self {
            job: step.job,
            step: step.id.0,
            nodes,
            answered,
            ranks: by_state(&ranks),
            waits: waits.into_iter().map(|(collective, views)| Wait::merge(collective, &views)).collect(),
            unanswered: silent.into_iter().map(silence).collect(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.answered == self.nodes
    }
}

impl Wait {
    /// Several nodes may report one collective: the root of its tree, and every node whose parent is silent.
    fn merge(collective: String, views: &[WaitStatus]) -> Self {
        Self {
            collective,
            seconds: views.iter().map(|view| view.waited.as_secs()).max().unwrap_or(0),
            waiting_for: by_state(views.iter().flat_map(|view| &view.waiting_for)),
            unlisted_nodes: views.iter().map(|view| view.unlisted_nodes).max().unwrap_or(0),
            likely_deadlock: views.iter().find_map(|view| view.likely_deadlock.clone()),
        }
    }
}

fn by_state<'a>(entries: impl IntoIterator<Item = &'a Awaited>) -> Vec<Group> {
    let mut states = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for entry in entries {
        let (ranges, nodes) = states.entry(&entry.state).or_default();
        ranges.extend(entry.ranks.split(',').filter_map(half_open));
        nodes.push(entry.node.as_str());
    }
    let group = |(state, (ranges, mut nodes)): (&String, (Vec<_>, Vec<&str>))| {
        nodes.sort_by_key(|node| (node.trim_end_matches(|c: char| c.is_ascii_digit()), node.len(), *node));
        nodes.dedup();
        Group { state: state.clone(), ranks: RankSet::from(ranges).to_string(), nodes: hostlist::fold(nodes) }
    };
    states.into_iter().map(group).collect()
}

fn half_open(range: &str) -> Option<(u32, u32)> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    Some((first.parse().ok()?, last.parse::<u32>().ok()?.checked_add(1)?))
}

fn group_table(heading: &str, groups: &[Group]) -> String {
    let rows = groups.iter().map(|group| [&group.ranks, &group.nodes, &group.state].map(String::clone));
    table([heading, "NODES", "STATE"], rows)
}

impl fmt::Display for StepReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Step {}.{}: {} of {} answered",
            self.job,
            self.step,
            self.answered,
            counted(self.nodes, "node")
        )?;
        for Unanswered { nodes, reason } in &self.unanswered {
            writeln!(f, "No answer from {nodes}: {}", printable(reason))?;
        }
        if self.answered == 0 {
            return Ok(());
        }
        write!(f, "\n{}", group_table("RANKS", &self.ranks))?;
        for wait in &self.waits {
            writeln!(f, "\nWaiting for {} s: {}", wait.seconds, printable(&wait.collective))?;
            f.write_str(&group_table("WAITS FOR", &wait.waiting_for))?;
            if wait.unlisted_nodes > 0 {
                writeln!(f, "and {}", counted(wait.unlisted_nodes as usize, "more node"))?;
            }
            if let Some(cycle) = &wait.likely_deadlock {
                writeln!(f, "Likely deadlock: {}", printable(cycle))?;
            }
        }
        if self.waits.is_empty() {
            writeln!(f, "\nNo node that answered tells of a collective that is held up.")?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.steps.iter().map(StepReport::to_string).collect::<Vec<_>>().join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_in_one_state_are_folded_across_nodes() {
        let entries = [("n10", "1,3", "connected"), ("n9", "0,2,6-7", "connected"), ("n9", "4", "exited")]
            .map(|(node, ranks, state)| Awaited {
                node: node.into(),
                ranks: ranks.into(),
                state: state.into(),
            });
        let group = |state: &str, ranks: &str, nodes: &str| Group {
            state: state.into(),
            ranks: ranks.into(),
            nodes: nodes.into(),
        };
        assert_eq!(
            by_state(&entries),
            [group("connected", "0-3,6-7", "n[9-10]"), group("exited", "4", "n9")]
        );
    }
}
