//! Ranks that wait in a call of which the engine has not heard.
//!
//! libpmix tells of a fence only when all the node's members are in it. If every node lacks one, no collective is
//! seen to wait. The server can infer who has called, and is asked only when there is cause: a rank has exited, or
//! the job has set its own timeout or `PMIxStacks`.

use super::stalls::Stalls;
use crate::collective::Registry;
use crate::durations::{EXITED_RANK_PATIENCE, STALL_DELAY};
use crate::engine::{context::Context, event::Event, timer::Timer};
use crate::step::{Loss, Rank, RankSet};
use crate::wire::{Blame, Note, Outcome, RankState, Report, inspection::Waits};
use fenceline_common::channel::Command;
use std::{mem, time::Duration, time::Instant};

#[derive(Default)]
pub struct LocalWaits {
    has_finished_rank: bool,
    last_activity: Option<Instant>,
    is_asking: bool,
}

impl LocalWaits {
    pub fn rank_exited(&mut self, cx: &mut Context, rank: Rank) {
        if matches!(cx.ranks.loss(rank), Some(Loss::Finished(_))) {
            self.has_finished_rank = true;
            self.ranks_active(cx);
        }
    }

    /// A rank may have begun to wait.
    pub fn ranks_active(&mut self, cx: &mut Context) {
        self.last_activity = Some(cx.now);
        match self.thresholds(cx).min() {
            Some(first) if cx.ranks.any_connected() => cx.timers.set_by(Timer::LocalWaits, cx.now + first),
            _ => cx.timers.cancel(&Timer::LocalWaits),
        }
    }

    /// The ages at which a wait is acted on.
    fn thresholds(&self, cx: &Context) -> impl Iterator<Item = Duration> + use<> {
        let settings = &cx.settings;
        let after_exit =
            settings.stall_report.filter(|_| self.has_finished_rank).map(|_| EXITED_RANK_PATIENCE);
        let has_cause = self.has_finished_rank || settings.timeout_is_strict || settings.stacks;
        after_exit.into_iter().chain(Some(settings.timeout).filter(|_| has_cause))
    }

    pub fn ask(&mut self, cx: &mut Context) {
        if cx.ranks.any_connected() {
            self.is_asking = true;
            cx.command(Command::FindWaits(cx.ranks.running_tasks()));
        }
    }

    pub fn judge(&mut self, cx: &mut Context, registry: &Registry, stalls: &Stalls, waits: &Waits) {
        if !mem::take(&mut self.is_asking) {
            return;
        }
        // The server sends no further word of activity for a moment, so a call may have come since it looked.
        if let Some(at) = self.last_activity.filter(|&at| cx.now < at + STALL_DELAY) {
            self.ranks_active(cx);
            self.last_activity = Some(at);
        }
        let Some(waited) = waits.ranks.iter().map(|&(_, age)| age).max() else { return };
        // What the engine has been asked for has reports of its own, and any of these ranks may be waiting for that.
        let is_explained = !cx.unanswered.is_empty()
            || !registry.is_empty()
            || stalls.monitors().next().is_some()
            || cx.status.server_is_behind();
        let next = self.thresholds(cx).filter_map(|age| age.checked_sub(waited)).min();
        let is_clear = waits.is_confirmed && !is_explained;
        if let Some(pause) = next.or(Some(cx.settings.timeout).filter(|_| !is_clear)) {
            cx.timers.set_by(Timer::LocalWaits, cx.now + pause.max(STALL_DELAY / 10));
        }
        if is_clear && self.thresholds(cx).any(|age| waited >= age) {
            report(cx, waits, waited);
        }
    }
}

fn report(cx: &mut Context, waits: &Waits, waited: Duration) {
    let waiting = RankSet::from_iter(waits.ranks.iter().map(|&(rank, _)| rank));
    let late = cx.ranks.in_state(|state| state == RankState::Connected).without(&waiting);
    let finalized = cx.ranks.in_state(|state| state == RankState::Finalized);
    let exited = cx.ranks.in_state(|state| matches!(state, RankState::Exited(Loss::Finished(_))));
    let missing = [(late, "likely late"), (finalized, "finalized"), (exited, "finalized and exited")];
    let culprit = missing.iter().find_map(|(ranks, _)| ranks.first());
    let has_timed_out = waited >= cx.settings.timeout;
    // Before the timeout, a rank that still runs is only slow. One that has not connected is `StartUp`'s to report.
    let may_yet_come = !missing[0].0.is_empty() || !missing[1].0.is_empty();
    if (may_yet_come && !has_timed_out) || cx.ranks.any_unconnected() {
        return;
    }
    let ends_step = has_timed_out && cx.settings.timeout_is_strict;
    let line = cx.words().local_wait(cx.me, &waiting, waited, &missing, ends_step);
    if ends_step {
        cx.emit(Event::Blamed(Blame { outcome: Outcome::TimedOut, node: Some(cx.me.node), rank: culprit }));
        cx.emit(Event::EndsByTimeout(line));
    } else {
        let topic = format!("a wait on {}", cx.words().node(cx.me));
        cx.emit(Event::Note(Note::Stall(cx.me.node, line.clone())));
        cx.report(Report::on(topic, line));
        cx.emit(Event::LongWait);
    }
}
