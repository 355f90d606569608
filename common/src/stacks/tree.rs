//! Lays stacks out as one tree, in which those that begin alike share a branch.

use super::{Stack, Stacks};
use crate::step::{RankSet, text::one_line};
use std::collections::BTreeMap;

/// Up to this many ranks that are in the minority are shown with their nodes.
const MOST_ODD_RANKS: usize = 256;
const LONGEST_LIST: usize = 200;
/// From this depth on, a function's only callee is not indented further.
const DEEPEST_INDENT: usize = 12;
/// Ranks are aligned up to this column.
const WIDEST_LABEL: usize = 70;

pub struct Row {
    pub depth: usize,
    /// The lines that join it to its parent, for a terminal.
    pub branches: String,
    pub label: String,
    /// How many ranks pass through it.
    pub count: usize,
    /// The ranks whose stacks end here, in words.
    pub ends: String,
}

#[derive(Default)]
struct Branch {
    count: usize,
    ends: Vec<String>,
    children: BTreeMap<String, Branch>,
}

/// The rows from top to bottom. Of two branches, the one with fewer ranks comes first.
pub fn rows(stacks: &Stacks, nodes_of: impl Fn(&RankSet) -> String) -> Vec<Row> {
    let total = stacks.ranks().len();
    let mut root = Branch::default();
    for (stack, ranks) in stacks.entries() {
        let mut branch = &mut root;
        for label in labels(stack) {
            branch = branch.children.entry(label).or_default();
            branch.count += ranks.len();
        }
        let mut end = one_line(&ranks.to_string(), LONGEST_LIST);
        if ranks.len() <= MOST_ODD_RANKS && (2 * ranks.len() <= total || stack.note.is_some()) {
            let nodes = Some(nodes_of(ranks)).filter(|nodes| !nodes.is_empty());
            end.extend(nodes.map(|nodes| format!(" on {}", one_line(&nodes, LONGEST_LIST))));
        }
        end.extend(stack.note.iter().map(|note| format!(" ({note})")));
        branch.ends.push(end);
    }
    let mut rows = Vec::new();
    add_children(root, 0, "", &mut rows);
    rows
}

pub fn draw(rows: &[Row]) -> String {
    let start = |row: &Row| format!("{}{}", row.branches, row.label);
    let width = rows.iter().map(|row| start(row).chars().count()).max().unwrap_or(0).min(WIDEST_LABEL);
    rows.iter()
        .map(|row| format!("{:width$}  {}", start(row), row.ends).trim_end().to_owned() + "\n")
        .collect()
}

/// A function is labelled with the line that called it, so that its caller stays one branch.
fn labels(stack: &Stack) -> Vec<String> {
    let (mut labels, mut line) = (Vec::new(), None);
    for frame in &stack.frames {
        labels.push(line.map_or(frame.function.clone(), |line| format!("{} from {line}", frame.function)));
        line = frame.source.as_ref();
    }
    labels.extend(line.map(|line| format!("at {line}")));
    if labels.is_empty() {
        labels.push("(not sampled)".into());
    }
    labels
}

fn add_children(parent: Branch, depth: usize, indent: &str, rows: &mut Vec<Row>) {
    let mut children = Vec::from_iter(parent.children);
    children.sort_by_key(|(_, branch)| branch.count);
    let siblings = children.len();
    for (place, (label, branch)) in children.into_iter().enumerate() {
        let (joint, below) = if depth == 0 || (depth > DEEPEST_INDENT && siblings == 1) {
            ("", "")
        } else if place + 1 == siblings {
            ("└─ ", "   ")
        } else {
            ("├─ ", "│  ")
        };
        let (branches, ends) = (format!("{indent}{joint}"), branch.ends.join("; "));
        rows.push(Row { depth, branches, label, count: branch.count, ends });
        add_children(branch, depth + 1, &format!("{indent}{below}"), rows);
    }
}
