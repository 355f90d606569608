//! Merges the nodes' answers into one picture of each step.

use super::groups::{Group, by_state, group_table, parse_ranks};
use super::ranks::{self, RankRow};
use super::stacks::StackReport;
use super::{answers::Answers, steps::Step};
use crate::output::{fold_nodes, printable};
use fenceline::step::{RankSet, text::counted};
use fenceline::wire::stacks::{NO_ANSWER, Stacks};
use fenceline::wire::{Awaited, NodeStatus, WaitStatus, inspection::Inspection};
use serde::Serialize;
use std::{collections::BTreeMap, collections::BTreeSet, fmt};

#[derive(Serialize)]
pub struct Report {
    pub steps: Vec<StepReport>,
}

#[derive(Serialize)]
pub struct StepReport {
    job: u32,
    pub step: u32,
    pub nodes: usize,
    pub answered: usize,
    pub paused: Option<String>,
    pub ranks: Vec<Group>,
    pub waits: Vec<Wait>,
    unanswered: Vec<Unanswered>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rank_details: Option<Vec<RankRow>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stacks: Option<StackReport>,
    #[serde(skip)]
    pub label: String,
    /// Those whose servers can look at the ranks.
    #[serde(skip)]
    pub askable_nodes: Vec<String>,
    /// As each node has them.
    #[serde(skip)]
    states: Vec<Awaited>,
}

#[derive(Serialize)]
pub struct Wait {
    pub collective: String,
    pub seconds: u64,
    pub waiting_for: Vec<Group>,
    pub unlisted_nodes: u32,
    pub likely_deadlock: Option<String>,
}

#[derive(Serialize)]
struct Unanswered {
    nodes: String,
    reason: String,
}

impl Unanswered {
    /// One for each reason among the nodes that gave no answer.
    fn among<T>(answers: &Answers<T>) -> impl Iterator<Item = Self> {
        let mut silent = BTreeMap::<_, Vec<_>>::new();
        for (node, answer) in answers {
            if let Err(reason) = answer {
                silent.entry(reason).or_default().push(node.as_str());
            }
        }
        silent.into_iter().map(|(reason, nodes)| Self {
            nodes: fold_nodes(nodes.into_iter().collect()),
            reason: reason.clone(),
        })
    }
}

impl StepReport {
    pub fn new(step: &Step, answers: Answers<NodeStatus>) -> Self {
        let nodes = answers.len();
        let mut answering_nodes = Vec::new();
        let mut ranks = Vec::new();
        let mut waits = BTreeMap::<_, Vec<_>>::new();
        let unanswered = Unanswered::among(&answers).collect();
        for (node, answer) in answers {
            let Ok(status) = answer else { continue };
            answering_nodes.push(node);
            ranks.extend(status.ranks);
            for wait in status.waits {
                waits.entry(wait.collective.clone()).or_default().push(wait);
            }
        }
        Self {
            job: step.job,
            step: step.id.0,
            nodes,
            answered: answering_nodes.len(),
            ranks: by_state(&ranks),
            waits: waits.into_iter().map(|(collective, views)| Wait::merge(collective, &views)).collect(),
            unanswered,
            rank_details: None,
            stacks: None,
            label: step.label.clone(),
            paused: step.paused.clone(),
            askable_nodes: if step.paused.is_some() { Vec::new() } else { answering_nodes },
            states: ranks,
        }
    }

    pub fn add_details(&mut self, answers: Answers<(String, Inspection)>, is_shown: bool) {
        let inspections = answers.into_iter().filter_map(|(_, answer)| answer.ok());
        let rows = ranks::rows(&self.states, inspections.flat_map(|(_, found)| found.ranks));
        if self.waits.is_empty() {
            self.waits.extend(ranks::likely_wait(&rows));
        }
        self.rank_details = Some(rows).filter(|_| is_shown);
    }

    pub fn add_stacks(&mut self, mut answers: Answers<(String, Inspection)>) {
        self.note_missing_stacks(&answers);
        let Some((node, answer)) = answers.pop() else { return };
        let found = answer.map(|(_, found)| found.stacks).unwrap_or_else(|_| {
            self.askable_nodes.retain(|other| *other != node);
            let ranks = RankSet::join(self.states.iter().map(|entry| parse_ranks(&entry.ranks)));
            let mut none = Stacks::default();
            none.add_not_sampled(ranks, NO_ANSWER);
            none
        });
        self.stacks = Some(StackReport::new(found, &self.states));
    }

    fn note_missing_stacks(&mut self, answers: &Answers<(String, Inspection)>) {
        self.unanswered.extend(Unanswered::among(answers).map(|Unanswered { nodes, reason }| Unanswered {
            nodes,
            reason: format!("it gave no stacks (a node of the first release never does): {reason}"),
        }));
    }

    /// The nodes that have given their status, and whose stacks have not come.
    pub fn nodes_without_stacks(&self) -> Vec<String> {
        let Some(stacks) = &self.stacks else { return Vec::new() };
        let missing = stacks.found.unanswered();
        let lacks_one =
            |entry: &&Awaited| parse_ranks(&entry.ranks).iter().any(|rank| missing.contains(rank));
        let nodes = BTreeSet::from_iter(self.states.iter().filter(lacks_one).map(|entry| &entry.node));
        self.askable_nodes.iter().filter(|node| nodes.contains(node)).cloned().collect()
    }

    pub fn fill_in_stacks(&mut self, answers: Answers<(String, Inspection)>) {
        self.note_missing_stacks(&answers);
        if let Some(StackReport { mut found, .. }) = self.stacks.take_if(|_| !answers.is_empty()) {
            found.fill_in(answers.into_iter().filter_map(|(_, answer)| Some(answer.ok()?.1.stacks)));
            self.stacks = Some(StackReport::new(found, &self.states));
        }
    }

    pub fn is_complete(&self) -> bool {
        self.unanswered.is_empty()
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
        if let Some(state) = &self.paused {
            writeln!(f, "The job is {state}, so its ranks' processes cannot be looked at.")?;
        }
        if self.answered == 0 {
            return Ok(());
        }
        write!(f, "\n{}", group_table("RANKS", &self.ranks))?;
        for wait in &self.waits {
            writeln!(f, "\nWaiting for {} s: {}", wait.seconds, printable(&wait.collective))?;
            if !wait.waiting_for.is_empty() {
                f.write_str(&group_table("WAITS FOR", &wait.waiting_for))?;
            }
            if wait.unlisted_nodes > 0 {
                writeln!(f, "and {}", counted(wait.unlisted_nodes as usize, "more node"))?;
            }
            if let Some(cycle) = &wait.likely_deadlock {
                writeln!(f, "Likely deadlock: {}", printable(cycle))?;
            }
        }
        if self.waits.is_empty() && self.stacks.is_none() {
            writeln!(f, "\nNo node that answered tells of a collective that is held up.")?;
        }
        if let Some(rows) = &self.rank_details {
            write!(f, "\n{}", ranks::table(rows))?;
        }
        if let Some(stacks) = &self.stacks {
            write!(f, "\n{stacks}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.steps.is_empty() {
            return writeln!(f, "{}", super::list::NO_STEP);
        }
        f.write_str(&self.steps.iter().map(StepReport::to_string).collect::<Vec<_>>().join("\n"))
    }
}
