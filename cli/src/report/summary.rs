//! Adds records up: start-up times by the size of the step, and what sets nodes and links apart.

use super::records::Skipped;
use crate::output::{printable, table};
use fenceline::step::{hostlist, text::counted};
use fenceline::step_record::{Link, StepRecord};
use serde::Serialize;
use std::{cmp::Reverse, collections::BTreeMap, collections::BTreeSet, fmt};

/// Each class of size has up to this many times the ranks of the one before.
const SIZE_FACTOR: u64 = 4;
/// The tables show this many nodes and links. JSON has all.
const SHOWN: usize = 20;
/// Some node is always last. One is listed for it when chance would make it last so often in one log of this many.
const ODDS: f64 = 1000.0;

#[derive(Serialize)]
pub struct Summary {
    steps: usize,
    outcomes: BTreeMap<String, usize>,
    steps_through_slurm: usize,
    pub sizes: Vec<Size>,
    pub nodes: Vec<Node>,
    blocked_links: Vec<BlockedLink>,
    skipped: Vec<Skipped>,
}

#[derive(Serialize)]
pub struct Size {
    pub ranks: String,
    steps: usize,
    pub connected_ms: Option<Times>,
    pub first_fence_ms: Option<Times>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Times {
    pub median: u64,
    pub p95: u64,
    max: u64,
}

#[derive(Default, Serialize)]
pub struct Node {
    pub node: String,
    /// The first fences of several nodes that it took part in.
    pub fences: usize,
    pub last: usize,
    /// How often it would have been last by chance.
    pub expected_last: f64,
    habitually_last: bool,
    median_delay_ms: Option<u64>,
    lost: usize,
    stalls: usize,
    /// Other steps whose end is put down to it, but for their programs' own failures.
    timeouts_and_faults: usize,
    #[serde(skip)]
    delays: Vec<u64>,
}

#[derive(Serialize)]
struct BlockedLink {
    from: String,
    to: String,
    steps: usize,
}

#[derive(Default)]
pub struct Tally {
    outcomes: BTreeMap<String, usize>,
    through_slurm: usize,
    /// By the most ranks of the class: its steps, and their two times.
    sizes: BTreeMap<u64, (usize, Vec<u64>, Vec<u64>)>,
    nodes: BTreeMap<String, Node>,
    links: BTreeMap<Link, usize>,
}

impl Tally {
    pub fn add(&mut self, record: &StepRecord) {
        *self.outcomes.entry(record.outcome.clone()).or_default() += 1;
        self.through_slurm += usize::from(record.through_slurm);
        let class =
            record.ranks.saturating_sub(1).checked_ilog(SIZE_FACTOR as u32).map_or(0, |power| power + 1);
        let (steps, connected, fenced) = self.sizes.entry(SIZE_FACTOR.pow(class)).or_default();
        *steps += 1;
        connected.extend(record.connected_ms);
        fenced.extend(record.first_fence_ms);

        if let Some(last) = record.last_node.as_ref().filter(|_| record.nodes > 1)
            && let Some(names) = record.node_list.as_deref().and_then(hostlist::expand)
        {
            for name in &names {
                let node = self.node(name);
                node.fences += 1;
                node.expected_last += 1.0 / names.len() as f64;
            }
            self.node(last).last += 1;
            self.node(last).delays.extend(record.last_node_delay_ms);
        }
        for name in &record.lost_nodes {
            self.node(name).lost += 1;
        }
        for name in BTreeSet::from_iter(record.stalls.iter().map(|stall| &stall.node)) {
            self.node(name).stalls += 1;
        }
        if let Some(name) =
            record.culprit_node.as_ref().filter(|_| matches!(&*record.outcome, "timed_out" | "fault"))
        {
            self.node(name).timeouts_and_faults += 1;
        }
        for link in &record.blocked_links {
            *self.links.entry(link.clone()).or_default() += 1;
        }
    }

    fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.entry(name.into()).or_insert_with(|| Node { node: name.into(), ..Node::default() })
    }

    pub fn finish(self, skipped: Vec<Skipped>) -> Summary {
        let size = |(most, (steps, connected, fenced)): (u64, _)| Size {
            ranks: if most == 1 { "1".into() } else { format!("{}-{most}", most / SIZE_FACTOR + 1) },
            steps,
            connected_ms: Times::of(connected),
            first_fence_ms: Times::of(fenced),
        };
        let mut nodes = Vec::from_iter(self.nodes.into_values());
        let candidates = nodes.len() as f64;
        for node in &mut nodes {
            node.habitually_last =
                chance_of(node.last as f64, node.fences as f64, node.expected_last) * candidates < 1.0 / ODDS;
            node.median_delay_ms = Times::of(std::mem::take(&mut node.delays)).map(|times| times.median);
        }
        nodes.retain(|node| node.habitually_last || node.lost + node.stalls + node.timeouts_and_faults > 0);
        nodes.sort_by_key(|node| {
            Reverse((node.lost, node.habitually_last, node.stalls + node.timeouts_and_faults))
        });
        let link = |(Link { from, to }, steps)| BlockedLink { from, to, steps };
        let mut blocked_links = Vec::from_iter(self.links.into_iter().map(link));
        blocked_links.sort_by_key(|link| Reverse(link.steps));
        Summary {
            steps: self.outcomes.values().sum(),
            outcomes: self.outcomes,
            steps_through_slurm: self.through_slurm,
            sizes: self.sizes.into_iter().map(size).collect(),
            nodes,
            blocked_links,
            skipped,
        }
    }
}

/// Chernoff's bound on the chance of this many hits in so many tries, where `expected` is their mean.
fn chance_of(hits: f64, tries: f64, expected: f64) -> f64 {
    if hits <= expected {
        return 1.0;
    }
    let misses = (tries - hits).max(0.0);
    let of_misses = if misses > 0.0 { misses * ((tries - expected) / misses).ln() } else { 0.0 };
    (hits * (expected / hits).ln() + of_misses).exp()
}

impl Times {
    fn of(mut samples: Vec<u64>) -> Option<Self> {
        samples.sort_unstable();
        let percentile = |percent: usize| samples[(samples.len() * percent).div_ceil(100) - 1];
        samples.last().map(|&max| Self { median: percentile(50), p95: percentile(95), max })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcomes =
            Vec::from_iter(self.outcomes.iter().map(|(outcome, count)| format!("{count} {outcome}")));
        let colon = if outcomes.is_empty() { "" } else { ": " };
        writeln!(f, "{}{colon}{}", counted(self.steps, "step"), printable(&outcomes.join(", ")))?;
        for Skipped { file, lines, first_line, reason } in &self.skipped {
            let text = format!(
                "Skipped {} of {file}. The first is line {first_line}: {reason}",
                counted(*lines, "line")
            );
            writeln!(f, "{}", printable(&text))?;
        }
        if self.steps == 0 {
            return Ok(());
        }
        let times = |times: Option<Times>| {
            times.map_or("-".into(), |Times { median, p95, max }| format!("{median} / {p95} / {max}"))
        };
        let sizes = self.sizes.iter().map(|size| {
            [size.ranks.clone(), size.steps.to_string(), times(size.connected_ms), times(size.first_fence_ms)]
        });
        writeln!(f, "\nStart-up, in ms: median / 95th percentile / longest")?;
        writeln!(f, "{}", table(["RANKS", "STEPS", "ALL CONNECTED", "FIRST FENCE"], sizes))?;

        let nodes = self.nodes.iter().map(|node| {
            let last = format!(
                "{} of {}{}",
                node.last,
                node.fences,
                if node.habitually_last { ", habitually" } else { "" }
            );
            let delay = node.median_delay_ms.map_or("-".into(), |delay| format!("{delay} ms"));
            let [lost, stalls, faults] =
                [node.lost, node.stalls, node.timeouts_and_faults].map(|count| count.to_string());
            [node.node.clone(), last, delay, lost, stalls, faults]
        });
        let headings = ["NODE", "LAST", "BY", "LOST", "STALLS", "TIMEOUTS AND FAULTS"];
        writeln!(f, "{}", shortened(headings, nodes, "node", "No node stands out."))?;
        let links = self
            .blocked_links
            .iter()
            .map(|link| [link.from.clone(), link.to.clone(), link.steps.to_string()]);
        f.write_str(&shortened(["BLOCKED FROM", "TO", "STEPS"], links, "link", "No link was blocked."))?;
        writeln!(f, "{} sent messages through Slurm.", counted(self.steps_through_slurm, "step"))
    }
}

fn shortened<const N: usize>(
    headings: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
    noun: &str,
    if_none: &str,
) -> String {
    match rows.len() {
        0 => format!("{if_none}\n"),
        1..=SHOWN => table(headings, rows),
        all => format!(
            "{}and {} more {noun}s, which --json lists\n",
            table(headings, rows.take(SHOWN)),
            all - SHOWN
        ),
    }
}
