//! Frames for a peer that neither a connection nor Slurm reaches from here go through a third node.
//!
//! That node passes a batch on through Slurm, and tells nobody whether it could. So one batch is on its way at a
//! time, the peer answers each, and one without an answer goes again through another node.

use crate::durations::{DETOUR_DELAY, RELAY_PAUSE_LONGEST};
use crate::step::{NodeId, Peer};
use crate::transport::relay::BATCH_BYTES;
use crate::wire::{Frame, Inbox, Outbox};
use std::time::{Duration, Instant};

/// The step from one third node to the next. It is a prime, so that all get their turn, and large, because
/// nodes with close numbers often share a switch.
const STRIDE: u32 = 7919;

pub struct Detour {
    /// Picks the third node from those of the peer's step.
    via: u32,
    /// The next batch may go `pause` after `since`, which is `None` until the clock is next read.
    since: Option<Instant>,
    pause: Duration,
    awaits_answer: bool,
    owes_answer: bool,
}

impl Detour {
    pub fn after(pause: Duration, peer: Peer) -> Self {
        Self { via: peer.node.0 + 1, since: None, pause, awaits_answer: false, owes_answer: false }
    }

    /// The peer's frames have come through the node `via`, which is therefore the best way back.
    pub fn heard(via: NodeId, frames: &[Frame]) -> Self {
        // A batch without frames asks whether this node lives.
        let owes_answer = frames.is_empty() || frames.iter().any(|frame| frame.number != 0);
        Self { via: via.0, since: None, pause: Duration::ZERO, awaits_answer: false, owes_answer }
    }

    /// The batch to send now, if any. `needs_answer` is whether this node wants to hear from the peer.
    pub fn next_batch(
        &mut self,
        now: Instant,
        needs_answer: bool,
        outbox: &mut Outbox,
        inbox: &mut Inbox,
    ) -> Option<Vec<Frame>> {
        let is_due = *self.since.get_or_insert(now) + self.pause <= now;
        let owed_answer = std::mem::take(&mut self.owes_answer);
        if !(needs_answer && is_due) {
            return if owed_answer { Some(vec![inbox.acknowledgement()]) } else { None };
        }
        if self.awaits_answer {
            self.via = self.via.wrapping_add(STRIDE);
            self.pause = (self.pause * 2).min(RELAY_PAUSE_LONGEST);
        } else {
            self.pause = DETOUR_DELAY;
        }
        self.since = Some(now);
        self.awaits_answer = true;
        Some(outbox.repeat_batch(inbox, BATCH_BYTES))
    }

    pub fn next_try(&self) -> Option<Instant> {
        self.since.map(|since| since + self.pause)
    }

    /// `None` if the peer's step, which has this many nodes, has no third one.
    pub fn third_node(&self, me: Peer, peer: Peer, nodes: u32) -> Option<NodeId> {
        let mut candidates = (0..3).map(|offset| NodeId(self.via.wrapping_add(offset) % nodes));
        candidates.find(|&node| node != peer.node && Peer { node, ..peer } != me)
    }
}
