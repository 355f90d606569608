//! Frames for a peer that neither a connection nor Slurm reaches from here go through a third node.
//!
//! That node passes a batch on through Slurm, and tells nobody whether it could. So one batch is on its way at a
//! time, and the peer answers each. Until it has, only empty batches go, each through another node: a large one
//! would hold a thread of a frozen peer's slurmd.

use crate::durations::{DETOUR_DELAY, DETOUR_PAUSE_LONGEST};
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
    route: Route,
    owes_answer: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Untried,
    Unanswered,
    Working,
}

impl Detour {
    pub fn after(pause: Duration, peer: Peer) -> Self {
        Self { via: peer.node.0 + 1, since: None, pause, route: Route::Untried, owes_answer: false }
    }

    /// The peer's frames have come through the node `via`, which is therefore the best way back.
    pub fn heard(via: NodeId, frames: &[Frame]) -> Self {
        // A batch without frames asks whether this node lives.
        let owes_answer = frames.is_empty() || frames.iter().any(|frame| frame.number != 0);
        Self { via: via.0, since: None, pause: Duration::ZERO, route: Route::Working, owes_answer }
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
        let route = std::mem::replace(&mut self.route, Route::Unanswered);
        if route == Route::Unanswered {
            self.via = self.via.wrapping_add(STRIDE);
            self.pause = (self.pause * 2).min(DETOUR_PAUSE_LONGEST);
        } else {
            self.pause = DETOUR_DELAY;
        }
        self.since = Some(now);
        Some(if route == Route::Working { outbox.repeat_batch(inbox, BATCH_BYTES) } else { Vec::new() })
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::{Payload, StepId};

    #[test]
    fn frames_go_only_the_way_that_an_answer_has_come() {
        let (mut outbox, mut inbox, mut now) = (Outbox::default(), Inbox::default(), Instant::now());
        outbox.push(Payload::default(), true);
        let mut sizes = |mut detour: Detour| {
            [(); 3].map(|()| {
                now += DETOUR_PAUSE_LONGEST;
                detour.next_batch(now, true, &mut outbox, &mut inbox).unwrap().len()
            })
        };
        assert_eq!(
            sizes(Detour::after(Duration::ZERO, Peer { step: StepId(0), node: NodeId(1) })),
            [0, 0, 0]
        );
        assert_eq!(sizes(Detour::heard(NodeId(2), &[Frame::default()])), [1, 0, 0]);
    }
}
