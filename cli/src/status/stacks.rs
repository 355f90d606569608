//! A step's stacks, as a tree or in JSON.

use super::groups::parse_ranks;
use crate::output::fold_nodes;
use fenceline::step::RankSet;
use fenceline::wire::Awaited;
use fenceline::wire::stacks::{self, Frame, Row, Stacks};
use serde::Serialize;
use std::{collections::HashMap, fmt};

#[derive(Serialize)]
#[serde(transparent)]
pub struct StackReport {
    entries: Vec<Entry>,
    #[serde(skip)]
    pub rows: Vec<Row>,
    #[serde(skip)]
    pub found: Stacks,
}

#[derive(Serialize)]
struct Entry {
    ranks: String,
    nodes: String,
    frames: Vec<Frame>,
    note: Option<String>,
}

impl StackReport {
    /// `states` tells where the ranks are.
    pub fn new(found: Stacks, states: &[Awaited]) -> Self {
        let mut node_of = HashMap::new();
        for entry in states {
            node_of.extend(parse_ranks(&entry.ranks).iter().map(|rank| (rank, entry.node.as_str())));
        }
        // A silent node has not said which ranks it has, and a list without it would blame the others.
        let nodes_of = |ranks: &RankSet| {
            let nodes: Option<_> = ranks.iter().map(|rank| node_of.get(&rank).copied()).collect();
            nodes.map(fold_nodes).unwrap_or_default()
        };
        let entries = found.entries().iter().map(|(stack, ranks)| Entry {
            ranks: ranks.to_string(),
            nodes: nodes_of(ranks),
            frames: stack.frames.clone(),
            note: stack.note.clone(),
        });
        Self { entries: entries.collect(), rows: stacks::rows(&found, nodes_of), found }
    }
}

impl fmt::Display for StackReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&stacks::draw(&self.rows))
    }
}
