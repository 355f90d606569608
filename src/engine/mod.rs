//! One node's behaviour. It takes an input and the time, and returns outputs; the daemon and the
//! simulator run this same code.
#![forbid(unsafe_code)]

mod cards;
mod census;
mod collectives;
mod completion;
mod deadlock;
mod directory;
mod ending;
mod errands;
mod events;
mod exchanges;
mod groups;
mod io;
mod key_map;
mod liveness;
mod losses;
mod modex;
mod names;
mod ranks;
mod routes;
mod saved;
mod spawn;
mod start_up;
mod status;
mod steps;
mod survey;
mod timers;
mod wording;
mod world;

pub use fenceline_common::{Collective, Reply, Request, Ticket};
pub use io::{EndOutcome, Input, Output, RankEvent};
pub use timers::Timers;

use crate::collective::{Members, Registry, Shape, TreeView};
use crate::step::{Failure, NodeId, Peer, RoundId, Settings, Signature, StepDescriptor, StepId};
use crate::wire::{Broadcast, Message, Report};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

pub struct Config {
    pub descriptor: Arc<StepDescriptor>,
    pub node: NodeId,
    pub settings: Arc<Settings>,
    pub shape: Arc<Shape>,
    /// All the step's nodes, from [`Config::members`].
    pub members: Arc<Members>,
    /// Some libpmix versions give a fence's error to one local rank, and success to the others.
    pub fence_errors_reach_all: bool,
}

impl Config {
    pub fn members(descriptor: &StepDescriptor, shape: &Shape) -> Arc<Members> {
        Arc::new(Members::new(
            descriptor.layout.nodes().map(|node| Peer { step: descriptor.id, node }).collect(),
            shape,
        ))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Timer {
    Vigil(Signature),
    Wave(Signature),
    Refusal(Signature),
    Orphan(Signature, StepId),
    Exchange(RoundId),
    Fetch(Ticket),
    Name(u64),
    Lookup(directory::Asker),
    ProcTable(u64),
    Search,
    FindStep,
    StepExit(StepId, bool),
    Snapshots,
    NeverConnected,
    StartUp,
    Ending,
    Linger,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ServerState {
    Running,
    Behind,
    Ended,
}

pub struct Engine {
    me: Peer,
    now: Instant,
    settings: Arc<Settings>,
    fence_errors_reach_all: bool,
    world: world::World,
    routes: routes::Routes,
    registry: Registry,
    exchanges: exchanges::Exchanges,
    vigils: survey::Vigils,
    liveness: liveness::Liveness,
    ranks: ranks::Ranks,
    /// Since when some of the ranks have been connected, and others have yet to connect.
    half_started_at: Option<Instant>,
    losses: losses::Losses,
    server: ServerState,
    saved: saved::Saved,
    modex: modex::Modex,
    groups: groups::Groups,
    names: names::Names,
    directory: directory::Directory,
    events: events::Events,
    censuses: BTreeMap<u64, census::ProcTable>,
    cards: cards::Cards,
    steps: steps::Steps,
    origin: spawn::Origin,
    ending: ending::Ending,
    completion: completion::Completion,
    timers: timers::Timers<Timer>,
    /// Source of serials, round numbers and request ids.
    numbers_used: u64,
    unanswered: BTreeSet<Ticket>,
    /// Messages from this node to itself.
    loopback: VecDeque<Message>,
    outputs: VecDeque<Output>,
}

impl Engine {
    pub fn new(config: Config, now: Instant) -> Self {
        let me = Peer { step: config.descriptor.id, node: config.node };
        let tree = Arc::new(TreeView::new(config.members, me).expect("a node is a member of its step"));
        let mut engine = Self {
            me,
            now,
            settings: config.settings,
            fence_errors_reach_all: config.fence_errors_reach_all,
            ranks: ranks::Ranks::new(me.step, config.descriptor.layout.ranks_on(me.node)),
            routes: routes::Routes::new(tree.clone()),
            world: world::World::new(config.descriptor, config.shape, tree),
            registry: Registry::default(),
            exchanges: Default::default(),
            vigils: Default::default(),
            liveness: Default::default(),
            half_started_at: None,
            losses: Default::default(),
            server: ServerState::Running,
            saved: Default::default(),
            modex: Default::default(),
            groups: Default::default(),
            names: Default::default(),
            directory: Default::default(),
            events: Default::default(),
            censuses: BTreeMap::new(),
            cards: Default::default(),
            steps: Default::default(),
            origin: spawn::Origin::Launched,
            ending: Default::default(),
            completion: Default::default(),
            timers: Default::default(),
            numbers_used: 0,
            unanswered: BTreeSet::new(),
            loopback: VecDeque::new(),
            outputs: VecDeque::new(),
        };
        engine.outputs.extend(engine.routes.neighbours().map(Output::KeepLink));
        engine
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        self.now = now;
        match input {
            Input::Request(ticket, request) => self.serve(ticket, request),
            Input::Message(from, message) => {
                self.liveness.heard_from(from);
                self.receive(from, message);
            }
            Input::PeerUp(peer) => self.liveness.heard_from(peer),
            Input::PeerGone(peer) => self.peer_gone(peer),
            Input::Rank(rank, event) => {
                self.rank_changed(rank, event);
                self.watch_start_up();
            }
            Input::LocalData { id, data } => self.local_data(id, data),
            Input::MayCommit(rank) => self.saved.client_connected(rank),
            Input::Saved(rank, data) => self.saved.store(rank, data),
            Input::SavedAll(rank) => self.saved.mark_complete(rank),
            Input::ServerBehind(true) => self.server = ServerState::Behind,
            Input::ServerBehind(false) => self.server = ServerState::Running,
            Input::ServerEnded => self.server_ended(),
            Input::ServerFailed { line, maybe_cancelled } => self.server_failed(line, maybe_cancelled),
            Input::Fault(text) => self.fault(text),
            Input::Warning(report) => self.say(report),
            Input::Undelivered(report) => self.pass_to_printer(report, false),
            Input::EndReported(delivery) => self.end_reported(delivery),
            Input::Served(ticket, result) => self.answer(ticket, result),
            Input::Spawned { ticket, rank, result } => self.spawned(ticket, rank, result),
            Input::SpawnedBy(parent) => self.spawned_by(parent),
            Input::ParentWaits => self.origin = spawn::Origin::Awaited,
            Input::Introduced(introduction) => self.introduced(introduction),
            Input::IntroductionsSent(reached) => self.introductions_sent(reached),
            Input::TasksEnded => self.tasks_ended(),
            Input::StepOver => self.spread(Broadcast::Over),
            Input::Tick => self.sweep(),
        }
        while let Some(message) = self.loopback.pop_front() {
            self.receive(self.me, message);
        }
        self.finish_if_due();
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// When to give [`Input::Tick`]. An idle engine has no deadline.
    pub fn next_deadline(&self) -> Option<Instant> {
        let sweep = self.registry.next_deadline().filter(|_| !self.ending.has_begun());
        sweep.into_iter().chain(self.timers.next()).min().filter(|_| !self.completion.has_finished())
    }

    /// Whether nothing is held for any request, local or remote.
    pub fn is_idle(&self) -> bool {
        let collectives = self.registry.is_empty() && self.exchanges.is_empty() && self.vigils.is_empty();
        let names = self.names.is_idle() && self.directory.is_idle();
        collectives
            && names
            && self.censuses.is_empty()
            && self.cards.is_idle()
            && self.modex.is_idle()
            && self.unanswered.is_empty()
    }

    /// Whether every group that this node leads has been destructed.
    pub fn leads_no_group(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn server_is_behind(&self) -> bool {
        self.server == ServerState::Behind
    }

    pub fn node_name(&self, peer: Peer) -> String {
        self.world.node(peer)
    }

    pub fn descriptor(&self, step: StepId) -> Option<&Arc<StepDescriptor>> {
        self.world.descriptor(step)
    }

    fn serve(&mut self, ticket: Ticket, request: Request) {
        self.unanswered.insert(ticket);
        // A rank's last words often explain its exit, which may be seen first.
        let is_log = matches!(request, Request::Log(_));
        if self.completion.has_finished() && !is_log {
            return self.answer(ticket, Err(Failure::Ending));
        }
        // While the step is being killed, no answer is the one that a rank cannot take for success.
        if self.ending.has_begun() && !is_log {
            return;
        }
        if let Some(step) = self.first_unknown(request.steps()) {
            return self.park(step, cards::Parked::Request(ticket, request));
        }
        match request {
            Request::Publish { rank, pairs, range, persistence } => {
                self.publish(ticket, rank, pairs, range, persistence)
            }
            Request::Lookup { rank, lookup } => self.lookup(ticket, rank, lookup),
            Request::Unpublish { rank, keys, range } => self.unpublish(ticket, rank, &keys, range),
            Request::Notify { event, whole_job } => self.notify(ticket, event, whole_job),
            Request::Log(reports) => self.outputs.push_back(Output::Log(ticket, reports)),
            Request::Tasks { local_only } => self.start_census(ticket, local_only),
            Request::Namespaces => self.answer(ticket, Ok(Reply::Namespaces(self.world.namespaces()))),
            Request::TimeLeft => self.outputs.push_back(Output::AskTimeLeft(ticket)),

            Request::Spawn { rank, programs, oversubscribe } => {
                self.spawn(ticket, rank, programs, oversubscribe)
            }
            Request::Adopt(child) => self.adopt(ticket, child),
            Request::Collective(collective) => self.enter(ticket, collective),
            Request::Fetch { proc, packed_key, refresh, timeout } => {
                self.fetch(ticket, proc, packed_key, refresh, timeout)
            }
            Request::Abort { rank, status, message } => self.abort(rank, status, &message),
        }
    }

    fn receive(&mut self, from: Peer, message: Message) {
        if self.routes.is_dead(from) || self.completion.has_finished() {
            return;
        }
        if self.cards.ended_well(from.step).is_some()
            && !matches!(
                message,
                Message::HeadMessage(_)
                    | Message::Release { .. }
                    | Message::Chunk { .. }
                    | Message::StallProbe { .. }
                    | Message::Ping
            )
        {
            return;
        }
        if let Some(step) = self.first_unknown(message.steps()) {
            return self.park(step, cards::Parked::Message(from, message));
        }
        match message {
            Message::Ping if self.has_given_up_on(from.step) => self.turn_away(from),
            Message::Ping => self.send(from, Message::Pong),
            Message::Pong => {}
            Message::Broadcast(notice @ (Broadcast::Refused(..) | Broadcast::RankLost(..))) => {
                self.notice_from(from, notice)
            }
            Message::Broadcast(notice @ Broadcast::NodeLost { peer, .. }) if peer != self.me => {
                self.notice_from(from, notice)
            }
            // The cancel is that step's own, but its loss is news here too.
            Message::Broadcast(Broadcast::Cancelled { victim: Some((proc, loss)), .. })
                if from.step != self.me.step =>
            {
                self.notice_from(from, Broadcast::RankLost(proc, loss))
            }
            Message::Broadcast(_) | Message::Done | Message::Routed { .. } | Message::StepFound(..)
                if from.step != self.me.step => {}
            Message::Broadcast(notice) => self.notice_from(from, notice),
            Message::Done => self.child_done(from),
            Message::Print { report, descending } => self.pass_to_printer(report, descending),
            Message::StallProbe { signature, probe, .. } if self.ending.has_begun() => {
                self.blame_nobody(from, signature, probe)
            }
            _ if self.ending.has_begun() => {}
            Message::Arrive { signature, serial, contribution } => {
                self.arrive(from, signature, serial, contribution)
            }
            Message::Withdraw { signature, serial } => self.withdraw(from, signature, serial),
            Message::Withdrawn { serial } => self.withdrawn(from, serial),
            Message::Release { serial, release } => self.commit(from, serial, release),
            Message::Chunk { round, spans, data } => {
                self.chunk(round, crate::collective::Chunk { spans, data })
            }
            Message::StallNotice { signature, news } => self.nudged(signature, news),
            Message::StallProbe { signature, probe, budget } => self.asked(from, signature, probe, budget),
            Message::StallReply { signature, probe, stall } => self.found(from, signature, probe, stall),
            Message::CycleProbe { path, probe, next } => self.chase(path, probe, next),
            Message::Cycle { signature, cycle } => self.cycle_found(signature, cycle),
            Message::Routed { from, to, hops, message: errand } => self.routed(from, to, hops, errand),
            Message::HeadMessage(dispatch) => self.dispatch(from, dispatch),
            Message::FindStep(step) => self.who_is(from, step),
            Message::StepFound(step, descriptor) => self.step_is(step, descriptor),
            Message::Fetch { id, want } => self.fetch_for(from, id, want),
            Message::Fetched { id, result } => self.fetched(id, result),
            Message::SlowGet { proc, waited, failed } => self.trace(proc, waited, failed),
        }
    }

    fn sweep(&mut self) {
        if !self.ending.has_begun() {
            self.sweep_registry();
        }
        while let Some(timer) = self.timers.pop_due(self.now) {
            match timer {
                Timer::Ending => self.ending_timer(),
                Timer::Linger => self.linger(),
                _ if self.ending.has_begun() => {}
                Timer::Vigil(signature) => self.vigil_timer(signature),
                Timer::Wave(signature) => self.close_probe(signature),
                Timer::Refusal(signature) => self.losses.forget_refusal(&signature),
                Timer::Orphan(signature, step) => self.fail_round_with(&signature, step),
                Timer::Exchange(round) => self.exchange_timer(round),
                Timer::Fetch(ticket) => self.fetch_timer(ticket),
                Timer::Name(id) => self.name_timer(id),
                Timer::Lookup(asker) => self.lookup_timer(asker),
                Timer::ProcTable(id) => self.close_census(id),
                Timer::FindStep => self.who_is_timer(),
                Timer::Search => self.search_timer(),
                Timer::StepExit(step, clean) => self.farewell_timer(step, clean),
                Timer::Snapshots => self.modex.forget_snapshots(),
                Timer::StartUp => self.start_up_timer(),
                Timer::NeverConnected => self.announce_never_connected(),
            }
        }
    }

    /// Applies a notice here, and sends it to every other node.
    fn spread(&mut self, notice: Broadcast) {
        self.notice_from(self.me, notice);
    }

    fn notice_from(&mut self, from: Peer, notice: Broadcast) {
        let is_news = match &notice {
            Broadcast::NeverConnected(proc, exit) => self.hear_never_connected(*proc, *exit),
            Broadcast::RankLost(proc, loss) => self.hear_rank_lost(*proc, *loss),
            Broadcast::NodeLost { peer, had_finished } => self.hear_node_lost(*peer, *had_finished),
            Broadcast::Refused(signature, failure) => self.hear_refusal(signature, failure),
            Broadcast::Event(event) => self.hear_event(event),
            Broadcast::StepEnded { step, clean } => self.hear_step_ended(*step, *clean),
            Broadcast::Cancelled { sign, victim } => {
                self.hear_cancelled(*sign)
                    | victim.is_some_and(|(proc, loss)| self.hear_rank_lost(proc, loss))
            }
            Broadcast::Abort => self.hear_abort(),
            Broadcast::Over => self.completion.hear_over(),
        };
        if is_news {
            for neighbour in self.routes.neighbours().filter(|&peer| peer != from).collect::<Vec<_>>() {
                self.send(neighbour, Message::Broadcast(notice.clone()));
            }
        }
    }

    fn send(&mut self, to: Peer, message: Message) {
        if to == self.me {
            self.loopback.push_back(message);
        } else if !self.routes.is_dead(to) {
            self.outputs.push_back(Output::Send(to, message));
        }
    }

    fn answer(&mut self, ticket: Ticket, result: Result<Reply, Failure>) {
        if self.unanswered.remove(&ticket) {
            if let Err(failure @ (Failure::TooManyRequests(_) | Failure::TooManyCalls(_))) = &result {
                self.say(Report::once(self.world.cause(failure)));
            }
            self.outputs.push_back(Output::Answer(ticket, result));
        }
    }

    fn next_number(&mut self) -> u64 {
        self.numbers_used += 1;
        self.numbers_used
    }
}
