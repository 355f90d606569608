//! The link to one peer: its queues, its connections, and when to dial, to relay through Slurm or to give up.

use super::detour::Detour;
use super::io::{ConnectionId, DialFailure, LinkEvent, LinkOutput};
use crate::durations::{
    DETOUR_DELAY, DIAL_PAUSE_FIRST, DIAL_PAUSE_LONGEST, DIAL_PAUSE_WHEN_BLOCKED, DIAL_UNANSWERED,
    GONE_WHEN_REFUSING, HANDSHAKE_TIMEOUT, RELAY_PAUSE_FIRST, RELAY_PAUSE_LONGEST,
};
use crate::slurm::ForwardError;
use crate::step::{Peer, Secret, StepDescriptor};
use crate::transport::relay::BATCH_BYTES;
use crate::wire::{Frame, Inbox, Outbox};
use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

/// Slurm must say this many times in a row that nothing listens, because 22.05 now and then reports a
/// failure for a message that it has delivered.
const NO_LISTENER_ANSWERS: u32 = 3;

pub type Outputs = VecDeque<LinkOutput>;

/// What it takes to dial a peer or to relay to it, from its step's descriptor.
pub struct Contact {
    pub node: String,
    pub secret: Secret,
    /// The port that all nodes of the step try to listen on.
    pub port: u16,
}

#[derive(Default)]
enum Path {
    /// There is no connection, and none has been needed.
    #[default]
    Idle,
    /// There is no connection, though one has been needed.
    Outage(Outage),
    /// Frames are written to the last connection. There are two if both ends dialled at once.
    Connected(Vec<ConnectionId>),
}

struct Outage {
    since: Instant,
    next_dial: Instant,
    dial_pause: Duration,
    last_dial_was_refused: bool,
    next_relay: Instant,
    relay_pause: Duration,
    has_relayed: bool,
    last_relay_failed: bool,
    no_listener_answers: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Address {
    #[default]
    Unresolved,
    Resolving,
    Known(IpAddr),
    /// Slurm has no address for the node.
    Missing,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Reachability {
    /// The peer may simply not have started, so it never counts as gone.
    #[default]
    NeverReached,
    /// It has never been reached from here, but is known to have started.
    Started,
    Alive,
    /// The last connection broke, and the peer has shown no life since.
    InDoubt,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Firewall {
    #[default]
    NoSign,
    /// The peer listens, but has sent frames through Slurm. A dial will show whether a firewall is in the way.
    Suspected,
    Reported,
}

#[derive(Clone, Copy)]
struct Dial {
    since: Instant,
    /// The peer's host has accepted the TCP connection.
    is_answered: bool,
}

#[derive(Default)]
pub struct Link {
    pub outbox: Outbox,
    pub inbox: Inbox,
    /// `None` while the peer's step is unknown. Such a peer can only be answered on its own connection.
    pub contact: Option<Contact>,
    /// The engine wants the link kept up, and to be told if the peer goes.
    pub is_kept: bool,
    /// From the peer's hello. It differs from the step's port if that was taken, and is 0 if there is none.
    stated_port: Option<u16>,
    address: Address,
    path: Path,
    dial: Option<Dial>,
    is_relaying: bool,
    /// From a sign that the direct ways may be broken, until one of them works.
    pub detour: Option<Detour>,
    reachability: Reachability,
    firewall: Firewall,
}

impl Link {
    /// The connection that frames are written to.
    pub fn connection(&self) -> Option<ConnectionId> {
        match &self.path {
            Path::Connected(connections) => connections.last().copied(),
            Path::Idle | Path::Outage(_) => None,
        }
    }

    pub fn has_frames(&self) -> bool {
        self.outbox.has_unsent() || self.inbox.owes_acknowledgement()
    }

    pub fn next_frame(&mut self) -> Option<Frame> {
        self.outbox.next_frame(&mut self.inbox)
    }

    /// Whether something must get through, if only to learn that the peer lives.
    pub fn must_reach_peer(&self) -> bool {
        self.has_frames() || (self.is_kept && self.is_in_doubt())
    }

    pub fn is_in_doubt(&self) -> bool {
        self.reachability == Reachability::InDoubt
    }

    pub fn is_blocked(&self) -> bool {
        self.firewall == Firewall::Reported
    }

    /// Whether the node could exit without keeping anything from the peer. If the peer is not known to live,
    /// its frames count only until its host says that nothing listens, or Slurm fails to deliver.
    pub fn is_flushed(&self) -> bool {
        let may_get_through = self.reachability == Reachability::Alive
            || self.outage().is_some_and(|outage| !outage.last_dial_was_refused && !outage.has_relayed);
        !(self.is_relaying || (self.outbox.has_unsent() && may_get_through))
    }

    /// The peer has sent a valid hello, on a connection or through Slurm.
    pub fn note_hello(&mut self, port: u16) {
        self.stated_port = Some(port);
        self.reachability = Reachability::Alive;
        // Slurm's earlier answers may date from before the peer started.
        if let Path::Outage(outage) = &mut self.path {
            outage.no_listener_answers = 0;
        }
    }

    pub fn note_started(&mut self, now: Instant) {
        if self.reachability != Reachability::NeverReached {
            return;
        }
        self.reachability = Reachability::Started;
        // The failures so far may date from before its start.
        if let Path::Outage(outage) = &mut self.path {
            outage.since = now;
            outage.no_listener_answers = 0;
        }
    }

    /// The peer has sent frames through Slurm. That means nothing if a connection has come up meanwhile.
    pub fn suspect_firewall(&mut self) {
        if self.firewall == Firewall::NoSign && self.connection().is_none() && self.stated_port != Some(0) {
            self.firewall = Firewall::Suspected;
        }
    }

    pub fn connected(&mut self, peer: Peer, id: ConnectionId, outputs: &mut Outputs) {
        match &mut self.path {
            Path::Connected(connections) => {
                connections.push(id);
                if connections.len() > 2 {
                    outputs.push_back(LinkOutput::Close(peer, connections.remove(0)));
                }
            }
            Path::Idle | Path::Outage(_) => self.path = Path::Connected(vec![id]),
        }
        // What went out on the earlier path may not have arrived.
        self.outbox.rewind();
        self.reachability = Reachability::Alive;
        self.firewall = Firewall::NoSign;
        self.detour = None;
        outputs.push_back(LinkOutput::Event(LinkEvent::Up(peer)));
    }

    pub fn closed(&mut self, peer: Peer, id: ConnectionId, outputs: &mut Outputs) {
        let Path::Connected(connections) = &mut self.path else { return };
        if connections.last() == Some(&id) {
            self.outbox.rewind();
        }
        connections.retain(|&other| other != id);
        if connections.is_empty() {
            self.path = Path::Idle;
            self.reachability = Reachability::InDoubt;
            outputs.push_back(LinkOutput::Event(LinkEvent::Down(peer)));
        }
    }

    /// Asks for all of the link's sockets to be closed.
    pub fn abandon(self, peer: Peer, outputs: &mut Outputs) {
        if self.dial.is_some() {
            outputs.push_back(LinkOutput::AbortDial(peer));
        }
        if let Path::Connected(connections) = self.path {
            outputs.extend(connections.into_iter().map(|id| LinkOutput::Close(peer, id)));
        }
    }

    /// Starts to dial now, and to relay after `relay_delay`, unless an outage is under way.
    pub fn begin_outage(&mut self, now: Instant, relay_delay: Duration) {
        if matches!(self.path, Path::Idle) {
            self.path = Path::Outage(Outage {
                since: now,
                next_dial: now,
                dial_pause: DIAL_PAUSE_FIRST,
                last_dial_was_refused: false,
                next_relay: now + relay_delay,
                relay_pause: RELAY_PAUSE_FIRST,
                has_relayed: false,
                last_relay_failed: false,
                no_listener_answers: 0,
            });
        }
    }

    fn outage(&self) -> Option<&Outage> {
        match &self.path {
            Path::Outage(outage) => Some(outage),
            Path::Idle | Path::Connected(_) => None,
        }
    }

    /// When the peer counts as gone, unless it shows life first.
    pub fn gone_at(&self) -> Option<Instant> {
        let outage = self.outage()?;
        match self.reachability {
            Reachability::NeverReached => None,
            _ if outage.no_listener_answers >= NO_LISTENER_ANSWERS => Some(outage.since),
            Reachability::Started | Reachability::InDoubt
                if outage.last_dial_was_refused && outage.last_relay_failed =>
            {
                Some(outage.since + GONE_WHEN_REFUSING)
            }
            _ => None,
        }
    }

    /// For a link without a connection: relays and dials if that is due. Returns when to be called again.
    pub fn reach_out(
        &mut self,
        now: Instant,
        peer: Peer,
        may_dial: bool,
        outputs: &mut Outputs,
    ) -> Option<Instant> {
        let must_reach_peer = self.must_reach_peer();
        // A kept peer is dialled once even with nothing to send. If it has not started, it dials when it has.
        let is_first_dial = self.is_kept && self.address == Address::Unresolved;
        let wants_connection = must_reach_peer || is_first_dial || self.firewall == Firewall::Suspected;
        let (next_dial, next_relay) =
            self.outage().map_or((now, now), |outage| (outage.next_dial, outage.next_relay));
        if must_reach_peer && !self.is_relaying && next_relay <= now {
            self.relay(peer, outputs);
        }
        match self.dial {
            Some(dial) if dial.since + HANDSHAKE_TIMEOUT <= now => {
                outputs.push_back(LinkOutput::AbortDial(peer));
                self.end_dial(now, false);
            }
            Some(dial) if dial.since + DIAL_UNANSWERED <= now && !dial.is_answered => {
                self.report_firewall(peer, "no answer", outputs)
            }
            None if may_dial && wants_connection && next_dial <= now => self.start_dial(now, peer, outputs),
            _ => {}
        }
        let retries = self.outage().filter(|_| wants_connection);
        let deadlines = [
            self.dial.map(|dial| dial.since + DIAL_UNANSWERED),
            self.dial.map(|dial| dial.since + HANDSHAKE_TIMEOUT),
            retries.map(|outage| outage.next_dial),
            retries.map(|outage| outage.next_relay),
            self.gone_at().filter(|_| must_reach_peer),
        ];
        deadlines.into_iter().flatten().filter(|&at| at > now).min()
    }

    fn port(&self) -> Option<u16> {
        self.stated_port.or(self.contact.as_ref().map(|contact| contact.port))
    }

    fn start_dial(&mut self, now: Instant, peer: Peer, outputs: &mut Outputs) {
        let (Some(contact), Some(port @ 1..)) = (&self.contact, self.port()) else { return };
        match self.address {
            Address::Unresolved => {
                self.address = Address::Resolving;
                outputs.push_back(LinkOutput::Resolve { peer, node: contact.node.clone() });
            }
            Address::Resolving => {}
            Address::Missing => self.report_firewall(peer, "Slurm knows no address for it", outputs),
            Address::Known(ip) => {
                self.dial = Some(Dial { since: now, is_answered: false });
                let address = SocketAddr::new(ip, port);
                outputs.push_back(LinkOutput::Dial { peer, address, secret: contact.secret });
            }
        }
    }

    pub fn resolved(&mut self, now: Instant, peer: Peer, ip: Option<IpAddr>, outputs: &mut Outputs) {
        self.address = ip.map_or(Address::Missing, Address::Known);
        if self.connection().is_none() && self.dial.is_none() {
            self.start_dial(now, peer, outputs);
        }
    }

    pub fn dial_answered(&mut self) {
        if let Some(dial) = &mut self.dial {
            dial.is_answered = true;
        }
    }

    pub fn dial_succeeded(&mut self, peer: Peer, id: ConnectionId, outputs: &mut Outputs) {
        self.dial = None;
        self.connected(peer, id, outputs);
    }

    pub fn dial_failed(&mut self, now: Instant, peer: Peer, failure: DialFailure, outputs: &mut Outputs) {
        self.report_firewall(peer, &failure.reason, outputs);
        if self.outage().is_none_or(|outage| outage.dial_pause == DIAL_PAUSE_FIRST) {
            outputs.push_back(LinkOutput::Event(LinkEvent::DialFailed(peer, failure.reason)));
        }
        self.end_dial(now, failure.refused);
    }

    fn end_dial(&mut self, now: Instant, refused: bool) {
        self.dial = None;
        let is_blocked = self.is_blocked();
        if let Path::Outage(outage) = &mut self.path {
            outage.last_dial_was_refused = refused;
            outage.next_dial = now + if is_blocked { DIAL_PAUSE_WHEN_BLOCKED } else { outage.dial_pause };
            outage.dial_pause = (outage.dial_pause * 2).min(DIAL_PAUSE_LONGEST);
        }
    }

    /// A dial does not get through. That is worth a warning only if the peer is known to be listening.
    fn report_firewall(&mut self, peer: Peer, reason: &str, outputs: &mut Outputs) {
        if self.firewall != Firewall::Suspected {
            return;
        }
        self.firewall = Firewall::Reported;
        let address = match (self.address, self.port()) {
            (Address::Known(ip), Some(port)) => Some(SocketAddr::new(ip, port)),
            _ => None,
        };
        outputs.push_back(LinkOutput::Event(LinkEvent::Blocked { peer, address, reason: reason.into() }));
    }

    /// A batch without frames is sent too, since Slurm's answer shows whether the peer lives.
    fn relay(&mut self, peer: Peer, outputs: &mut Outputs) {
        let (Some(contact), Path::Outage(outage)) = (&self.contact, &mut self.path) else { return };
        if !outage.has_relayed {
            outage.has_relayed = true;
            outputs.push_back(LinkOutput::Event(LinkEvent::Relaying(peer)));
        }
        let frames = self.outbox.next_batch(&mut self.inbox, BATCH_BYTES);
        self.is_relaying = true;
        outputs.push_back(LinkOutput::Relay {
            peer,
            node: contact.node.clone(),
            secret: contact.secret,
            frames,
        });
    }

    pub fn relay_finished(&mut self, now: Instant, peer: Peer, result: Result<(), ForwardError>) {
        self.is_relaying = false;
        let Path::Outage(outage) = &mut self.path else { return };
        if result != Err(ForwardError::Unreachable) {
            self.detour = None;
        } else if self.detour.is_none() {
            self.detour = Some(Detour::after(Duration::ZERO, peer));
        }
        outage.last_relay_failed = result.is_err();
        outage.no_listener_answers = match result {
            Err(ForwardError::NoListener) => outage.no_listener_answers + 1,
            Ok(()) | Err(ForwardError::Unreachable) => 0,
        };
        if result.is_ok() {
            self.reachability = Reachability::Alive;
            outage.relay_pause = RELAY_PAUSE_FIRST;
        } else {
            self.outbox.rewind();
            outage.next_relay = now + outage.relay_pause;
            outage.relay_pause = (outage.relay_pause * 2).min(RELAY_PAUSE_LONGEST);
        }
    }

    /// The peer is being asked to answer at once. If it does not, the way to it may be broken.
    pub fn expect_reply(&mut self, peer: Peer) {
        let is_not_listening = self.outage().is_some_and(|outage| outage.no_listener_answers > 0);
        if self.detour.is_none() && !is_not_listening {
            self.detour = Some(Detour::after(DETOUR_DELAY, peer));
        }
    }

    /// Sends a batch through a third node of the peer's `step` if that is due. Returns when to be called again.
    pub fn take_detour(
        &mut self,
        now: Instant,
        (me, peer): (Peer, Peer),
        step: &StepDescriptor,
        outputs: &mut Outputs,
    ) -> Option<Instant> {
        let needs_answer = !self.outbox.is_empty() || (self.is_kept && self.is_in_doubt());
        let nodes = step.layout.nodes().len() as u32;
        let detour = self.detour.as_mut().filter(|detour| detour.third_node(me, peer, nodes).is_some())?;
        if let Some(frames) = detour.next_batch(now, needs_answer, &mut self.outbox, &mut self.inbox) {
            let via = detour.third_node(me, peer, nodes)?;
            let node = step.layout.name(via)?.into();
            outputs.push_back(LinkOutput::Detour { peer, via, node, secret: step.secret, frames });
        }
        detour.next_try().filter(|_| needs_answer)
    }
}
