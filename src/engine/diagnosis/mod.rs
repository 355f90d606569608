//! Finds out why a step waits, and tells the user.

mod cycles;
mod local_waits;
mod proc_table;
pub mod recorder;
mod reports;
mod stack_reports;
mod stalls;
mod start_up;
pub mod surveys;
#[cfg(test)]
mod tests;
pub mod wording;

use super::{context::Context, timer::Timer};
use crate::collective::Registry;
use crate::durations::{FIRST_TIME_LIMIT_CHECK, STALL_DELAY};
use crate::step::{Peer, RankSet, Signature};
use crate::wire::{Awaited, NodeStatus, StallReport, WaitStatus};
use stalls::StallMonitor;
use std::time::Instant;

pub struct Diagnosis {
    pub stalls: stalls::Stalls,
    pub start_up: start_up::StartUp,
    pub proc_tables: proc_table::ProcTables,
    pub reports: reports::Reports,
    pub local_waits: local_waits::LocalWaits,
    pub surveys: surveys::Surveys,
    pub stack_reports: stack_reports::StackReports,
    pub recorder: recorder::Recorder,
}

impl Diagnosis {
    pub fn new(cx: &mut Context) -> Self {
        if cx.settings.stacks && cx.is_head() {
            cx.timers.set(Timer::TimeLimit, cx.now + FIRST_TIME_LIMIT_CHECK);
        }
        Self {
            stalls: Default::default(),
            start_up: Default::default(),
            proc_tables: Default::default(),
            reports: Default::default(),
            local_waits: Default::default(),
            surveys: Default::default(),
            stack_reports: Default::default(),
            recorder: recorder::Recorder::new(cx.now),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.stalls.monitors().next().is_none() && self.proc_tables.is_idle()
    }

    pub fn status(&self, cx: &Context, registry: &Registry, now: Instant) -> NodeStatus {
        let ranks = cx.ranks.by_state(cx.steps.everyone());
        let wait = |(signature, monitor)| wait_status(cx, registry, signature, monitor, now);
        NodeStatus {
            node: cx.words().node(cx.me),
            ranks: ranks.iter().map(|(state, ranks)| awaited(cx, cx.me, ranks, state.to_string())).collect(),
            waits: self.stalls.monitors().filter_map(wait).collect(),
        }
    }
}

/// The root describes a round, unless a silent parent cuts this node off from it.
fn wait_status(
    cx: &Context,
    registry: &Registry,
    signature: &Signature,
    monitor: &StallMonitor,
    now: Instant,
) -> Option<WaitStatus> {
    let (stall, found_at) = match monitor.tree.parent() {
        None => monitor.latest.clone()?,
        Some(parent) if cx.liveness.silence(parent, now) > STALL_DELAY => {
            let missing = vec![cx.silent_member(parent, &signature.set)];
            (StallReport { waited: registry.get(signature)?.waited(now), missing, unlisted: 0 }, now)
        }
        Some(_) => return None,
    };
    Some(WaitStatus {
        collective: cx.words().collective(signature),
        waited: stall.waited?.saturating_add(now - found_at),
        waiting_for: stall
            .missing
            .iter()
            .map(|node| awaited(cx, node.peer, &node.ranks, cx.words().state(node, &signature.set)))
            .collect(),
        unlisted_nodes: stall.unlisted,
        likely_deadlock: monitor.cycles.current(&stall, now).map(|cycle| cx.words().cycle(&cycle)),
    })
}

fn awaited(cx: &Context, peer: Peer, ranks: &RankSet, state: String) -> Awaited {
    Awaited { node: cx.words().node(peer), ranks: ranks.to_string(), state }
}
