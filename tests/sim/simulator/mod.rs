//! Carries out a [`Plan`] with a real engine and real links on each node, and returns the [`History`]. It judges nothing.

mod agenda;
mod dice;
pub mod history;
mod links;
mod plan;
mod ranks;
mod slurm;

pub use history::{Call, Fate, History};
pub use plan::{Fault, Fence, Op, Plan, Weather, ms, node_name, secs};

use agenda::Agenda;
use dice::Dice;
use fenceline::collective::Shape;
use fenceline::durations::UNACKNOWLEDGED_TIMEOUT;
use fenceline::engine::{Config, Engine, Input, Output, Reply};
use fenceline::step::{
    App, Exit, Layout, NodeId, Peer, Proc, Rank, Secret, StepDescriptor, StepId, settings,
};
use fenceline_common::channel::Command;
use links::{Endpoint, Packet};
use rand::rngs::SmallRng;
use ranks::Ranks;
use std::{
    collections::{HashMap, HashSet},
    fmt::Debug,
    hash::Hash,
    sync::Arc,
    time::{Duration, Instant},
};

pub const STEP: StepId = StepId(0);
/// Where every node listens.
const PORT: u16 = 1;
/// A run that is still busy after this much virtual time, or this many events a node, hangs. A rank may make
/// dozens of gets from a frozen node, and each takes the site's timeout to fail.
const LONGEST_RUN: Duration = secs(8 * 3600);
const MOST_EVENTS_A_NODE: usize = 200_000;
/// More events than this for each node and call, all waiting at once, are a storm.
const MOST_BACKLOG: usize = 1000;

pub fn peer(node: NodeId) -> Peer {
    Peer { step: STEP, node }
}

pub fn run(plan: &Plan) -> History {
    Cluster::new(plan.clone()).run().history
}

/// For a test that gives the inputs itself.
pub fn first_engine(plan: &Plan) -> Engine {
    nth_engine(plan, 0)
}

pub fn nth_engine(plan: &Plan, node: usize) -> Engine {
    Cluster::new(plan.clone()).nodes.swap_remove(node).engine
}

/// The plan, and then every engine's inputs and outputs, one a line.
pub fn transcript(plan: &Plan) -> String {
    Cluster { transcript: Some(format!("{plan:?}\n")), ..Cluster::new(plan.clone()) }
        .run()
        .transcript
        .unwrap()
}

pub fn descriptor(plan: &Plan, step: StepId) -> StepDescriptor {
    let node_of: Vec<_> =
        plan.ranks_of(step).map(|rank| plan.peer(plan.node_of[rank as usize]).node).collect();
    let apps = vec![App { ranks: (0..node_of.len() as u32).into(), command: None }];
    let layout = Layout::new(plan.nodes_of(step).map(node_name).collect(), node_of, apps).unwrap();
    StepDescriptor { id: step, namespace: format!("sim.{step}"), layout, secret: Secret([0; 32]), port: PORT }
}

enum Event {
    Node(NodeId, NodeEvent),
    /// A packet on its way, which a partition holds up.
    Packet {
        from: NodeId,
        to: NodeId,
        packet: Packet,
    },
    /// A packet that has reached its host, and waits for a stalled slurmstepd.
    Queued {
        from: NodeId,
        to: NodeId,
        packet: Packet,
    },
    LinkTick(NodeId),
    Reset(NodeId, NodeId),
    Fault(Fault),
}

enum NodeEvent {
    Start,
    Input(Input),
    Tick,
    Wake,
    /// libpmix has handed an answer to the ranks.
    Returned(usize),
    EndTask(Rank, Exit),
    KillTasks,
    SlurmSignals(u8),
}

struct Node {
    engine: Engine,
    ranks: Ranks,
    endpoint: Endpoint,
    next_tick: Option<Duration>,
    stalled_until: Duration,
    cut_off_until: Duration,
}

struct Cluster {
    plan: Plan,
    dice: Dice,
    /// The engines' clocks read this at virtual time zero.
    origin: Instant,
    agenda: Agenda<Event>,
    nodes: Vec<Node>,
    /// How many connections have been dialled.
    connections: usize,
    /// The pairs of hosts between which nothing passes, in both orders, each with whether packets are rejected.
    severed: HashMap<(NodeId, NodeId), bool>,
    /// What the launcher has printed a report on.
    topics: HashSet<String>,
    history: History,
    transcript: Option<String>,
}

impl Cluster {
    fn new(plan: Plan) -> Self {
        let resolved = settings::resolve(&plan.conf, &plan.job_env);
        assert_eq!(resolved.complaints, [""; 0]);
        let settings = Arc::new(resolved.settings);
        let (origin, mut agenda, mut nodes, mut fates) =
            (Instant::now(), Agenda::new(), Vec::new(), Vec::new());
        for step in plan.steps() {
            let descriptor = Arc::new(descriptor(&plan, step));
            let shape = Arc::new(Shape::new(&settings, &descriptor.layout, &plan.switches));
            let members = Config::members(&descriptor, &shape);
            let spawned =
                plan.programs.iter().flatten().any(|op| matches!(op, Op::Spawn(child) if *child == step));
            for node in plan.nodes_of(step) {
                let start = plan.starts[node.index()];
                if !spawned {
                    agenda.at(start, Event::Node(node, NodeEvent::Start));
                }
                let config = Config {
                    descriptor: descriptor.clone(),
                    node: plan.peer(node).node,
                    settings: settings.clone(),
                    shape: shape.clone(),
                    members: members.clone(),
                    fence_errors_reach_all: plan.fence_errors_reach_all,
                };
                fates.push(if spawned { Fate::NeverStarted } else { Fate::Running });
                nodes.push(Node {
                    engine: Engine::new(config, origin + start),
                    ranks: Ranks::new(plan.ranks_on(node).collect(), &plan.programs[node.index()]),
                    endpoint: Endpoint::new(plan.peer(node), settings.direct_links),
                    next_tick: None,
                    stalled_until: start,
                    cut_off_until: Duration::ZERO,
                });
            }
        }
        for &(time, fault) in &plan.faults {
            agenda.at(time, Event::Fault(fault));
        }
        let history = History { fates, ..History::default() };
        Self {
            dice: Dice::new(plan.seed),
            plan,
            origin,
            agenda,
            nodes,
            connections: 0,
            severed: HashMap::new(),
            topics: HashSet::new(),
            history,
            transcript: None,
        }
    }

    fn run(mut self) -> Self {
        for _ in 0..MOST_EVENTS_A_NODE * self.nodes.len() {
            if self.agenda.backlog() > MOST_BACKLOG * (self.nodes.len() + self.history.calls.len()) {
                self.history.stormed = true;
                break;
            }
            match self.agenda.advance() {
                Some(event) if self.agenda.now() < LONGEST_RUN => self.happen(event),
                _ => break,
            }
        }
        self
    }

    fn chance(&mut self, subject: impl Hash) -> SmallRng {
        self.dice.throw(self.agenda.now(), subject)
    }

    fn note(&mut self, node: NodeId, direction: &str, what: &impl Debug) {
        if let Some(transcript) = &mut self.transcript {
            let (time, what) = (self.agenda.now().as_secs_f64(), format!("{what:?}"));
            *transcript += &format!("{time:.6} n{node} {direction} {what:.600}\n");
        }
    }

    fn happen(&mut self, event: Event) {
        let node = |id: &NodeId| &self.nodes[id.index()];
        let earliest = match &event {
            Event::Node(id, _) if !self.is_running(*id) => return,
            // A node that wakes up reads its sockets before it looks at the clock.
            Event::Node(id, NodeEvent::Tick) | Event::LinkTick(id) => {
                node(id).stalled_until + Duration::from_nanos(1)
            }
            Event::Node(id, _) => node(id).stalled_until,
            Event::Packet { from, to, .. } => node(to).cut_off_until.max(node(from).cut_off_until),
            Event::Queued { .. } | Event::Reset(..) | Event::Fault(_) => Duration::ZERO,
        };
        match event {
            event if earliest > self.agenda.now() => self.agenda.at(earliest, event),
            Event::Node(node, event) => self.node_event(node, event),
            Event::Packet { from, to, packet } if self.severed.contains_key(&(from, to)) => {
                self.fail_to_cross(from, to, packet)
            }
            Event::Packet { from, to, packet } | Event::Queued { from, to, packet } => {
                self.arrive(from, to, packet)
            }
            Event::LinkTick(node) => self.tick_links(node),
            Event::Reset(one, other) => self.reset(one, other),
            Event::Fault(fault) => self.inflict(fault),
        }
    }

    fn find(&self, peer: Peer) -> Option<NodeId> {
        let node = self.plan.node(peer);
        assert!(node.is_some() || self.plan.weather.garbles > 0.0, "there is no {peer:?}");
        node
    }

    fn is_running(&self, node: NodeId) -> bool {
        self.history.fates[node.index()] == Fate::Running
    }

    fn node_event(&mut self, node: NodeId, event: NodeEvent) {
        match event {
            NodeEvent::Start => {
                self.carry_out_outputs(node);
                self.wake(node);
            }
            NodeEvent::Input(input) => self.give(node, input),
            NodeEvent::Tick => {
                let now = self.agenda.now();
                if self.nodes[node.index()].next_tick.take_if(|at| *at <= now).is_some() {
                    self.give(node, Input::Tick);
                }
            }
            NodeEvent::Wake => self.wake(node),
            NodeEvent::Returned(ticket) => self.returned(node, ticket),
            NodeEvent::EndTask(rank, exit) => self.end_task(node, rank, exit),
            NodeEvent::KillTasks => self.end_tasks(node, Exit::Signal(9)),
            NodeEvent::SlurmSignals(signal) => self.signal_tasks(node, Exit::Signal(signal)),
        }
    }

    fn inflict(&mut self, fault: Fault) {
        let now = self.agenda.now();
        match fault {
            Fault::Crash(node) | Fault::Freeze(node) if !self.is_running(node) => {}
            Fault::Crash(node) => {
                self.history.fates[node.index()] = Fate::Crashed;
                self.exit(node);
            }
            Fault::Freeze(node) => self.history.fates[node.index()] = Fate::Frozen,
            Fault::Stall(node, time) => {
                let until = &mut self.nodes[node.index()].stalled_until;
                *until = (*until).max(now + time);
            }
            Fault::Partition(node, time) => {
                let until = &mut self.nodes[node.index()].cut_off_until;
                *until = (*until).max(now + time);
            }
            Fault::Sever(one, other, rejects) => {
                self.severed.extend([((one, other), rejects), ((other, one), rejects)]);
                // Otherwise TCP gives the connections up after a while.
                let delay = if rejects { Duration::ZERO } else { UNACKNOWLEDGED_TIMEOUT };
                self.agenda.after(delay, Event::Reset(one, other));
            }
            Fault::Cancel(node, signal) => {
                self.agenda.at(now, Event::Node(node, NodeEvent::SlurmSignals(signal)))
            }
            Fault::LoseRank(rank, exit) => self
                .agenda
                .at(now, Event::Node(self.plan.node_of[rank.index()], NodeEvent::EndTask(rank, exit))),
        }
    }

    fn give(&mut self, node: NodeId, input: Input) {
        if self.handle(node, input) {
            self.carry_out_outputs(node);
        }
    }

    /// Returns whether the engine was there to take the input.
    fn handle(&mut self, node: NodeId, input: Input) -> bool {
        if !self.is_running(node) {
            return false;
        }
        self.note(node, "<-", &input);
        self.nodes[node.index()].engine.handle(self.origin + self.agenda.now(), input);
        true
    }

    /// For an input that comes from another thread of the node.
    fn give_soon(&mut self, node: NodeId, input: Input) {
        self.agenda.after(Duration::from_micros(100), Event::Node(node, NodeEvent::Input(input)));
    }

    fn carry_out_outputs(&mut self, id: NodeId) {
        loop {
            while let Some(output) = self.nodes[id.index()].engine.poll_output() {
                self.note(id, "->", &output);
                self.carry_out(id, output);
            }
            if !self.run_links(id) {
                break;
            }
        }
        let node = &mut self.nodes[id.index()];
        let deadline = node.engine.next_deadline().map(|at| at - self.origin);
        if let Some(at) = deadline.filter(|&at| node.next_tick.is_none_or(|next| at < next)) {
            node.next_tick = Some(at);
            self.agenda.at(at, Event::Node(id, NodeEvent::Tick));
        }
    }

    fn carry_out(&mut self, node: NodeId, output: Output) {
        match output {
            Output::Send(to, message) => {
                if let Some(to) = self.find(to) {
                    self.send(node, to, message);
                }
            }
            Output::KeepLink(other) => {
                if self.find(other).is_some() {
                    self.nodes[node.index()].endpoint.links.keep(other);
                }
            }
            Output::AllStarted => self.nodes[node.index()].endpoint.links.all_have_started = true,
            Output::DropLink(other) => self.nodes[node.index()].endpoint.links.forget(other),
            Output::Answer(ticket, result) => self.answer(node, ticket, result),
            Output::Command(Command::ReadLocal { id, rank, last_chance }) => {
                let rank = self.plan.rank(Proc { step: self.plan.step_of[node.index()], rank });
                self.read_local(node, id, rank, last_chance)
            }
            Output::Command(Command::Part(part)) => self.nodes[node.index()].ranks.parts.add(part),
            Output::Command(Command::Pushed { rank, data, .. }) => {
                let rank = self.plan.rank(Proc { step: self.plan.step_of[node.index()], rank });
                self.nodes[node.index()].ranks.pushed.insert(rank, data);
            }
            Output::Command(Command::Raise(event)) => self.history.events.push((node, event.code as usize)),
            Output::Command(Command::Lost(namespace, ranks)) => {
                let Some(step) = self.plan.steps().find(|step| namespace == format!("sim.{step}")) else {
                    return;
                };
                let lost = ranks.iter().map(|rank| (node, self.plan.rank(Proc { step, rank })));
                self.history.losses.extend(lost);
            }
            Output::Introduce { descriptor, known } => self.introduce(node, descriptor, &known),
            Output::Spawn { ticket, rank, .. } => self.spawn(node, ticket, rank),
            Output::Log(ticket, _) => self.give_soon(node, Input::Served(ticket, Ok(Reply::Done))),
            Output::AskTimeLeft(ticket) => {
                self.give_soon(node, Input::Served(ticket, Ok(Reply::TimeLeft(LONGEST_RUN))))
            }
            Output::Report(report) => self.say(node, report),
            Output::Print(report) => self.history.printed.push(report.text),
            Output::End { report, code, unless_cancelled } => self.end(node, report, code, unless_cancelled),
            Output::KillStep => self.kill_step(self.plan.step_of[node.index()]),
            Output::KillTasks => self.agenda.at(self.agenda.now(), Event::Node(node, NodeEvent::KillTasks)),
            Output::AskIfOver => self.ask_if_over(node),
            Output::Finished => {
                self.history.fates[node.index()] =
                    Fate::Finished { idle: self.nodes[node.index()].engine.is_idle() };
                if !self.nodes[node.index()].engine.leads_no_group() {
                    self.history.group_leaders.push(node);
                }
                self.begin_exit(node);
            }
            // A node's ranks make each call together, so none waits for another of its node.
            Output::Command(Command::FindWaits(_)) => self.give_soon(node, Input::Waits(Default::default())),
            Output::Record(_) | Output::Command(_) => {}
            Output::AskTimeLimit | Output::Inspected(..) | Output::PrintStacks(_) => {
                panic!("no simulated step asks for stacks")
            }
        }
    }
}
