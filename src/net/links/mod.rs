//! Carries messages to peers: over TCP where it can, and through Slurm where it cannot.

mod link;
mod outage;

pub use link::Contact;
use link::Link;

use super::connection::{Breach, Connection, Handshake, Identity};
use super::door::{BOTH_WAYS, Door};
use super::{Mailbox, Slurm, lane::Lane};
use crate::engine::Timers;
use crate::step::{Peer, limits};
use crate::wire::{Frame, Message, WireError, handshake::Hello, handshake::Protocol};
use mio::{Registry, Token};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::{collections::VecDeque, io, sync::Arc, time::Instant};

/// Small frames, and the start of a large one, are read through this much.
const SCRATCH_BYTES: usize = 4 << 10;
const BATCH_BYTES: usize = 128 << 10;
/// One busy link must not keep the loop from the others.
const READS_AT_ONCE: usize = 32;
const RELAY_THREADS: usize = 4;

/// What the links have to tell.
pub enum News {
    Message(Peer, Message),
    Up(Peer),
    Gone(Peer),
    Blocked(Peer, String),
    Incompatible(Peer, Protocol),
    Broken(Peer, WireError),
}

pub struct Links {
    identity: Identity,
    registry: Registry,
    slurm: Arc<dyn Slurm>,
    /// `None` if direct links are switched off.
    door: Option<Door>,
    links: FxHashMap<Peer, Link>,
    connections: FxHashMap<Token, (Peer, Connection)>,
    /// Peers to be seen to before the loop sleeps. A repeat does no harm.
    pending: VecDeque<Peer>,
    congested: FxHashSet<Token>,
    timers: Timers<Peer>,
    firewall_seen: bool,
    resolver: Lane,
    relays: Lane,
    scratch: Vec<u8>,
    pub news: VecDeque<News>,
}

impl Links {
    pub fn new(
        identity: Identity,
        registry: Registry,
        door: Option<Door>,
        slurm: Arc<dyn Slurm>,
        mailbox: &Mailbox,
    ) -> Self {
        Self {
            identity,
            registry,
            slurm,
            door,
            links: FxHashMap::default(),
            connections: FxHashMap::default(),
            pending: VecDeque::new(),
            congested: FxHashSet::default(),
            timers: Timers::default(),
            firewall_seen: false,
            resolver: Lane::new("fenceline-names", 1, mailbox),
            relays: Lane::new("fenceline-relay", RELAY_THREADS, mailbox),
            scratch: vec![0; SCRATCH_BYTES],
            news: VecDeque::new(),
        }
    }

    fn see_to(&mut self, peer: Peer) {
        if self.pending.back() != Some(&peer) {
            self.pending.push_back(peer);
        }
    }

    fn link(&mut self, peer: Peer) -> &mut Link {
        self.see_to(peer);
        self.links.entry(peer).or_insert_with(Link::new)
    }

    pub fn send(&mut self, peer: Peer, message: Message) -> Result<(), WireError> {
        let bulk = message.is_bulk();
        let outbox = &mut self.link(peer).outbox;
        if outbox.is_full() {
            return Err(WireError::QueueFull);
        }
        outbox.push(message.into_body()?, bulk);
        Ok(())
    }

    pub fn hold(&mut self, peer: Peer) {
        self.link(peer).held = true;
    }

    pub fn forget(&mut self, peer: Peer) {
        self.links.remove(&peer);
        self.connections.retain(|_, (owner, _)| *owner != peer);
        self.congested.retain(|token| self.connections.contains_key(token));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.door.as_ref().and_then(Door::next_deadline)).min()
    }

    /// Whether all that can still reach a peer has been handed to the kernel or to Slurm.
    pub fn is_flushed(&self) -> bool {
        let is_waiting =
            |link: &Link| link.relaying || (link.outbox.has_unsent() && link.ever_reached && !link.broken);
        !self.links.values().any(is_waiting) && self.congested.is_empty()
    }

    pub fn wait_for_slurm(&self, deadline: Instant) {
        self.resolver.wait_until_idle(deadline);
        self.relays.wait_until_idle(deadline);
    }

    /// Writes, calls and relays whatever is due. `contact` says how to reach a peer.
    pub fn service(&mut self, now: Instant, contact: impl Fn(Peer) -> Option<Contact>) {
        if let Some(door) = &mut self.door {
            door.sweep(now);
        }
        while let Some(peer) = self.timers.pop_due(now) {
            self.see_to(peer);
        }
        while let Some(peer) = self.pending.pop_front() {
            let Some(link) = self.links.get_mut(&peer) else { continue };
            match link.connections.last() {
                Some(&token) => self.write(token, now),
                None => {
                    link.contact = link.contact.take().or_else(|| contact(peer));
                    self.work_around_outage(peer, now);
                }
            }
        }
    }

    fn write(&mut self, token: Token, now: Instant) {
        let Some((peer, connection)) = self.connections.get_mut(&token) else { return };
        let Some(link) = self.links.get_mut(peer) else { return };
        let mut result = connection.flush();
        // Frames are taken a few at a time, so that an urgent one can still get ahead of bulk.
        while result.is_ok() && connection.is_flushed() {
            let mut queued = 0;
            while let Some(frame) =
                (queued < BATCH_BYTES).then(|| link.outbox.next_frame(&mut link.inbox)).flatten()
            {
                queued += frame.body.len() + 1;
                connection.queue(&frame.prefix().into());
                connection.queue(&frame.body);
            }
            if queued == 0 {
                self.congested.remove(&token);
                return;
            }
            result = connection.flush();
        }
        // The peer's last words may still be unread.
        if result.is_err() {
            let _ = self.read(token, true);
            self.close(token, now, false);
        } else {
            self.congested.insert(token);
        }
    }

    /// Takes frames that came through Slurm.
    pub fn accept_relayed(&mut self, hello: &Hello, frames: Vec<Frame>) {
        if !self.greet(hello) {
            return;
        }
        let link = self.link(hello.from);
        // A stray copy may come after a connection has been made.
        link.relayed_to_us = link.connections.is_empty() && hello.port != 0;
        for frame in frames {
            self.deliver(hello.from, frame);
        }
    }

    fn greet(&mut self, hello: &Hello) -> bool {
        let (ours, theirs) = (self.identity.protocol, hello.protocol);
        let same_shape = ours.shape == theirs.shape || hello.from.step != self.identity.me.step;
        if (ours.wire, ours.pmix_major) != (theirs.wire, theirs.pmix_major) || !same_shape {
            self.news.push_back(News::Incompatible(hello.from, theirs));
            return false;
        }
        if self.links.len() >= limits::PEERS && !self.links.contains_key(&hello.from) {
            self.news.push_back(News::Broken(hello.from, WireError::TooManyPeers));
            return false;
        }
        let link = self.link(hello.from);
        (link.stated_port, link.ever_reached, link.broken) = (Some(hello.port), true, false);
        true
    }

    pub fn ready(&mut self, event: &mio::event::Event, now: Instant) {
        let token = event.token();
        if let Some(door) = self.door.as_mut().filter(|door| door.owns(token)) {
            for (token, connection, hello) in door.ready(&self.registry, token, &self.identity, now) {
                self.admit(token, connection, &hello, now);
            }
            return;
        }
        let Some((peer, connection)) = self.connections.get_mut(&token) else { return };
        let peer = *peer;
        let outcome = match connection.is_open() {
            true if event.is_readable() || event.is_error() => self.read(token, event.is_read_closed()),
            true => Ok(()),
            false => connection.shake_hands(&self.identity).map(|handshake| {
                if matches!(handshake, Handshake::Proved(_)) {
                    self.link(peer).dial = None;
                    self.adopt(peer, token, now);
                }
            }),
        };
        self.see_to(peer);
        if let Err(breach) = outcome {
            self.fail(peer, token, breach, now);
        }
    }

    fn admit(&mut self, token: Token, connection: Connection, hello: &Hello, now: Instant) {
        if let Some(door) = self.door.as_mut().filter(|_| self.connections.len() >= limits::CONNECTIONS) {
            door.refusals
                .note("a peer", format_args!("the limit of {} connections is reached", limits::CONNECTIONS));
        } else if self.greet(hello) {
            self.connections.insert(token, (hello.from, connection));
            self.adopt(hello.from, token, now);
        }
    }

    fn adopt(&mut self, peer: Peer, token: Token, now: Instant) {
        // What the last connection still holds goes again on this one.
        if let Some(superseded) = self.link(peer).connections.last().copied() {
            self.congested.remove(&superseded);
        }
        let link = self.link(peer);
        link.connections.push(token);
        link.outbox.rewind();
        (link.outage, link.ever_reached, link.broken, link.relayed_to_us, link.blocked) =
            (None, true, false, false, false);
        if let [oldest, _, _] = link.connections[..] {
            self.close(oldest, now, false);
        }
        self.timers.cancel(&peer);
        self.news.push_back(News::Up(peer));
        if let Err(breach) = self.read(token, true) {
            self.fail(peer, token, breach, now);
        }
    }

    /// A short read means that the socket is empty, unless an end of file may follow it.
    fn read(&mut self, token: Token, to_the_end: bool) -> Result<(), Breach> {
        for _ in 0..READS_AT_ONCE {
            let Some((peer, connection)) = self.connections.get_mut(&token) else { return Ok(()) };
            let (peer, more) = (*peer, connection.read_into(&mut self.scratch)?);
            let frames: SmallVec<[Frame; 1]> =
                std::iter::from_fn(|| connection.next_frame().transpose()).collect::<Result<_, _>>()?;
            // Small frames are bounded by the number of connections, and need no sum.
            if connection.unfinished_bytes() > BATCH_BYTES
                && self.unfinished_bytes() > limits::UNFINISHED_BYTES
            {
                return Err(WireError::TooMuchUnfinished.into());
            }
            for frame in frames {
                self.deliver(peer, frame);
            }
            if more.is_none_or(|more| !more && !to_the_end) {
                return Ok(());
            }
        }
        // Registering again brings the rest back on the loop's next turn.
        let Some((_, connection)) = self.connections.get_mut(&token) else { return Ok(()) };
        Ok(self.registry.reregister(&mut connection.stream, token, BOTH_WAYS)?)
    }

    fn unfinished_bytes(&self) -> u64 {
        self.connections.values().map(|(_, connection)| connection.unfinished_bytes() as u64).sum()
    }

    fn deliver(&mut self, peer: Peer, frame: Frame) {
        let link = self.link(peer);
        link.outbox.acknowledge(frame.acknowledged);
        if link.inbox.admit(&frame) {
            self.news.push_back(match Message::from_body(frame.body.joined()) {
                Ok(message) => News::Message(peer, message),
                Err(error) => News::Broken(peer, error),
            });
        }
    }

    fn fail(&mut self, peer: Peer, token: Token, breach: Breach, now: Instant) {
        let was_call =
            self.links.get(&peer).is_some_and(|link| link.dial.is_some_and(|dial| dial.0 == token));
        match &breach {
            Breach::Wire(error) => self.news.push_back(News::Broken(peer, error.clone())),
            _ if was_call => self.blame_firewall(peer, &breach.to_string()),
            _ => {}
        }
        self.close(
            token,
            now,
            matches!(breach, Breach::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused),
        );
    }

    fn close(&mut self, token: Token, now: Instant, refused: bool) {
        let Some((peer, connection)) = self.connections.remove(&token) else { return };
        self.congested.remove(&token);
        // Tasks that are not yet executed hold copies of the socket, which would keep it open.
        let _ = connection.stream.shutdown(std::net::Shutdown::Both);
        let link = self.link(peer);
        if !connection.is_open() {
            return link.dial_failed(now, refused);
        }
        if link.connections.last() == Some(&token) {
            link.outbox.rewind();
        }
        link.connections.retain(|&other| other != token);
        link.broken = link.connections.is_empty();
    }
}
