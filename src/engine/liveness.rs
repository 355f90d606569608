//! Whether peers answer. They are asked only while something waits for them.

use super::Engine;
use crate::step::{Peer, Signature, StepId};
use crate::wire::{Broadcast, Message, MissingNode, RankState, Report, StallReport};
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::{Duration, Instant};

const LOOK_INTERVALS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(10));

#[derive(Default)]
pub(super) struct Liveness {
    heard: FxHashSet<Peer>,
    unanswered_since: FxHashMap<Peer, Instant>,
}

impl Liveness {
    pub fn heard_from(&mut self, peer: Peer) {
        self.heard.insert(peer);
        self.unanswered_since.remove(&peer);
    }

    pub fn forget_step(&mut self, step: StepId) {
        self.heard.retain(|peer| peer.step != step);
        self.unanswered_since.retain(|peer, _| peer.step != step);
    }

    /// Notes that the peer has been asked something. Returns whether it had answered all before.
    pub fn expect(&mut self, peer: Peer, now: Instant) -> bool {
        let had_answered = !self.unanswered_since.contains_key(&peer);
        self.unanswered_since.entry(peer).or_insert(now);
        had_answered
    }

    /// A ping that has only just gone out does not count against it.
    pub fn is_answering(&self, peer: Peer, now: Instant) -> bool {
        self.heard.contains(&peer) && self.silence(peer, now) < LOOK_INTERVALS.0
    }

    pub fn silence(&self, peer: Peer, now: Instant) -> Duration {
        self.unanswered_since.get(&peer).map_or(Duration::ZERO, |&since| now - since)
    }
}

impl Engine {
    /// How often a long wait is looked at: often enough to keep the timeout and the stall report near their times.
    pub(super) fn look_interval(&self) -> Duration {
        let soonest = self
            .settings
            .stall_report
            .map_or(self.settings.timeout, |stall| stall.min(self.settings.timeout));
        (soonest / 4).clamp(LOOK_INTERVALS.0, LOOK_INTERVALS.1)
    }

    /// Pings the peer, and returns for how long it has not answered.
    pub(super) fn silence_of(&mut self, peer: Peer) -> Duration {
        if self.liveness.expect(peer, self.now) {
            self.send(peer, Message::Ping);
        }
        self.liveness.silence(peer, self.now)
    }

    /// All that can be said of a peer that does not answer.
    pub(super) fn silent_missing(&self, peer: Peer, signature: &Signature) -> MissingNode {
        let state = match self.liveness.heard.contains(&peer) {
            true => RankState::Silent(self.liveness.silence(peer, self.now)),
            false => RankState::NotStarted,
        };
        MissingNode { peer, ranks: self.world.members_on(peer, &signature.set), state, waits_in: Vec::new() }
    }

    /// Checks on a peer that a collective depends on, where the root cannot.
    pub(super) fn mind(&mut self, peer: Peer, signature: &Signature) {
        let silence = self.silence_of(peer);
        if silence.is_zero() {
            return;
        }
        let stall = StallReport {
            waited: Some(silence),
            missing: vec![self.silent_missing(peer, signature)],
            unlisted: 0,
        };
        if silence >= self.settings.timeout {
            self.time_out(signature, &stall, None);
        } else if self.settings.stall_report.is_some_and(|stall| silence >= stall) {
            self.say(Report::on(self.silence_topic(peer), self.world.stalled(signature, &stall, None)));
        }
    }

    /// Each neighbour of a silent node notices it, and the user needs to hear that once.
    pub(super) fn silence_topic(&self, peer: Peer) -> String {
        format!("silence of {}", self.world.node(peer))
    }

    /// Under recovery a silent node is lost, and the step goes on. Otherwise the step ends.
    pub(super) fn time_out(
        &mut self,
        signature: &Signature,
        stall: &StallReport,
        cycle: Option<&[crate::wire::Wait]>,
    ) {
        let is_silent = |missing: &&MissingNode| matches!(missing.state, RankState::Silent(silence) if silence >= self.settings.timeout);
        match stall.missing.iter().find(is_silent).filter(|_| self.settings.recover) {
            Some(silent) => self.spread(Broadcast::NodeLost { peer: silent.peer, had_finished: false }),
            None => self.fault(self.world.timed_out(signature, self.settings.timeout, stall, cycle)),
        }
    }
}
