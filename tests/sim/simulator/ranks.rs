//! Plays a node's ranks and its libpmix.

use super::history::{Call, KEY, contribution, rank_data};
use super::{Cluster, Event, Fence, NodeEvent, Op, STEP};
use bytes::Bytes;
use fenceline::engine::{Collective, Input, RankEvent, Reply, Request, Ticket};
use fenceline::step::{Exit, Failure, Kind, NodeId, Proc, ProcList, Rank};
use std::collections::{BTreeSet, VecDeque};

pub struct Ranks {
    program: VecDeque<Op>,
    alive: Vec<Rank>,
    committed: Vec<Rank>,
    version: u32,
    open_calls: BTreeSet<usize>,
    blocked_in: Option<usize>,
    pausing: bool,
    /// Reads that wait for a rank's first commit.
    reads: Vec<(u64, Rank)>,
}

impl Ranks {
    pub fn new(ranks: &[Rank], program: &[Op]) -> Self {
        Self {
            program: program.iter().cloned().collect(),
            alive: ranks.to_vec(),
            committed: Vec::new(),
            version: 0,
            open_calls: BTreeSet::new(),
            blocked_in: None,
            pausing: false,
            reads: Vec::new(),
        }
    }
}

impl Cluster {
    fn ranks(&mut self, node: NodeId) -> &mut Ranks {
        &mut self.nodes[node.index()].ranks
    }

    pub(super) fn wake(&mut self, node: NodeId) {
        self.ranks(node).pausing = false;
        self.run_program(node);
    }

    fn run_program(&mut self, node: NodeId) {
        loop {
            let ranks = self.ranks(node);
            if ranks.alive.is_empty() || ranks.pausing || ranks.blocked_in.is_some() {
                return;
            }
            match ranks.program.pop_front() {
                Some(Op::Connect) => self.connect(node),
                Some(Op::Pause(time)) => {
                    ranks.pausing = true;
                    self.agenda.after(time, Event::Node(node, NodeEvent::Wake));
                }
                Some(op) => self.call(node, op),
                None if ranks.open_calls.is_empty() => {
                    for rank in ranks.committed.clone() {
                        self.give(node, Input::Rank(rank, RankEvent::Finalized));
                    }
                    self.end_tasks(node, Exit::Code(0));
                }
                None => return,
            }
        }
    }

    fn connect(&mut self, node: NodeId) {
        let ranks = self.ranks(node);
        ranks.committed = ranks.alive.clone();
        for rank in ranks.alive.clone() {
            self.give(node, Input::Rank(rank, RankEvent::Connected));
        }
        for (id, rank) in std::mem::take(&mut self.ranks(node).reads) {
            self.read_local(node, id, rank, false);
        }
    }

    fn call(&mut self, node: NodeId, op: Op) {
        let (ticket, everyone) = (self.history.calls.len(), self.plan.everyone());
        let ranks = self.ranks(node);
        let (request, blocking) = match &op {
            Op::Fence(fence) if !ranks.alive.iter().any(|&rank| fence.ranks.contains(rank)) => return,
            Op::Fence(fence) => {
                ranks.version += 1;
                // Nodes spell the whole step in both ways, and must still meet.
                let wildcard = fence.ranks == everyone && node.0 != 1;
                let collective = Collective {
                    kind: Kind::Fence,
                    procs: if wildcard {
                        ProcList::all(STEP)
                    } else {
                        ProcList::listed(STEP, fence.ranks.iter())
                    },
                    data: contribution(ticket, fence.bytes),
                    collect: fence.collect,
                    wants_context_id: false,
                    timeout: fence.timeout,
                    incomplete: false,
                    refusal: None,
                };
                (Request::Collective(collective), fence.blocking)
            }
            &Op::Get { rank, refresh } => {
                let (proc, packed_key) = (Proc { step: STEP, rank }, Some(Bytes::from_static(KEY)));
                (Request::Fetch { proc, packed_key, refresh, timeout: None }, true)
            }
            Op::Connect | Op::Pause(_) => unreachable!("{op:?} makes no upcall"),
        };
        ranks.open_calls.insert(ticket);
        if blocking {
            ranks.blocked_in = Some(ticket);
        }
        let version = ranks.version;
        self.history.calls.push(Call { node, op, made_at: self.agenda.now(), version, answers: Vec::new() });
        self.give(node, Input::Request(Ticket(ticket as u64), request));
    }

    pub(super) fn answer(&mut self, node: NodeId, ticket: Ticket, result: Result<Reply, Failure>) {
        self.history.calls[ticket.0 as usize].answers.push((self.agenda.now(), result));
        self.agenda.at(self.agenda.now(), Event::Node(node, NodeEvent::Returned(ticket.0 as usize)));
    }

    pub(super) fn returned(&mut self, node: NodeId, ticket: usize) {
        let ranks = self.ranks(node);
        ranks.open_calls.remove(&ticket);
        ranks.blocked_in.take_if(|blocking| *blocking == ticket);
        let call = &self.history.calls[ticket];
        if let (Op::Fence(fence), Some(Failure::Timeout)) = (&call.op, call.failure()) {
            let retry = Fence { timeout: fence.timeout.map(|timeout| timeout * 2), ..fence.clone() };
            self.call(node, Op::Fence(retry));
        }
        self.run_program(node);
    }

    pub(super) fn read_local(&mut self, node: NodeId, id: u64, rank: Rank, last_chance: bool) {
        let ranks = self.ranks(node);
        let data = ranks.committed.contains(&rank).then(|| rank_data(rank, ranks.version));
        if data.is_some() || last_chance {
            self.give_soon(node, Input::LocalData { id, data });
        } else {
            ranks.reads.push((id, rank));
        }
    }

    pub(super) fn end_task(&mut self, node: NodeId, rank: Rank, exit: Exit) {
        let alive = &mut self.ranks(node).alive;
        let Some(position) = alive.iter().position(|&alive| alive == rank) else { return };
        alive.remove(position);
        let was_last = alive.is_empty();
        self.give(node, Input::Rank(rank, RankEvent::Exited(exit)));
        if was_last {
            self.give(node, Input::TasksEnded);
        }
    }

    pub(super) fn end_tasks(&mut self, node: NodeId, exit: Exit) {
        for rank in self.ranks(node).alive.clone() {
            self.end_task(node, rank, exit);
        }
    }
}
