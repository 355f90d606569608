//! Plays the links: the real codec and channels over connections that delay, repeat and break.

use super::{Cluster, Event, Fate, NodeEvent, ms, secs};
use bytes::BytesMut;
use fenceline::engine::Input;
use fenceline::step::NodeId;
use fenceline::wire::{Frame, Inbox, Message, Outbox, encode};
use rand::{Rng, rngs::SmallRng};
use std::time::Duration;

/// How long the real links take to be sure that a peer has gone.
const GONE_AFTER: Duration = secs(2);

/// One node's end of its link to another.
#[derive(Default)]
pub struct Link {
    outbox: Outbox,
    inbox: Inbox,
    /// Counts resets. Frames of an earlier connection are lost.
    connection: u32,
    held: bool,
    reached: bool,
    told_gone: bool,
}

pub enum LinkEvent {
    Up,
    Frame { connection: u32, bytes: BytesMut },
    Gone,
}

impl Cluster {
    fn link(&mut self, at: NodeId, to: NodeId) -> &mut Link {
        self.nodes[at.index()].links.entry(to).or_default()
    }

    /// The network's whole model of time.
    fn transit(&self, rng: &mut SmallRng) -> Duration {
        self.plan.weather.longest_delay.mul_f64(rng.random::<f64>().powi(2))
    }

    pub(super) fn hold(&mut self, node: NodeId, other: NodeId) {
        self.link(node, other).held = true;
        let mut rng = self.chance(("call", node, other));
        let delay = self.transit(&mut rng);
        self.agenda.after(delay, Event::Link { from: other, to: node, event: LinkEvent::Up });
        self.notice_if_gone(node, other);
    }

    pub(super) fn send(&mut self, from: NodeId, to: NodeId, message: Message) {
        let bulk = message.is_bulk();
        let mut rng = self.chance(("reset", from, to, std::mem::discriminant(&message)));
        let body = message.into_body().expect("the engine's messages are within the limits");
        self.link(from, to).outbox.push(body, bulk);
        self.flush(from, to);
        self.notice_if_gone(from, to);
        if rng.random_bool(self.plan.weather.resets) {
            let delay = self.transit(&mut rng);
            self.agenda.after(delay, Event::Reset(from, to));
        }
    }

    fn flush(&mut self, from: NodeId, to: NodeId) {
        loop {
            let Link { outbox, inbox, connection, .. } = self.link(from, to);
            let (Some(frame), connection) = (outbox.next_frame(inbox), *connection) else { return };
            let kind = frame.body.pieces().first().map(|header| header[4]);
            let mut rng = self.chance(("frame", from, to, kind));
            let pieces = frame.into_pieces();
            for _ in 0..=u8::from(rng.random_bool(self.plan.weather.duplicates)) {
                let event = LinkEvent::Frame { connection, bytes: pieces.joined().into() };
                let delay = self.transit(&mut rng);
                self.agenda.after(delay, Event::Link { from, to, event });
            }
        }
    }

    pub(super) fn reset(&mut self, one: NodeId, other: NodeId) {
        for (from, to) in [(one, other), (other, one)] {
            let link = self.link(from, to);
            link.connection += 1;
            link.outbox.rewind();
            // A finished node stays until its last words are out.
            if matches!(self.history.fates[from.index()], Fate::Running | Fate::Finished { .. }) {
                self.flush(from, to);
            }
        }
    }

    /// The node's slurmstepd has gone, which those who hold a link to it find out.
    pub(super) fn close_links(&mut self, gone: NodeId) {
        for other in self.nodes[gone.index()].links.keys().copied().collect::<Vec<_>>() {
            if self.link(other, gone).held {
                self.notice_if_gone(other, gone);
            }
        }
    }

    fn notice_if_gone(&mut self, node: NodeId, other: NodeId) {
        let delay = match self.history.fates[other.index()] {
            Fate::Crashed => {
                ms(self.chance(("gone", node, other)).random_range(1..=GONE_AFTER.as_millis() as u64))
            }
            Fate::Finished { .. } => GONE_AFTER,
            _ => return,
        };
        // Like the real links, these cannot tell a peer that was never reached from one that starts late.
        let link = self.link(node, other);
        if link.reached && !std::mem::replace(&mut link.told_gone, true) {
            self.agenda.after(delay, Event::Link { from: other, to: node, event: LinkEvent::Gone });
        }
    }

    /// A peer that has proved itself may still send anything that decodes.
    fn garble(&mut self, from: NodeId, to: NodeId, frame: &Frame) {
        let mut rng = self.chance(("garble", from, to));
        if !rng.random_bool(self.plan.weather.garbles) {
            return;
        }
        let garbled = (0..20).find_map(|_| {
            let mut body = frame.body.joined().to_vec();
            let mut header = u32::from_be_bytes(*body.first_chunk().unwrap()) as usize;
            for _ in 0..rng.random_range(0..3) {
                let at = 4 + rng.random_range(0..header);
                // The largest numbers of 32 and of 64 bits, or a small one.
                let number = match rng.random_range(0..6) {
                    0 => encode(&u32::MAX),
                    1 => encode(&u64::MAX),
                    2 => vec![rng.random_range(0..24)],
                    _ => vec![rng.random_range(0..4)],
                };
                header += number.len() - 1;
                body.splice(at..=at, number);
            }
            body[..4].copy_from_slice(&(header as u32).to_be_bytes());
            Message::from_body(body.into()).ok()
        });
        if let Some(message) = garbled {
            let (input, delay) = (Input::Message(self.plan.peer(from), message), self.transit(&mut rng));
            self.agenda.after(delay, Event::Node(to, NodeEvent::Input(input)));
        }
    }

    pub(super) fn link_event(&mut self, from: NodeId, to: NodeId, event: LinkEvent) {
        match event {
            LinkEvent::Up if self.history.fates[from.index()] != Fate::Running => {}
            LinkEvent::Up => {
                self.link(to, from).reached = true;
                self.link(from, to).reached = true;
                self.give(to, Input::PeerUp(self.plan.peer(from)));
            }
            LinkEvent::Gone => self.give(to, Input::PeerGone(self.plan.peer(from))),
            LinkEvent::Frame { connection, mut bytes } => {
                let frame = Frame::split_from(&mut bytes).unwrap().expect("a whole frame");
                self.link(from, to).reached = true;
                let link = self.link(to, from);
                link.reached = true;
                if connection != link.connection {
                    return;
                }
                link.outbox.acknowledge(frame.acknowledged);
                if link.inbox.admit(&frame) {
                    self.garble(from, to, &frame);
                    let message = Message::from_body(frame.body.joined()).expect("what was encoded decodes");
                    self.give(to, Input::Message(self.plan.peer(from), message));
                }
                self.flush(to, from);
                if self.link(to, from).held {
                    self.notice_if_gone(to, from);
                }
            }
        }
    }
}
