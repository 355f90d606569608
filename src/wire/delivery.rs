//! Delivers each message once, across broken connections and changes of path.

use super::{FRAME_PREFIX, Frame};
use crate::step::{Payload, limits};
use std::collections::{BTreeSet, VecDeque};

/// Every frame carries an acknowledgement. One is sent by itself only when the peer is keeping this many
/// bytes or frames for want of it.
const ACKNOWLEDGE_AFTER_BYTES: usize = 512 << 10;
const ACKNOWLEDGE_AFTER_FRAMES: u64 = 256;
/// How far ahead of a missing frame others are accepted.
const WINDOW: u64 = 1 << 16;
/// No peer can truly have had more frames, and counting on from here cannot overflow.
const LARGEST_NUMBER: u64 = 1 << 62;

/// The messages for one peer. A frame is kept until the peer has acknowledged it.
#[derive(Debug, Default)]
pub struct Outbox {
    urgent: VecDeque<Payload>,
    bulk: VecDeque<Payload>,
    /// The frames that have been given numbers, from `acknowledged + 1` on.
    numbered: VecDeque<Payload>,
    acknowledged: u64,
    /// How many of `numbered` have gone out on the current path.
    sent: usize,
    /// Of the messages in all three queues.
    bytes: u64,
}

impl Outbox {
    pub fn push(&mut self, body: Payload, bulk: bool) {
        self.bytes += body.len() as u64;
        if bulk {
            self.bulk.push_back(body);
        } else {
            self.urgent.push_back(body);
        }
    }

    pub fn is_full(&self) -> bool {
        self.len() >= limits::QUEUED_MESSAGES || self.bytes >= limits::QUEUED_BYTES
    }

    /// Whether the peer has acknowledged everything.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn len(&self) -> usize {
        self.urgent.len() + self.bulk.len() + self.numbered.len()
    }

    pub fn has_unsent(&self) -> bool {
        self.sent < self.numbered.len() || !self.urgent.is_empty() || !self.bulk.is_empty()
    }

    /// The next frame to send, which also acknowledges what `inbox` has had.
    pub fn next_frame(&mut self, inbox: &mut Inbox) -> Option<Frame> {
        if self.sent == self.numbered.len() {
            match self.urgent.pop_front().or_else(|| self.bulk.pop_front()) {
                Some(body) => self.numbered.push_back(body),
                None if inbox.owes_acknowledgement() => return Some(inbox.acknowledgement()),
                None => return None,
            }
        }
        self.sent += 1;
        let body = self.numbered[self.sent - 1].clone();
        Some(Frame { number: self.acknowledged + self.sent as u64, acknowledged: inbox.acknowledge(), body })
    }

    /// The next frames to send, up to the one with which they reach this size.
    pub fn next_batch(&mut self, inbox: &mut Inbox, size: usize) -> Vec<Frame> {
        let mut frames = Vec::new();
        let mut bytes = 0;
        while bytes < size
            && let Some(frame) = self.next_frame(inbox)
        {
            bytes += FRAME_PREFIX + frame.body.len();
            frames.push(frame);
        }
        frames
    }

    /// The same for a second path, from the first frame that is not acknowledged. The current path is unaffected.
    pub fn repeat_batch(&mut self, inbox: &mut Inbox, size: usize) -> Vec<Frame> {
        let sent = std::mem::take(&mut self.sent);
        let frames = self.next_batch(inbox, size);
        self.sent = sent;
        frames
    }

    /// The path broke: whatever is not acknowledged goes again.
    pub fn rewind(&mut self) {
        self.sent = 0;
    }

    pub fn acknowledge(&mut self, number: u64) {
        // A link that was forgotten and made anew goes on from the peer's count. The peer would otherwise take
        // its frames for repeats.
        if self.numbered.is_empty() {
            self.acknowledged = self.acknowledged.max(number.min(LARGEST_NUMBER));
        }
        let count = number.saturating_sub(self.acknowledged).min(self.numbered.len() as u64);
        self.bytes -= self.numbered.drain(..count as usize).map(|body| body.len() as u64).sum::<u64>();
        self.acknowledged += count;
        self.sent = self.sent.saturating_sub(count as usize);
    }
}

/// Which of one peer's frames have come.
#[derive(Debug, Default)]
pub struct Inbox {
    /// Every frame up to this number has come.
    complete_to: u64,
    /// The frames that have come after a gap.
    ahead: BTreeSet<u64>,
    acknowledged: u64,
    unacknowledged_bytes: usize,
}

impl Inbox {
    /// Whether the frame is new, and so to be delivered.
    pub fn admit(&mut self, frame: &Frame) -> bool {
        let gap = frame.number.saturating_sub(self.complete_to);
        if gap == 1 && self.ahead.is_empty() {
            self.complete_to += 1;
        } else if gap == 0 || gap > WINDOW || !self.ahead.insert(frame.number) {
            return false;
        }
        while self.ahead.remove(&(self.complete_to + 1)) {
            self.complete_to += 1;
        }
        self.unacknowledged_bytes += frame.body.len();
        true
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.unacknowledged_bytes >= ACKNOWLEDGE_AFTER_BYTES
            || self.complete_to - self.acknowledged >= ACKNOWLEDGE_AFTER_FRAMES
    }

    /// A frame that only acknowledges.
    pub fn acknowledgement(&mut self) -> Frame {
        Frame { acknowledged: self.acknowledge(), ..Frame::default() }
    }

    fn acknowledge(&mut self) -> u64 {
        self.acknowledged = self.complete_to;
        self.unacknowledged_bytes = 0;
        self.complete_to
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_outbox_goes_on_from_what_the_peer_has_had() {
        let mut outbox = Outbox::default();
        outbox.acknowledge(41);
        outbox.push(Payload::default(), false);
        assert_eq!(outbox.next_frame(&mut Inbox::default()).unwrap().number, 42);
    }

    #[test]
    fn an_outbox_is_full_until_the_peer_acknowledges() {
        let mut outbox = Outbox::default();
        (0..limits::QUEUED_MESSAGES).for_each(|_| outbox.push(Payload::default(), false));
        let frame = outbox.next_frame(&mut Inbox::default()).unwrap();
        assert!(outbox.is_full());
        outbox.acknowledge(frame.number);
        assert!(!outbox.is_full());
    }

    #[test]
    fn a_few_large_messages_fill_an_outbox_too() {
        let mut outbox = Outbox::default();
        let body = Payload::from(bytes::Bytes::from(vec![0; 1 << 20]));
        (0..limits::QUEUED_BYTES >> 20).for_each(|_| outbox.push(body.clone(), true));
        let frame = outbox.next_frame(&mut Inbox::default()).unwrap();
        assert!(outbox.is_full());
        outbox.acknowledge(frame.number);
        assert!(!outbox.is_full());
    }
}
