//! Ranks that never connect, beside ranks of the same node that have.
//!
//! libpmix tells of a fence only when all the node's members are in it. If every node lacks one, as in
//! any step of one node, no collective is seen to wait.

use super::stalls::Stalls;
use crate::durations::START_UP_REPORT_DELAY;
use crate::engine::context::Context;
use crate::engine::event::Event;
use crate::engine::timer::Timer;
use crate::wire::{Blame, Note, Outcome, RankState, Report};
use std::time::Instant;

#[derive(Default)]
pub struct StartUp {
    /// Since when some of the local ranks have been connected, and others have not.
    since: Option<Instant>,
}

impl StartUp {
    pub fn ranks_changed(&mut self, cx: &mut Context) {
        if !cx.ranks.any_connected() || !cx.ranks.any_unconnected() {
            self.since = None;
            cx.timers.cancel(&Timer::StartUp);
        } else if self.since.is_none() {
            self.since = Some(cx.now);
            schedule_check(cx, cx.now);
        }
    }

    pub fn check(&mut self, cx: &mut Context, stalls: &Stalls) {
        let Some(since) = self.since else { return };
        // The late ranks' handshakes may be among what the server has yet to read.
        if cx.status.server_is_behind() {
            return cx.timers.set(Timer::StartUp, cx.now + START_UP_REPORT_DELAY);
        }
        schedule_check(cx, since);
        let groups = cx.ranks.by_state(cx.steps.everyone());
        let Some((state, late)) = groups.iter().find(|group| group.0 == RankState::NotConnected) else {
            return;
        };
        // The root of a collective that waits for them names them itself.
        if stalls
            .monitors()
            .any(|(signature, _)| late.iter().any(|rank| signature.set.contains(cx.proc(rank))))
        {
            return;
        }
        let (waited, timeout) = ((cx.now - since).saturating_sub(START_UP_REPORT_DELAY), cx.settings.timeout);
        let who = format!("{} on {} ({state})", cx.words().ranks(cx.me.step, late), cx.words().node(cx.me));
        // The late task may be a helper that has no use for PMIx, so the site's timeout does not end the step.
        if waited >= timeout && cx.settings.timeout_is_strict {
            cx.emit(Event::Blamed(Blame {
                outcome: Outcome::TimedOut,
                node: Some(cx.me.node),
                rank: late.first(),
            }));
            cx.emit(Event::EndsByTimeout(format!(
                "the start-up timed out after {} s, waiting for {who}",
                timeout.as_secs()
            )));
        } else {
            let line = format!("the start-up has waited {} s for {who}", waited.as_secs());
            cx.report(Report::on("start-up", &line));
            cx.emit(Event::Note(Note::Stall(cx.me.node, line)));
        }
    }
}

fn schedule_check(cx: &mut Context, since: Instant) {
    let waits = cx.settings.stall_report.into_iter().chain([cx.settings.timeout]);
    let times = waits.filter_map(|wait| since.checked_add(wait.saturating_add(START_UP_REPORT_DELAY)));
    if let Some(next) = times.filter(|&at| at > cx.now).min() {
        cx.timers.set(Timer::StartUp, next);
    }
}
