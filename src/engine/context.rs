//! What every part of the engine is given: the time, the timers, the outputs, and the facts that all need.

use super::diagnosis::wording::Wording;
use super::event::Event;
use super::io::{Config, Output};
use super::lifecycle::{losses::Losses, ranks::LocalRanks, state::Status};
use super::peers::{liveness::Liveness, tree::StepTree};
use super::steps::table::StepTable;
use super::timer::Timer;
use super::timer_queue::Timers;
use crate::collective::TreeView;
use crate::durations::{LONGEST_CHECK_INTERVAL, SHORTEST_CHECK_INTERVAL};
use crate::step::{Budget, Failure, Peer, Proc, ProcSet, Rank, RankSet, Settings, Signature, StepId, limits};
use crate::wire::{Broadcast, HeadMessage, Message, MissingNode, Optional, RankState, Report, Routed};
use fenceline_common::{Reply, Ticket, channel::Command};
use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

pub struct Context {
    pub me: Peer,
    pub now: Instant,
    pub settings: Arc<Settings>,
    pub timers: Timers<Timer>,
    /// For all that peers can make this node keep for collectives that its own ranks have not entered.
    pub early: Budget<{ limits::EARLY_BYTES }, { limits::EARLY_ROUNDS }>,

    // Any part can read these tables. The methods that change one are private to the part in whose folder it is.
    pub steps: StepTable,
    pub tree: StepTree,
    pub liveness: Liveness,
    pub ranks: LocalRanks,
    pub losses: Losses,
    pub status: Status,

    pub events: Vec<Event>,
    pub outputs: VecDeque<Output>,
    /// Messages from this node to itself.
    pub loopback: VecDeque<Message>,
    pub unanswered: BTreeSet<Ticket>,
    numbers_used: u64,
}

impl Context {
    pub fn new(config: Config, now: Instant) -> Self {
        let me = Peer { step: config.descriptor.id, node: config.node };
        let tree = Arc::new(TreeView::new(config.members, me).expect("a node is a member of its step"));
        Self {
            me,
            now,
            settings: config.settings,
            timers: Timers::default(),
            early: Budget::default(),
            ranks: LocalRanks::new(me.step, config.descriptor.layout.ranks_on(me.node)),
            tree: StepTree::new(tree.clone()),
            steps: StepTable::new(config.descriptor, config.shape, tree),
            liveness: Liveness::default(),
            losses: Losses::default(),
            status: Status::default(),
            events: Vec::new(),
            outputs: VecDeque::new(),
            loopback: VecDeque::new(),
            unanswered: BTreeSet::new(),
            numbers_used: 0,
        }
    }

    pub fn emit(&mut self, event: Event) {
        self.events.push(event);
    }

    pub fn report(&mut self, report: Report) {
        self.emit(Event::Report(report));
    }

    pub fn broadcast(&mut self, broadcast: Broadcast) {
        self.emit(Event::Broadcast(broadcast));
    }

    pub fn output(&mut self, output: Output) {
        self.outputs.push_back(output);
    }

    pub fn command(&mut self, command: Command) {
        self.output(Output::Command(command));
    }

    /// Only the first answer to a ticket counts.
    pub fn answer(&mut self, ticket: Ticket, result: Result<Reply, Failure>) {
        if self.unanswered.remove(&ticket) {
            if let Err(limit @ (Failure::TooManyRequests(_) | Failure::TooManyCalls(_))) = &result {
                self.report(Report::once(self.words().cause(limit)));
            }
            self.emit(Event::Answered(ticket, result));
        }
    }

    pub fn send(&mut self, to: Peer, message: Message) {
        if to == self.me {
            self.loopback.push_back(message);
        } else if !self.tree.is_dead(to) {
            self.output(Output::Send(to, message));
        }
    }

    /// Sends along the step's tree, so that rare traffic opens no link of its own.
    pub fn route(&mut self, to: Peer, message: Routed) {
        self.send(self.tree.next_hop(to), Message::Routed { from: self.me, to, hops: 0, message });
    }

    pub fn route_to_head(&mut self, message: Routed) {
        self.route(self.tree.head(), message);
    }

    /// To the parent in the step's tree, if there is one.
    pub fn send_up(&mut self, message: Optional) {
        if let Some(parent) = self.tree.parent() {
            self.send(parent, message.into());
        }
    }

    /// To the neighbours in the step's tree, but for the one that it came from.
    pub fn spread(&mut self, from: Peer, message: &Optional) {
        for neighbour in self.tree.neighbours().into_iter().filter(|&peer| peer != from) {
            self.send(neighbour, message.clone().into());
        }
    }

    /// From this step's head to another's, if the two have met.
    pub fn send_to_step(&mut self, step: StepId, message: HeadMessage) {
        if let Some(head) = self.steps.head_of(step) {
            self.send(head, Message::HeadMessage(message));
        }
    }

    pub fn send_to_other_steps(&mut self, message: &HeadMessage) {
        for step in self.steps.met() {
            self.send_to_step(step, message.clone());
        }
    }

    /// A reply that blames nobody. Silence would be taken for this node's fault.
    pub fn reply_to_probe(&mut self, to: Peer, signature: Signature, probe: u64) {
        self.send(to, Message::StallReply { signature, probe, stall: Default::default() });
    }

    /// For serials, round ids and request ids.
    pub fn next_number(&mut self) -> u64 {
        self.numbers_used += 1;
        self.numbers_used
    }

    pub fn words(&self) -> Wording<'_> {
        Wording(&self.steps)
    }

    pub fn proc(&self, rank: Rank) -> Proc {
        Proc { step: self.me.step, rank }
    }

    pub fn is_head(&self) -> bool {
        self.tree.head() == self.me
    }

    /// How long a wait lasts before it is reported or given up.
    pub fn patience(&self) -> Duration {
        self.settings.stall_report.map_or(self.settings.timeout, |stall| stall.min(self.settings.timeout))
    }

    /// How often a long wait is checked on: often enough to keep the report and the timeout near their times.
    pub fn check_interval(&self) -> Duration {
        (self.patience() / 4).clamp(SHORTEST_CHECK_INTERVAL, LONGEST_CHECK_INTERVAL)
    }

    pub fn next_check(&self) -> Instant {
        self.now + self.check_interval()
    }

    /// For how long the peer has left a ping unanswered.
    pub fn silence(&self, peer: Peer) -> Duration {
        self.liveness.silence(peer, self.now)
    }

    /// All that can be said of a member that does not answer.
    pub fn silent_member(&self, peer: Peer, set: &ProcSet) -> MissingNode {
        let has_started = self.liveness.has_heard(peer);
        let state = if has_started { RankState::Silent(self.silence(peer)) } else { RankState::NotStarted };
        MissingNode { peer, ranks: self.steps.members_on(peer, set), state, waits_in: Vec::new() }
    }

    /// A member of the set that the whole step knows to be lost.
    pub fn known_loss(&self, set: &ProcSet) -> Option<Failure> {
        let rank = self.losses.first_in(set).map(|(proc, loss)| Failure::RankLost(proc, loss));
        rank.or_else(|| self.lost_node_in(set).map(Failure::NodeLost))
    }

    pub fn lost_node_in(&self, set: &ProcSet) -> Option<Peer> {
        self.tree.dead().find(|&peer| !self.steps.members_on(peer, set).is_empty())
    }

    /// One live member node of each other step in the set. A broadcast stays within its step unless it is
    /// sent to these.
    pub fn hosts_in_other_steps(&self, set: &ProcSet) -> Vec<Peer> {
        let first_live_host = |(step, ranks): &(StepId, RankSet)| {
            let mut hosts = ranks.iter().map_while(|rank| self.steps.host_of(Proc { step: *step, rank }));
            hosts.find(|&host| !self.tree.is_dead(host))
        };
        set.parts().iter().filter(|(step, _)| *step != self.me.step).filter_map(first_live_host).collect()
    }
}
