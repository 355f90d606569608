//! Each rank's own row, and the wait that the rows show where no node knows of one.

use super::groups::{by_state, parse_ranks};
use super::report::Wait;
use crate::output;
use fenceline::step::{Rank, RankSet};
use fenceline::wire::{Awaited, RankState, inspection::RankDetail};
use serde::Serialize;
use std::collections::BTreeMap;

/// A rank whose task has ended, or whose node has not given details, has only the first three.
#[derive(Serialize)]
pub struct RankRow {
    rank: u32,
    node: String,
    state: String,
    pid: Option<i32>,
    kernel_state: Option<String>,
    cpu_percent: Option<u32>,
    /// For how long it has likely been in a call to its server, from a second on.
    waiting_seconds: Option<u64>,
}

pub fn rows(states: &[Awaited], details: impl Iterator<Item = RankDetail>) -> Vec<RankRow> {
    let details = BTreeMap::from_iter(details.map(|detail| (detail.rank, detail)));
    let mut rows = Vec::new();
    for Awaited { node, ranks, state } in states {
        rows.extend(parse_ranks(ranks).iter().map(|rank| {
            let detail = details.get(&rank);
            RankRow {
                rank: rank.0,
                node: node.clone(),
                state: state.clone(),
                pid: detail.map(|detail| detail.pid),
                kernel_state: detail.map(|detail| detail.kernel_state.clone()),
                cpu_percent: detail.map(|detail| detail.cpu_percent),
                waiting_seconds: detail
                    .and_then(|detail| detail.waited)
                    .map(|age| age.as_secs())
                    .filter(|&seconds| seconds > 0),
            }
        }));
    }
    rows.sort_by_key(|row| row.rank);
    rows
}

/// libpmix tells of a collective only when all of a node's members are in it, so every node may lack one.
pub fn likely_wait(rows: &[RankRow]) -> Option<Wait> {
    let seconds = rows.iter().filter_map(|row| row.waiting_seconds).max()?;
    let (waiting, others): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.waiting_seconds.is_some());
    let is_connected = |row: &RankRow| row.state == RankState::Connected.to_string() && row.pid.is_some();
    let awaited = |row: &RankRow| Awaited {
        node: row.node.clone(),
        ranks: row.rank.to_string(),
        state: if is_connected(row) { "likely late".into() } else { row.state.clone() },
    };
    let ranks = RankSet::from_iter(waiting.iter().map(|row| Rank(row.rank)));
    Some(Wait {
        collective: format!(
            "likely a fence or a get, in rank{} {ranks}",
            if ranks.len() == 1 { "" } else { "s" }
        ),
        seconds,
        likely_deadlock: others.is_empty().then(|| "all ranks wait, and none can end another's wait".into()),
        waiting_for: by_state(&Vec::from_iter(others.into_iter().map(awaited))),
        unlisted_nodes: 0,
    })
}

pub fn table(rows: &[RankRow]) -> String {
    let cells = |row: &RankRow| {
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        [
            row.rank.to_string(),
            row.node.clone(),
            or_dash(row.pid.map(|pid| pid.to_string())),
            or_dash(row.kernel_state.clone()),
            or_dash(row.cpu_percent.map(|percent| format!("{percent}%"))),
            row.waiting_seconds
                .map_or(row.state.clone(), |seconds| format!("likely in a call for {seconds} s")),
        ]
    };
    output::table(["RANK", "NODE", "PID", "KERNEL", "CPU", "STATE"], rows.iter().map(cells))
}
