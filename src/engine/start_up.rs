//! Ranks that never connect, beside ranks of the same node that have.
//!
//! libpmix tells of a fence only when all the node's members are in it. If every node lacks one, as in
//! any step of one node, no collective is seen to wait.

use super::{Engine, Timer};
use crate::wire::{RankState, Report};
use std::time::{Duration, Instant};

/// A collective's report says more, so it gets time to come first.
const DEFERENCE: Duration = Duration::from_secs(3);

impl Engine {
    pub(super) fn watch_start_up(&mut self) {
        if !self.ranks.any_connected() || !self.ranks.any_unconnected() {
            self.half_started_at = None;
            self.timers.cancel(&Timer::StartUp);
        } else if self.half_started_at.is_none() {
            self.half_started_at = Some(self.now);
            self.set_start_up_timer(self.now);
        }
    }

    fn set_start_up_timer(&mut self, since: Instant) {
        let waits = self.settings.stall_report.into_iter().chain([self.settings.timeout]);
        let times = waits.filter_map(|wait| since.checked_add(wait.saturating_add(DEFERENCE)));
        if let Some(next) = times.filter(|&at| at > self.now).min() {
            self.timers.set(Timer::StartUp, next);
        }
    }

    pub(super) fn start_up_timer(&mut self) {
        let Some(since) = self.half_started_at else { return };
        // The late ranks' greetings may be among what the server has yet to read.
        if self.server_is_behind() {
            return self.timers.set(Timer::StartUp, self.now + DEFERENCE);
        }
        self.set_start_up_timer(since);
        let groups = self.ranks.by_state(self.world.everyone());
        let Some((state, late)) = groups.iter().find(|group| group.0 == RankState::NotConnected) else {
            return;
        };
        // The root of a collective that waits for them names them itself.
        if self
            .vigils
            .keys()
            .any(|key| self.world.members_on(self.me, &key.set).iter().any(|rank| late.contains(rank)))
        {
            return;
        }
        let (waited, node) = ((self.now - since).saturating_sub(DEFERENCE), self.world.node(self.me));
        let who = format!("{} on {node} ({state})", self.world.ranks(self.me.step, late));
        // Nobody may be waiting: the late task may be a helper that has no use for PMIx.
        if waited >= self.settings.timeout && self.settings.timeout_from_job {
            self.fault(format!(
                "the start-up timed out after {} s, waiting for {who}",
                self.settings.timeout.as_secs()
            ));
        } else {
            self.say(Report::on(
                "start-up",
                format!("the start-up has waited {} s for {who}", waited.as_secs()),
            ));
        }
    }
}
