//! The I/O behind [`Links`]: it dials, accepts, reads and writes sockets, and calls Slurm on other threads.

use super::connection::{Connection, ConnectionError, Identity, READ_AND_WRITE};
use super::links::{ConnectionId, DialFailure, LinkEvent, LinkOutput, Links};
use super::listener::Listener;
use super::relay;
use super::tcp::TcpCaller;
use crate::durations::{SHUTDOWN_TIMEOUT, UNACKNOWLEDGED_TIMEOUT};
use crate::slurm::{DeferredSlurm, ForwardError};
use crate::step::{Peer, Secret, StepDescriptor, StepId, limits};
use crate::threads::{Mailbox, ThreadPool, fresh_token};
use crate::wire::{FRAME_PREFIX, Frame, WireError};
use bytes::Bytes;
use fenceline_common::frame::Received;
use mio::{Registry, Token, Waker, net::TcpStream};
use nix::sys::socket::{setsockopt, sockopt::TcpUserTimeout};
use rustc_hash::FxHashMap;
use std::{
    io,
    net::{IpAddr, Shutdown, SocketAddr},
    sync::Arc,
    time::Instant,
};

/// Frames leave their link about this much at a time, so that an urgent one can still overtake bulk data.
const WRITE_BYTES: usize = 128 << 10;
/// An unfinished frame up to this size is not checked against the limit on all of them, which takes a sum.
const SMALL_FRAME_BYTES: usize = 128 << 10;
/// One busy connection must not keep the event loop from the others.
const READS_IN_A_TURN: usize = 32;
const RELAY_THREADS: usize = 4;

/// The result of a call into Slurm.
enum SlurmAnswer {
    Resolved(Peer, Option<IpAddr>),
    Relayed(Peer, Result<(), ForwardError>),
}

pub struct Network {
    pub links: Links,
    identity: Identity,
    registry: Registry,
    slurm: Arc<DeferredSlurm>,
    /// `None` if direct links are switched off.
    listener: Option<Listener<TcpCaller>>,
    /// The authenticated connections, and the dials that are under way.
    connections: FxHashMap<Token, (Peer, Connection)>,
    answers: Mailbox<SlurmAnswer>,
    resolver: ThreadPool<SlurmAnswer>,
    relays: ThreadPool<SlurmAnswer>,
    /// These have threads of their own, because the relays' may all be waiting for nodes that do not answer.
    detours: ThreadPool<SlurmAnswer>,
}

impl Network {
    pub fn new(
        identity: Identity,
        registry: Registry,
        listener: Option<Listener<TcpCaller>>,
        slurm: Arc<DeferredSlurm>,
        waker: Arc<Waker>,
    ) -> Self {
        let answers = Mailbox::new(waker);
        Self {
            links: Links::new(identity.me, identity.protocol),
            identity,
            registry,
            slurm,
            listener,
            connections: FxHashMap::default(),
            resolver: ThreadPool::new("fenceline-names", 1, &answers),
            relays: ThreadPool::new("fenceline-relay", RELAY_THREADS, &answers),
            detours: ThreadPool::new("fenceline-detour", RELAY_THREADS, &answers),
            answers,
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let listener = self.listener.as_ref().and_then(Listener::next_deadline);
        self.links.next_deadline().into_iter().chain(listener).min()
    }

    /// Whether all that can still reach a peer has been handed to the kernel or to Slurm.
    pub fn is_flushed(&self) -> bool {
        let is_congested = |(token, (peer, connection)): (&Token, &(Peer, Connection))| {
            !connection.is_flushed() && self.links.writes_to(*peer, ConnectionId(token.0))
        };
        self.links.is_flushed() && !self.connections.iter().any(is_congested)
    }

    /// Slurm tears itself down after the plugin, so no call into it should be left running.
    pub fn wait_for_slurm(&self, since: Instant) {
        for pool in [&self.resolver, &self.relays, &self.detours] {
            pool.wait_until_idle(SHUTDOWN_TIMEOUT.saturating_sub(since.elapsed()));
        }
    }

    /// Tells the links what the calls into Slurm have returned.
    pub fn take_answers(&mut self, now: Instant) -> io::Result<()> {
        while let Some(answer) = self.answers.take()? {
            match answer {
                SlurmAnswer::Resolved(peer, address) => self.links.resolved(now, peer, address),
                SlurmAnswer::Relayed(peer, result) => self.links.relay_finished(now, peer, result),
            }
        }
        Ok(())
    }

    /// Has the links decide what is due. Returns whether [`Self::poll_event`] has anything to do.
    pub fn advance<'a>(
        &mut self,
        now: Instant,
        steps: impl Fn(StepId) -> Option<&'a Arc<StepDescriptor>>,
    ) -> bool {
        let mut spare_connections = 0;
        if let Some(listener) = &mut self.listener {
            listener.expire(now);
            spare_connections = limits::CONNECTIONS.saturating_sub(self.connections.len());
        }
        self.links.advance(now, spare_connections, steps)
    }

    /// Carries out the links' outputs, up to the next one that is for the engine.
    pub fn poll_event(&mut self, now: Instant) -> Option<LinkEvent> {
        loop {
            match self.links.poll_output()? {
                LinkOutput::Event(event) => return Some(event),
                LinkOutput::Write(_, id) => self.write(Token(id.0), now),
                LinkOutput::Close(_, id) => self.close(Token(id.0)),
                LinkOutput::Resolve { peer, node } => {
                    let slurm = self.slurm.clone();
                    self.resolver.run(move |answers| {
                        answers.post(SlurmAnswer::Resolved(peer, slurm.local().address(&node)))
                    });
                }
                LinkOutput::Dial { peer, address, secret } => {
                    if let Err(error) = self.dial(peer, address, secret) {
                        self.links.dial_failed(now, peer, dial_failure(&error.into()));
                    }
                }
                LinkOutput::AbortDial(peer) => {
                    let mut dials = self.connections.iter().filter(|(_, (_, dial))| !dial.is_authenticated());
                    if let Some((&token, _)) = dials.find(|(_, (to, _))| *to == peer) {
                        self.close(token);
                    }
                }
                LinkOutput::Relay { peer, node, secret, frames } => {
                    let (slurm, identity) = (self.slurm.clone(), self.identity);
                    self.relays.run(move |answers| {
                        let socket = relay::socket_name(identity.job, peer.step);
                        let result = match relay::seal_batch(&identity, peer, frames, &secret) {
                            Ok(batch) => slurm.rpc().forward(&node, &socket, &batch),
                            Err(_) => Err(ForwardError::Unreachable),
                        };
                        answers.post(SlurmAnswer::Relayed(peer, result));
                    });
                }
                LinkOutput::Detour { peer, via, node, secret, frames } => {
                    if let Ok(batch) = relay::seal_batch(&self.identity, peer, frames, &secret) {
                        self.send_detoured(node, peer.step, relay::detoured(&batch, via, peer.node).into());
                    }
                }
            }
        }
    }

    /// Hands a batch to Slurm for one of the two legs of a detour.
    pub fn send_detoured(&mut self, node: String, step: StepId, batch: Bytes) {
        if self.detours.backlog() < limits::QUEUED_DETOURS {
            log::debug!("frames take a detour, and go to {node} next");
            let (slurm, socket) = (self.slurm.clone(), relay::socket_name(self.identity.job, step));
            self.detours.run(move |_| _ = slurm.rpc().forward(&node, &socket, &batch));
        }
    }

    fn dial(&mut self, peer: Peer, address: SocketAddr, secret: Secret) -> io::Result<()> {
        let mut connection = Connection::caller(TcpStream::connect(address)?, &self.identity, peer, secret)?;
        let token = fresh_token();
        self.registry.register(&mut connection.stream, token, READ_AND_WRITE)?;
        self.connections.insert(token, (peer, connection));
        Ok(())
    }

    /// Handles an event on the listener or on a connection.
    pub fn ready(&mut self, event: &mio::event::Event, now: Instant) {
        if let Err(error) = self.try_ready(event, now) {
            self.fail(event.token(), error, now);
        }
    }

    fn try_ready(&mut self, event: &mio::event::Event, now: Instant) -> Result<(), ConnectionError> {
        let token = event.token();
        let Some((peer, connection)) = self.connections.get_mut(&token) else {
            self.accept(token, now);
            return Ok(());
        };
        if !connection.is_authenticated() {
            let result = connection.shake_hands(&self.identity);
            if connection.is_authenticated() {
                limit_retransmission(connection);
                self.links.dial_succeeded(*peer, ConnectionId(token.0));
                return result.and_then(|_| self.read(token));
            } else if connection.stream.peer_addr().is_ok() {
                self.links.dial_answered(*peer);
            }
            return result.map(drop);
        }
        let has_unwritten = !connection.is_flushed();
        if event.is_readable() || event.is_error() {
            self.read(token)?;
        }
        if has_unwritten {
            self.write(token, now);
        }
        Ok(())
    }

    fn accept(&mut self, token: Token, now: Instant) {
        let Some(listener) = &mut self.listener else { return };
        let mut admitted = Vec::new();
        for (token, caller, hello) in listener.ready(token, now, |caller| caller.authenticate(&self.identity))
        {
            if self.connections.len() >= limits::CONNECTIONS {
                let limit = limits::CONNECTIONS;
                listener.log_refusal("a peer", format_args!("the limit of {limit} connections is reached"));
            } else if self.links.accepted(&hello, ConnectionId(token.0)) {
                limit_retransmission(&caller.connection);
                self.connections.insert(token, (hello.from, caller.connection));
                admitted.push(token);
            }
        }
        // Frames may have come right behind the handshake, and those raise no event of their own.
        for token in admitted {
            if let Err(error) = self.read(token) {
                self.fail(token, error, now);
            }
        }
    }

    fn read(&mut self, token: Token) -> Result<(), ConnectionError> {
        let mut reads = 0;
        while let Some((peer, connection)) = self.connections.get_mut(&token) {
            if reads >= READS_IN_A_TURN && !connection.reader.has_frame() {
                // Registering again raises a new event for the rest, on the loop's next turn.
                return Ok(self.registry.reregister(&mut connection.stream, token, READ_AND_WRITE)?);
            }
            match connection.reader.receive(&connection.stream)? {
                Received::Frame(mut bytes) => {
                    self.links.receive(*peer, Frame::split_from(&mut bytes).expect("the frame is whole"))
                }
                Received::Nothing => break,
                Received::Closed => return Err(ConnectionError::Closed),
                Received::Bytes => {
                    reads += 1;
                    if connection.reader.held() > SMALL_FRAME_BYTES
                        && self.unfinished_bytes() > limits::UNFINISHED_BYTES
                    {
                        return Err(ConnectionError::Wire(WireError::TooMuchUnfinished));
                    }
                }
            }
        }
        Ok(())
    }

    fn unfinished_bytes(&self) -> u64 {
        self.connections.values().map(|(_, connection)| connection.reader.held() as u64).sum()
    }

    /// Writes until the link has no more frames or the socket is full.
    fn write(&mut self, token: Token, now: Instant) {
        let Some((peer, connection)) = self.connections.get_mut(&token) else { return };
        let error = loop {
            match connection.flush() {
                Ok(()) if connection.is_flushed() => {}
                Ok(()) => return,
                Err(error) => break error,
            }
            let mut queued = 0;
            while queued < WRITE_BYTES
                && let Some(frame) = self.links.next_frame(*peer, ConnectionId(token.0))
            {
                queued += FRAME_PREFIX + frame.body.len();
                connection.queue_frame(frame);
            }
            if queued == 0 {
                return;
            }
        };
        // A peer that has closed the connection may have sent messages first.
        let _ = self.read(token);
        self.fail(token, error.into(), now);
    }

    fn fail(&mut self, token: Token, error: ConnectionError, now: Instant) {
        let Some(&(peer, ref connection)) = self.connections.get(&token) else { return };
        if !connection.is_authenticated() {
            self.links.dial_failed(now, peer, dial_failure(&error));
        } else {
            if let ConnectionError::Wire(error) = error {
                self.links.misbehaved(peer, error);
            }
            self.links.closed(peer, ConnectionId(token.0));
        }
        self.close(token);
    }

    fn close(&mut self, token: Token) {
        if let Some((_, connection)) = self.connections.remove(&token) {
            // Tasks that are forked but not yet executed hold copies of the socket, which would keep it open.
            let _ = connection.stream.shutdown(Shutdown::Both);
        }
    }
}

fn limit_retransmission(connection: &Connection) {
    let _ = setsockopt(&connection.stream, TcpUserTimeout, &(UNACKNOWLEDGED_TIMEOUT.as_millis() as u32));
}

fn dial_failure(error: &ConnectionError) -> DialFailure {
    let refused =
        matches!(error, ConnectionError::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused);
    DialFailure { refused, reason: error.to_string() }
}
