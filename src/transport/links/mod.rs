//! One node's links to its peers, as a state machine with no socket, clock or thread.
//!
//! The owner reports what has happened, calls [`Links::advance`], and carries out what
//! [`Links::poll_output`] gives, until `advance` has nothing more. slurmstepd does so with sockets and Slurm,
//! and the simulator with imitations of them. Each message is delivered once, whichever way it travels.

mod detour;
mod io;
mod link;
#[cfg(test)]
mod tests;

pub use io::{ConnectionId, DialFailure, LinkEvent, LinkOutput};

use crate::durations::{RELAY_DELAY, RELAY_DELAY_AFTER_TROUBLE};
use crate::engine::Timers;
use crate::slurm::ForwardError;
use crate::step::{NodeId, Peer, StepDescriptor, StepId, limits};
use crate::wire::handshake::{Hello, Protocol};
use crate::wire::{Frame, Framed, Message, WireError};
use detour::Detour;
use link::{Contact, Link, Outputs};
use rustc_hash::FxHashMap;
use std::{
    collections::VecDeque,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

pub struct Links {
    me: Peer,
    protocol: Protocol,
    links: FxHashMap<Peer, Link>,
    /// The peers whose links have changed since the last `advance`. A repeat does no harm.
    changed: VecDeque<Peer>,
    timers: Timers<Peer>,
    /// Some link has been blocked, so the others do not wait long for their connections.
    has_seen_firewall: bool,
    /// All nodes of this step have started, so one that nothing listens for has gone.
    pub all_have_started: bool,
    outputs: Outputs,
}

impl Links {
    pub fn new(me: Peer, protocol: Protocol) -> Self {
        Self {
            me,
            protocol,
            links: FxHashMap::default(),
            changed: VecDeque::new(),
            timers: Timers::default(),
            has_seen_firewall: false,
            all_have_started: false,
            outputs: Outputs::new(),
        }
    }

    /// The peer's link, which is made if need be, and which the next `advance` looks at.
    fn change(&mut self, peer: Peer) -> (&mut Link, &mut Outputs) {
        if self.changed.back() != Some(&peer) {
            self.changed.push_back(peer);
        }
        (self.links.entry(peer).or_default(), &mut self.outputs)
    }

    /// For the results of earlier outputs, which may come after the link has been forgotten.
    fn change_if_known(&mut self, peer: Peer, change: impl FnOnce(&mut Link, &mut Outputs)) {
        if self.links.contains_key(&peer) {
            let (link, outputs) = self.change(peer);
            change(link, outputs);
        }
    }

    fn emit(&mut self, event: LinkEvent) {
        self.outputs.push_back(LinkOutput::Event(event));
    }

    pub fn send(&mut self, peer: Peer, message: Message) -> Result<(), WireError> {
        let is_bulk = message.is_bulk();
        let (link, _) = self.change(peer);
        if link.outbox.is_full() {
            return Err(WireError::QueueFull);
        }
        if matches!(message, Message::Ping | Message::StallProbe { .. }) {
            link.expect_reply(peer);
        }
        link.outbox.push(message.into_body()?, is_bulk);
        Ok(())
    }

    /// Keeps the link up even with nothing to send, so that the peer's end is noticed.
    pub fn keep(&mut self, peer: Peer) {
        self.change(peer).0.is_kept = true;
    }

    /// Drops the link, with its connections and its unsent messages.
    pub fn forget(&mut self, peer: Peer) {
        if let Some(link) = self.links.remove(&peer) {
            link.abandon(peer, &mut self.outputs);
            self.timers.cancel(&peer);
        }
    }

    pub fn resolved(&mut self, now: Instant, peer: Peer, ip: Option<IpAddr>) {
        self.change_if_known(peer, |link, outputs| link.resolved(now, peer, ip, outputs));
    }

    /// The peer's host has accepted the dial's TCP connection. The handshake is still to come.
    pub fn dial_answered(&mut self, peer: Peer) {
        self.change_if_known(peer, |link, _| link.dial_answered());
    }

    pub fn dial_succeeded(&mut self, peer: Peer, id: ConnectionId) {
        self.change_if_known(peer, |link, outputs| link.dial_succeeded(peer, id, outputs));
    }

    pub fn dial_failed(&mut self, now: Instant, peer: Peer, failure: DialFailure) {
        self.change_if_known(peer, |link, outputs| link.dial_failed(now, peer, failure, outputs));
    }

    /// A peer has dialled this node and proved the secret. Returns whether the connection is to be kept.
    pub fn accepted(&mut self, hello: &Hello, id: ConnectionId) -> bool {
        let is_admitted = self.admit(hello);
        if is_admitted {
            let (link, outputs) = self.change(hello.from);
            link.connected(hello.from, id, outputs);
        }
        is_admitted
    }

    /// A connection has broken, or the peer has closed it.
    pub fn closed(&mut self, peer: Peer, id: ConnectionId) {
        self.change_if_known(peer, |link, outputs| link.closed(peer, id, outputs));
    }

    /// The peer has sent bytes that are no frame.
    pub fn misbehaved(&mut self, peer: Peer, error: WireError) {
        self.emit(LinkEvent::Misbehaved(peer, error));
    }

    pub fn relay_finished(&mut self, now: Instant, peer: Peer, result: Result<(), ForwardError>) {
        self.change_if_known(peer, |link, _| link.relay_finished(now, peer, result));
    }

    /// Takes a frame from one of the peer's connections.
    pub fn receive(&mut self, peer: Peer, frame: Frame) {
        self.change(peer).0.detour = None;
        self.deliver(peer, frame);
    }

    fn deliver(&mut self, peer: Peer, frame: Frame) {
        let (link, _) = self.change(peer);
        link.outbox.acknowledge(frame.acknowledged);
        if link.inbox.admit(&frame) {
            self.emit(match Message::from_body(frame.body.joined()) {
                Ok(message) => LinkEvent::Message(peer, message),
                Err(error) => LinkEvent::Misbehaved(peer, error.into()),
            });
        }
    }

    /// Takes frames that have come through Slurm, from the peer itself or by way of the node `via`.
    pub fn receive_relayed(&mut self, hello: &Hello, via: Option<NodeId>, frames: Vec<Frame>) {
        if self.admit(hello) {
            let (link, _) = self.change(hello.from);
            link.suspect_firewall();
            if let Some(via) = via {
                link.detour = Some(Detour::heard(via, &frames));
            }
            for frame in frames {
                self.deliver(hello.from, frame);
            }
        }
    }

    /// Whether this node can work with the sender of the hello.
    fn admit(&mut self, hello: &Hello) -> bool {
        let (peer, ours, theirs) = (hello.from, self.protocol, hello.protocol);
        let shapes_differ = peer.step == self.me.step && ours.shape != theirs.shape;
        if ours.wire != theirs.wire || shapes_differ {
            self.emit(LinkEvent::Incompatible { peer, ours, theirs });
            return false;
        }
        if ours.pmix_major != theirs.pmix_major {
            self.emit(LinkEvent::OtherLibpmix { peer, ours: ours.pmix_major, theirs: theirs.pmix_major });
        }
        if self.links.len() >= limits::PEERS && !self.links.contains_key(&peer) {
            self.misbehaved(peer, WireError::TooManyPeers);
            return false;
        }
        self.change(peer).0.note_hello(hello.port);
        true
    }

    /// Decides what to write, dial and relay, and which peers are gone. Returns whether there are outputs.
    ///
    /// `spare_connections` is how many more may be opened, and is 0 if direct links are switched off. `steps`
    /// gives the descriptors of the steps that the engine knows.
    pub fn advance<'a>(
        &mut self,
        now: Instant,
        mut spare_connections: usize,
        steps: impl Fn(StepId) -> Option<&'a Arc<StepDescriptor>>,
    ) -> bool {
        while let Some(peer) = self.timers.pop_due(now) {
            self.changed.push_back(peer);
        }
        while let Some(peer) = self.changed.pop_front() {
            let Some(link) = self.links.get_mut(&peer) else { continue };
            if let Some(id) = link.connection() {
                self.timers.cancel(&peer);
                if link.has_frames() {
                    self.outputs.push_back(LinkOutput::Write(peer, id));
                }
            } else {
                if link.contact.is_none() {
                    link.contact = steps(peer.step).and_then(|step| contact(step, peer));
                }
                self.advance_unconnected(now, peer, spare_connections > 0);
                if matches!(self.outputs.back(), Some(&LinkOutput::Dial { peer: to, .. }) if to == peer) {
                    spare_connections = spare_connections.saturating_sub(1);
                }
            }
            if let Some(link) = self.links.get_mut(&peer).filter(|link| link.detour.is_some())
                && let Some(step) = steps(peer.step)
                && let Some(deadline) = link.take_detour(now, (self.me, peer), step, &mut self.outputs)
            {
                self.timers.set_by(peer, deadline);
            }
        }
        !self.outputs.is_empty()
    }

    fn advance_unconnected(&mut self, now: Instant, peer: Peer, may_dial: bool) {
        let Some(link) = self.links.get_mut(&peer).filter(|link| link.contact.is_some()) else { return };
        if self.all_have_started && peer.step == self.me.step {
            link.note_started(now);
        }
        if link.must_reach_peer() {
            let relay_delay = if !may_dial {
                Duration::ZERO
            } else if link.is_in_doubt() || link.is_blocked() || self.has_seen_firewall {
                RELAY_DELAY_AFTER_TROUBLE
            } else {
                RELAY_DELAY
            };
            link.begin_outage(now, relay_delay);
            if link.gone_at().is_some_and(|at| at <= now) {
                self.forget(peer);
                return self.emit(LinkEvent::Gone(peer));
            }
        }
        if let Some(deadline) = link.reach_out(now, peer, may_dial, &mut self.outputs) {
            self.timers.set(peer, deadline);
        }
        self.has_seen_firewall |= link.is_blocked();
    }

    pub fn poll_output(&mut self) -> Option<LinkOutput> {
        self.outputs.pop_front()
    }

    /// When `advance` is due, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// Whether this connection is the one that carries the frames for the peer.
    pub fn writes_to(&self, peer: Peer, id: ConnectionId) -> bool {
        self.links.get(&peer).and_then(Link::connection) == Some(id)
    }

    /// The next frame to write to this connection. Urgent messages come before bulk data.
    pub fn next_frame(&mut self, peer: Peer, id: ConnectionId) -> Option<Frame> {
        self.links.get_mut(&peer).filter(|link| link.connection() == Some(id))?.next_frame()
    }

    /// Whether all frames that can still reach a peer have been written, or delivered by Slurm.
    pub fn is_flushed(&self) -> bool {
        self.links.values().all(Link::is_flushed)
    }
}

fn contact(step: &StepDescriptor, peer: Peer) -> Option<Contact> {
    Some(Contact { node: step.layout.name(peer.node)?.into(), secret: step.secret, port: step.port })
}
