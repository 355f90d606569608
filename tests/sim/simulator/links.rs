//! Plays TCP and `slurm_forward_data` for each node's real [`Links`]. Packets are delayed, frames overtake
//! each other and come twice, and connections are reset.

use super::{Cluster, Event, Fate, NodeEvent, PORT, secs};
use bytes::Bytes;
use fenceline::durations::SHUTDOWN_TIMEOUT;
use fenceline::engine::Input;
use fenceline::step::{NodeId, Peer};
use fenceline::transport::ForwardError;
use fenceline::transport::links::{ConnectionId, DialFailure, LinkEvent, LinkOutput, Links};
use fenceline::wire::handshake::{Hello, Protocol};
use fenceline::wire::{self, Frame, Framed, Message, encode};
use rand::{Rng, rngs::SmallRng};
use std::{collections::BTreeMap, net::Ipv4Addr, time::Duration};

const PROTOCOL: Protocol = Protocol { wire: wire::VERSION, pmix_major: 0, shape: 0 };
/// Slurm's default `MessageTimeout`, after which a forward to a silent node fails.
const FORWARD_TIMEOUT: Duration = secs(10);

/// One slurmstepd's links and sockets.
pub struct Endpoint {
    pub links: Links,
    is_direct: bool,
    /// By the numbers of their connections.
    sockets: BTreeMap<usize, Socket>,
    next_tick: Option<Duration>,
    /// When a node whose engine has finished exits at the latest.
    exit_by: Option<Duration>,
    has_exited: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Socket {
    other: NodeId,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Dialling,
    Accepting,
    Open,
    /// Nothing passes any more, and the owner has yet to notice.
    Reset,
}

/// The numbers are those of connections.
pub enum Packet {
    /// These two are answered by the host, even if the slurmstepd is stalled or absent.
    Connect(usize),
    Forward(Vec<Frame>),

    Refused(usize),
    /// The host has accepted the connection for a slurmstepd that is stalled.
    Accepted(usize),
    Hello(usize),
    Challenge(usize),
    Proof(usize),
    Frame(usize, Bytes),
    Closed(usize),
    Relayed(Vec<Frame>),
    /// The two legs of a detour, with the addressee and then with the sender.
    ToPassOn(NodeId, Vec<Frame>),
    PassedOn(NodeId, Vec<Frame>),
    ForwardResult(Result<(), ForwardError>),
}

impl Endpoint {
    pub fn new(me: Peer, is_direct: bool) -> Self {
        let links = Links::new(me, PROTOCOL);
        Self { links, is_direct, sockets: BTreeMap::new(), next_tick: None, exit_by: None, has_exited: false }
    }
}

impl Cluster {
    fn endpoint(&mut self, node: NodeId) -> &mut Endpoint {
        &mut self.nodes[node.index()].endpoint
    }

    /// Whether the node's slurmstepd exists. It outlives its engine until its last messages are out.
    fn has_process(&self, node: NodeId) -> bool {
        match self.history.fates[node.index()] {
            Fate::Running => self.plan.starts[node.index()] <= self.agenda.now(),
            Fate::Finished { .. } => !self.nodes[node.index()].endpoint.has_exited,
            Fate::Crashed | Fate::Frozen | Fate::NeverStarted => false,
        }
    }

    /// The network's whole model of time.
    fn transit(&self, rng: &mut SmallRng) -> Duration {
        self.plan.weather.longest_delay.mul_f64(rng.random::<f64>().powi(2))
    }

    fn post(&mut self, from: NodeId, to: NodeId, packet: Packet) {
        let mut rng = self.chance(("packet", from, to, std::mem::discriminant(&packet)));
        let delay = self.transit(&mut rng);
        self.agenda.after(delay, Event::Packet { from, to, packet });
    }

    fn hello(&self, from: NodeId, to: NodeId) -> Hello {
        let port = if self.nodes[from.index()].endpoint.is_direct { PORT } else { 0 };
        let (from, to) = (self.plan.peer(from), self.plan.peer(to));
        Hello { protocol: PROTOCOL, job: 1, from, to, port, nonce: [0; 16] }
    }

    pub(super) fn send(&mut self, from: NodeId, to: NodeId, message: Message) {
        let mut rng = self.chance(("reset", from, to, std::mem::discriminant(&message)));
        let peer = self.plan.peer(to);
        self.endpoint(from).links.send(peer, message).expect("the engine's messages are within the limits");
        if rng.random_bool(self.plan.weather.resets) {
            let delay = self.transit(&mut rng);
            self.agenda.after(delay, Event::Reset(from, to));
        }
    }

    /// Carries out all that the node's links want. Returns whether the engine has had an input.
    pub(super) fn run_links(&mut self, id: NodeId) -> bool {
        let (now, mut has_given) = (self.agenda.now(), false);
        while self.has_process(id) {
            while let Some(output) = self.endpoint(id).links.poll_output() {
                has_given |= self.carry_out_link_output(id, output);
            }
            let node = &mut self.nodes[id.index()];
            if has_given {
                return true;
            } else if now <= node.stalled_until {
                // A node that wakes up reads all its sockets before it looks at the clock.
                self.tick_links_by(id, now);
                break;
            }
            let spare_connections = if node.endpoint.is_direct { usize::MAX } else { 0 };
            let Endpoint { links, exit_by, .. } = &mut node.endpoint;
            if links.advance(self.origin + now, spare_connections, |step| node.engine.descriptor(step)) {
                continue;
            }
            if exit_by.is_some_and(|at| at <= now || links.is_flushed()) {
                self.exit(id);
            } else if let Some(at) =
                links.next_deadline().map(|at| at - self.origin).into_iter().chain(*exit_by).min()
            {
                self.tick_links_by(id, at);
            }
            break;
        }
        false
    }

    fn tick_links_by(&mut self, node: NodeId, at: Duration) {
        let next_tick = &mut self.endpoint(node).next_tick;
        if next_tick.is_none_or(|next| at < next) {
            *next_tick = Some(at);
            self.agenda.at(at, Event::LinkTick(node));
        }
    }

    pub(super) fn tick_links(&mut self, node: NodeId) {
        let now = self.agenda.now();
        if self.endpoint(node).next_tick.take_if(|at| *at <= now).is_some() && self.has_process(node) {
            self.carry_out_outputs(node);
        }
    }

    /// Returns whether the engine has had an input.
    fn carry_out_link_output(&mut self, node: NodeId, output: LinkOutput) -> bool {
        let now = self.origin + self.agenda.now();
        match output {
            LinkOutput::Event(event) => return self.give_link_event(node, event),
            LinkOutput::Resolve { peer, .. } => {
                self.endpoint(node).links.resolved(now, peer, Some(Ipv4Addr::LOCALHOST.into()))
            }
            LinkOutput::Dial { peer, .. } => {
                let Some(other) = self.find(peer) else { return false };
                self.connections += 1;
                let connection = self.connections;
                self.endpoint(node).sockets.insert(connection, Socket { other, stage: Stage::Dialling });
                self.post(node, other, Packet::Connect(connection));
            }
            LinkOutput::AbortDial(peer) => {
                let dial = self.find(peer).map(|other| Socket { other, stage: Stage::Dialling });
                let mut sockets = self.endpoint(node).sockets.iter();
                if let Some((&connection, _)) = sockets.find(|(_, socket)| Some(**socket) == dial) {
                    self.close(node, connection);
                }
            }
            LinkOutput::Write(peer, id) => {
                while let Some(frame) = self.endpoint(node).links.next_frame(peer, id) {
                    self.write(node, id.0, frame);
                }
            }
            LinkOutput::Close(_, id) => self.close(node, id.0),
            LinkOutput::Relay { peer, frames, .. } => {
                if let Some(other) = self.find(peer) {
                    self.post(node, other, Packet::Forward(frames));
                }
            }
            LinkOutput::Detour { peer, via, frames, .. } => {
                if let Some((other, third)) = self.find(peer).zip(self.find(Peer { node: via, ..peer })) {
                    self.post(node, third, Packet::ToPassOn(other, frames));
                }
            }
        }
        false
    }

    fn give_link_event(&mut self, node: NodeId, event: LinkEvent) -> bool {
        if let LinkEvent::Up(peer) = event {
            self.history.linked.extend(self.plan.node(peer));
        }
        match &event {
            LinkEvent::Message(from, message) => self.garble(*from, node, message),
            // The product rightly warns of a dial that a partition leaves unanswered. The checks know no
            // partitions, and would take the warning for blame.
            LinkEvent::Blocked { peer, .. } if self.was_just_cut_off(node, *peer) => return false,
            other => self.note(node, "link", other),
        }
        let input = event.into_input(self.plan.peer(node), &self.nodes[node.index()].engine);
        input.is_some_and(|input| self.handle(node, input))
    }

    /// Whether a partition lies between the two, or has ended less than a round trip ago.
    fn was_just_cut_off(&self, node: NodeId, peer: Peer) -> bool {
        let ends = [Some(node), self.find(peer)].into_iter().flatten();
        let mut healed = ends.map(|end| self.nodes[end.index()].cut_off_until).filter(|at| !at.is_zero());
        healed.any(|at| self.agenda.now() <= at + 2 * self.plan.weather.longest_delay)
    }

    fn write(&mut self, from: NodeId, connection: usize, frame: Frame) {
        let Socket { other: to, stage: Stage::Open } = self.endpoint(from).sockets[&connection] else {
            return;
        };
        let kind = frame.body.pieces().first().map(|header| header[4]);
        let mut rng = self.chance(("frame", from, to, kind));
        let pieces = frame.into_pieces();
        for _ in 0..=u8::from(rng.random_bool(self.plan.weather.duplicates)) {
            let packet = Packet::Frame(connection, pieces.joined());
            let delay = self.transit(&mut rng);
            self.agenda.after(delay, Event::Packet { from, to, packet });
        }
    }

    /// The other end learns of it after all that has been written.
    fn close(&mut self, node: NodeId, connection: usize) {
        if let Some(socket) = self.endpoint(node).sockets.remove(&connection) {
            let event = Event::Packet { from: node, to: socket.other, packet: Packet::Closed(connection) };
            self.agenda.after(self.plan.weather.longest_delay, event);
        }
    }

    /// Breaks the connections between two nodes. What is on its way is lost, and both hosts know at once.
    pub(super) fn reset(&mut self, one: NodeId, other: NodeId) {
        let mut closed = Vec::new();
        let open_to = |other| Socket { other, stage: Stage::Open };
        let sockets = self.endpoint(one).sockets.iter().filter(|(_, socket)| **socket == open_to(other));
        for connection in sockets.map(|(&connection, _)| connection).collect::<Vec<_>>() {
            if self.endpoint(other).sockets.get(&connection) != Some(&open_to(one)) {
                continue;
            }
            for (from, to) in [(one, other), (other, one)] {
                self.endpoint(to).sockets.insert(connection, Socket { other: from, stage: Stage::Reset });
                closed.push((from, to, connection));
            }
        }
        for (from, to, connection) in closed {
            self.arrive(from, to, Packet::Closed(connection));
        }
    }

    /// The node's engine has finished.
    pub(super) fn begin_exit(&mut self, node: NodeId) {
        self.endpoint(node).exit_by = Some(self.agenda.now() + SHUTDOWN_TIMEOUT);
    }

    /// The node's slurmstepd is gone, and the kernel closes its sockets.
    pub(super) fn exit(&mut self, node: NodeId) {
        self.endpoint(node).has_exited = true;
        while let Some((&connection, _)) = self.endpoint(node).sockets.first_key_value() {
            self.close(node, connection);
        }
    }

    /// A peer that has proved itself may still send anything that decodes.
    fn garble(&mut self, from: Peer, to: NodeId, message: &Message) {
        if self.plan.weather.garbles == 0.0 {
            return;
        }
        let mut rng = self.chance(("garble", from, to));
        if !rng.random_bool(self.plan.weather.garbles) {
            return;
        }
        let genuine = message.clone().into_body().expect("what came in can go out").joined();
        let garbled = (0..20).find_map(|_| {
            let mut body = genuine.to_vec();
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
            let delay = self.transit(&mut rng);
            self.agenda.after(delay, Event::Node(to, NodeEvent::Input(Input::Message(from, message))));
        }
    }

    /// A packet cannot pass between two severed hosts. Only a call that it belongs to notices.
    pub(super) fn fail_to_cross(&mut self, from: NodeId, to: NodeId, packet: Packet) {
        let rejects = self.severed[&(from, to)];
        let unreachable = Packet::ForwardResult(Err(ForwardError::Unreachable));
        let (from, to, packet) = match packet {
            Packet::Connect(connection) if rejects => (to, from, Packet::Refused(connection)),
            Packet::Forward(_) => (to, from, unreachable),
            Packet::ForwardResult(_) => (from, to, unreachable),
            _ => return,
        };
        let delay = if rejects { Duration::ZERO } else { FORWARD_TIMEOUT };
        self.agenda.after(delay, Event::Queued { from, to, packet });
    }

    /// A packet has reached the host of node `to`.
    pub(super) fn arrive(&mut self, from: NodeId, to: NodeId, packet: Packet) {
        let is_frozen = self.history.fates[to.index()] == Fate::Frozen;
        let stalled_until = self.nodes[to.index()].stalled_until;
        let is_stalled = stalled_until > self.agenda.now();
        match packet {
            Packet::Forward(_) if is_frozen => {
                // The sender's own Slurm gives this answer.
                let packet = Packet::ForwardResult(Err(ForwardError::Unreachable));
                self.agenda.after(FORWARD_TIMEOUT, Event::Packet { from: to, to: from, packet });
            }
            Packet::Forward(_) if !self.has_process(to) => {
                self.post(to, from, Packet::ForwardResult(Err(ForwardError::NoListener)))
            }
            Packet::Forward(frames) => {
                self.post(to, from, Packet::ForwardResult(Ok(())));
                self.arrive(from, to, Packet::Relayed(frames));
            }
            Packet::Connect(_) if is_frozen => {}
            Packet::Connect(connection) if !self.has_process(to) => {
                self.post(to, from, Packet::Refused(connection))
            }
            Packet::Connect(connection) => {
                self.endpoint(to).sockets.insert(connection, Socket { other: from, stage: Stage::Accepting });
                if is_stalled {
                    self.post(to, from, Packet::Accepted(connection));
                }
                self.arrive(from, to, Packet::Hello(connection));
            }
            _ if !self.has_process(to) => {}
            packet if is_stalled => self.agenda.at(stalled_until, Event::Queued { from, to, packet }),
            packet => {
                self.read(from, to, packet);
                self.carry_out_outputs(to);
            }
        }
    }

    /// The slurmstepd of node `to` reads a packet.
    fn read(&mut self, from: NodeId, to: NodeId, packet: Packet) {
        let sender = if let Packet::PassedOn(sender, _) = packet { sender } else { from };
        let (now, peer, hello) =
            (self.origin + self.agenda.now(), self.plan.peer(from), self.hello(sender, to));
        let Endpoint { links, sockets, .. } = self.endpoint(to);
        let connection = match packet {
            Packet::Relayed(frames) => return links.receive_relayed(&hello, None, frames),
            Packet::ToPassOn(other, frames) => return self.post(to, other, Packet::PassedOn(from, frames)),
            Packet::PassedOn(_, frames) => return links.receive_relayed(&hello, Some(peer.node), frames),
            Packet::ForwardResult(result) => return links.relay_finished(now, peer, result),
            Packet::Connect(_) | Packet::Forward(_) => unreachable!("the host answers these"),
            Packet::Refused(connection)
            | Packet::Accepted(connection)
            | Packet::Hello(connection)
            | Packet::Challenge(connection)
            | Packet::Proof(connection)
            | Packet::Frame(connection, _)
            | Packet::Closed(connection) => connection,
        };
        let Some(socket) = sockets.get_mut(&connection) else { return };
        let id = ConnectionId(connection);
        // On a real connection, no frame overtakes the proof.
        if socket.stage == Stage::Accepting && matches!(packet, Packet::Proof(_) | Packet::Frame(..)) {
            socket.stage = Stage::Open;
            assert!(links.accepted(&hello, id));
        }
        match (packet, socket.stage) {
            (Packet::Accepted(_), Stage::Dialling) => links.dial_answered(peer),
            (Packet::Hello(_), _) => self.post(to, from, Packet::Challenge(connection)),
            (Packet::Challenge(_), _) => {
                socket.stage = Stage::Open;
                links.dial_succeeded(peer, id);
                self.post(to, from, Packet::Proof(connection));
            }
            (Packet::Frame(_, mut bytes), Stage::Open) => {
                links.receive(peer, Frame::split_from(&mut bytes).expect("a whole frame"))
            }
            (packet @ (Packet::Refused(_) | Packet::Closed(_)), stage) => {
                sockets.remove(&connection);
                let refused = matches!(packet, Packet::Refused(_));
                match stage {
                    Stage::Dialling => {
                        links.dial_failed(now, peer, DialFailure { refused, reason: "no listener".into() })
                    }
                    Stage::Open | Stage::Reset => links.closed(peer, id),
                    Stage::Accepting => {}
                }
            }
            _ => {}
        }
    }
}
