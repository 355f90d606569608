//! Which peers have been heard from, and which owe a reply.

use crate::durations::SHORTEST_CHECK_INTERVAL;
use crate::step::{Peer, StepId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Liveness {
    heard: FxHashSet<Peer>,
    unanswered_since: FxHashMap<Peer, Instant>,
}

impl Liveness {
    pub fn has_heard(&self, peer: Peer) -> bool {
        self.heard.contains(&peer)
    }

    /// A ping that has only just gone out does not count against the peer.
    pub fn is_answering(&self, peer: Peer, now: Instant) -> bool {
        self.has_heard(peer) && self.silence(peer, now) < SHORTEST_CHECK_INTERVAL
    }

    pub fn silence(&self, peer: Peer, now: Instant) -> Duration {
        self.unanswered_since.get(&peer).map_or(Duration::ZERO, |&since| now - since)
    }

    pub(super) fn heard_from(&mut self, peer: Peer) {
        self.heard.insert(peer);
        self.unanswered_since.remove(&peer);
    }

    /// Notes that the peer owes a reply. Returns whether it owed none before.
    pub(super) fn expect(&mut self, peer: Peer, now: Instant) -> bool {
        let had_answered = !self.unanswered_since.contains_key(&peer);
        self.unanswered_since.entry(peer).or_insert(now);
        had_answered
    }

    pub(super) fn forget_step(&mut self, step: StepId) {
        self.heard.retain(|peer| peer.step != step);
        self.unanswered_since.retain(|peer, _| peer.step != step);
    }
}
