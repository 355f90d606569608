//! The event loop, and what it counts.

use crate::{Costs, Machine, machine::STEP};
use bytes::Bytes;
use fenceline::engine::{Collective, Engine, Input, Output, RankEvent, Reply, Request, Ticket};
use fenceline::step::{Kind, NodeId, Payload, Peer, ProcList, Rank};
use fenceline::wire::{FRAME_PREFIX, Framed, Message};
use fenceline_common::channel::Command;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

#[derive(Debug, Default)]
pub struct Figures {
    /// From the moment when all nodes enter until the last one leaves.
    pub time: Duration,
    /// The longest chain of messages in which each left a node after the one before had reached it.
    pub steps: u32,
    pub most_links: usize,
    /// Sent by all nodes, and by the busiest.
    pub messages: u64,
    pub most_messages: u64,
    pub bytes: u64,
    pub most_bytes: u64,
    /// The separate runs of bytes in one chunk. The receiver works on each.
    pub most_spans: usize,
    pub crossing_messages: u64,
    pub crossing_bytes: u64,
    /// Real time spent in all the engines, and in encoding and decoding their messages.
    pub work: Duration,
}

enum Event {
    Enter,
    /// The message's first byte is at the receiver's port.
    Reach(Packet),
    Receive(Packet),
    Tick,
}

struct Packet {
    from: NodeId,
    body: Payload,
    bytes: u64,
    steps: u32,
}

struct Node {
    engine: Engine,
    links: BTreeSet<NodeId>,
    /// The times at which the node's thread and the two directions of its port are next free.
    thread: f64,
    port_out: f64,
    port_in: f64,
    tick: Option<Instant>,
    steps: u32,
    messages: u64,
    bytes: u64,
    /// What has gone to the server ahead of the answer.
    part_bytes: usize,
}

struct Run<'a> {
    machine: &'a Machine,
    costs: &'a Costs,
    epoch: Instant,
    nodes: Vec<Node>,
    cores: Vec<f64>,
    /// Ordered by time, and then by when they were scheduled. The bits of a positive `f64` sort as its value does.
    events: BTreeMap<(u64, u64), (NodeId, Box<Event>)>,
    events_made: u64,
    /// The bytes that each node contributes.
    size: usize,
    waiting: u32,
    figures: Figures,
}

/// All nodes enter at once, with `size` bytes each, and with the links that they need already up.
///
/// # Panics
/// If any node does not get a result of the right size.
pub fn fence(machine: &Machine, costs: &Costs, size: usize) -> Figures {
    let (epoch, make_engine) = (Instant::now(), machine.engine_maker());
    let node = |node| {
        let mut engine = make_engine(NodeId(node), epoch);
        engine.handle(epoch, Input::Rank(Rank(node), RankEvent::Connected));
        let (links, tick) = (BTreeSet::new(), None);
        Node {
            engine,
            links,
            thread: 0.0,
            port_out: 0.0,
            port_in: 0.0,
            tick,
            steps: 0,
            messages: 0,
            bytes: 0,
            part_bytes: 0,
        }
    };
    let mut run = Run {
        machine,
        costs,
        epoch,
        nodes: (0..machine.nodes).map(node).collect(),
        cores: vec![0.0; costs.shared_cores.unwrap_or(0)],
        events: BTreeMap::new(),
        events_made: 0,
        size,
        waiting: machine.nodes,
        figures: Figures::default(),
    };
    for node in 0..machine.nodes {
        run.schedule(0.0, NodeId(node), Event::Enter);
    }
    while run.waiting > 0 {
        let ((time, _), (node, event)) = run.events.pop_first().expect("the fence hangs");
        run.happen(f64::from_bits(time), node, *event);
    }
    let mut figures = run.figures;
    for node in &run.nodes {
        figures.most_links = figures.most_links.max(node.links.len());
        figures.most_messages = figures.most_messages.max(node.messages);
        figures.most_bytes = figures.most_bytes.max(node.bytes);
        figures.messages += node.messages;
        figures.bytes += node.bytes;
    }
    figures
}

impl Run<'_> {
    fn schedule(&mut self, time: f64, node: NodeId, event: Event) {
        self.events_made += 1;
        self.events.insert((time.to_bits(), self.events_made), (node, Box::new(event)));
    }

    fn happen(&mut self, now: f64, at: NodeId, event: Event) {
        let node = &mut self.nodes[at.index()];
        match event {
            Event::Enter => {
                let data = Bytes::from(vec![1; self.size]);
                let collective = Collective {
                    kind: Kind::Fence,
                    procs: ProcList::all(STEP),
                    collect: !data.is_empty(),
                    data: data.into(),
                    wants_context_id: false,
                    timeout: None,
                    incomplete: false,
                    refusal: None,
                };
                let input = Input::Request(Ticket(1), Request::Collective(collective));
                self.handle(now, at, self.costs.libpmix / 2.0, input);
            }
            Event::Reach(packet) => {
                node.port_in = node.port_in.max(now) + packet.bytes as f64 * self.costs.wire_byte;
                let whole = node.port_in;
                self.schedule(whole, at, Event::Receive(packet));
            }
            Event::Receive(Packet { from, body, bytes, steps }) => {
                node.steps = node.steps.max(steps);
                // This copy stands for the read from a socket, whose cost `Costs` has.
                let body = Bytes::from(body.pieces().concat());
                let began = Instant::now();
                let message = Message::from_body(body).expect("the message is well formed");
                self.figures.work += began.elapsed();
                let input = Input::Message(Peer { step: STEP, node: from }, message);
                self.handle(now, at, self.costs.handling(bytes), input);
            }
            Event::Tick => self.handle(now, at, 0.0, Input::Tick),
        }
    }

    fn handle(&mut self, now: f64, at: NodeId, cost: f64, input: Input) {
        let core = (0..self.cores.len()).min_by(|&a, &b| self.cores[a].total_cmp(&self.cores[b]));
        let node = &mut self.nodes[at.index()];
        let mut clock = now.max(node.thread).max(core.map_or(0.0, |core| self.cores[core])) + cost;
        let began = Instant::now();
        // The nanosecond makes up for rounding, so that a tick finds its deadline passed.
        node.engine.handle(self.epoch + Duration::from_secs_f64(clock + 1e-9), input);
        self.figures.work += began.elapsed();
        while let Some(output) = self.nodes[at.index()].engine.poll_output() {
            match output {
                Output::KeepLink(peer) => self.link(at, peer.node),
                Output::Send(to, message) => clock = self.send(clock, at, to.node, message),
                Output::Command(Command::Part(part)) => self.nodes[at.index()].part_bytes += part.data.len(),
                Output::Answer(_, Ok(Reply::Collective { data, .. })) => {
                    let bytes = self.nodes[at.index()].part_bytes + data.len();
                    assert_eq!(bytes, self.size * self.nodes.len(), "the size of node {at}'s result");
                    clock += self.costs.libpmix / 2.0;
                    self.waiting -= 1;
                    self.figures.time = self.figures.time.max(Duration::from_secs_f64(clock));
                    self.figures.steps = self.figures.steps.max(self.nodes[at.index()].steps);
                }
                Output::Answer(..) | Output::End { .. } => panic!("node {at} gave {output:?}"),
                _ => {}
            }
        }
        if let Some(core) = core {
            self.cores[core] = clock;
        }
        let node = &mut self.nodes[at.index()];
        node.thread = clock;
        if let Some(deadline) = node.engine.next_deadline().filter(|&next| Some(next) != node.tick) {
            node.tick = Some(deadline);
            self.schedule((deadline - self.epoch).as_secs_f64(), at, Event::Tick);
        }
    }

    fn link(&mut self, a: NodeId, b: NodeId) {
        self.nodes[a.index()].links.insert(b);
        self.nodes[b.index()].links.insert(a);
    }

    /// Returns when the sender's thread is free again.
    fn send(&mut self, now: f64, from: NodeId, to: NodeId, message: Message) -> f64 {
        if let Message::Chunk { spans, .. } = &message {
            self.figures.most_spans = self.figures.most_spans.max(spans.len());
        }
        let began = Instant::now();
        let body = message.into_body().expect("the message fits in a frame");
        self.figures.work += began.elapsed();
        let bytes = (FRAME_PREFIX + body.len()) as u64;
        self.link(from, to);
        let mut latency = self.costs.latency;
        if self.machine.crosses(from, to) {
            latency = self.costs.far_latency;
            self.figures.crossing_messages += 1;
            self.figures.crossing_bytes += bytes;
        }
        let written = now + self.costs.handling(bytes);
        let node = &mut self.nodes[from.index()];
        let leaves = node.port_out.max(written);
        node.port_out = leaves + bytes as f64 * self.costs.wire_byte;
        node.messages += 1;
        node.bytes += bytes;
        let packet = Packet { from, body, bytes, steps: node.steps + 1 };
        self.schedule(leaves + latency, to, Event::Reach(packet));
        written
    }
}
