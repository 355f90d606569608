//! Plays a node's ranks and its libpmix.

use super::history::{Call, KEY, contribution, rank_data};
use super::{Cluster, Event, Fence, NodeEvent, Op};
use bytes::Bytes;
use fenceline::engine::{Collective, Input, RankEvent, Reply, Request, Ticket};
use fenceline::step::{Exit, Failure, Kind, NodeId, Payload, ProcList, Rank};
use fenceline::wire::{EventBody, Lookup, Range};
use fenceline_common::parts::Parts;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

pub struct Ranks {
    program: VecDeque<Op>,
    alive: Vec<Rank>,
    committed: Vec<Rank>,
    version: u32,
    failed_groups: BTreeSet<Arc<str>>,
    open_calls: BTreeSet<usize>,
    blocked_in: Option<usize>,
    pausing: bool,
    /// Reads that wait for a rank's first commit.
    reads: Vec<(u64, Rank)>,
    /// Unlike the real server's, these never grow too old, so only collectives keep them fresh.
    pub(super) pushed: BTreeMap<Rank, Payload>,
    pub(super) parts: Parts,
}

impl Ranks {
    pub fn new(alive: Vec<Rank>, program: &[Op]) -> Self {
        Self {
            program: program.iter().cloned().collect(),
            alive,
            failed_groups: BTreeSet::new(),
            committed: Vec::new(),
            version: 0,
            open_calls: BTreeSet::new(),
            blocked_in: None,
            pausing: false,
            reads: Vec::new(),
            pushed: BTreeMap::new(),
            parts: Parts::default(),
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
                Some(Op::Wait) if ranks.open_calls.is_empty() => {}
                Some(Op::Wait) => return ranks.program.push_front(Op::Wait),
                Some(op) => self.call(node, op),
                None if ranks.open_calls.is_empty() => {
                    for rank in ranks.committed.clone() {
                        self.tell(node, rank, RankEvent::Finalized);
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
            self.tell(node, rank, RankEvent::Connected);
        }
        for (id, rank) in std::mem::take(&mut self.ranks(node).reads) {
            self.read_local(node, id, rank, false);
        }
    }

    fn tell(&mut self, node: NodeId, rank: Rank, event: RankEvent) {
        self.give(node, Input::Rank(self.plan.proc(rank).rank, event));
    }

    fn collective(&self, node: NodeId, ticket: usize, fence: &Fence) -> Collective {
        let procs = fence.ranks.iter().map(|rank| self.plan.proc(rank));
        // Nodes spell whole steps in both ways, and must still meet.
        let procs = if node.0 != 1 && fence.ranks == self.plan.everyone() {
            self.plan.steps().map(|step| (step, None)).collect()
        } else {
            procs.map(|proc| (proc.step, Some(proc.rank))).collect()
        };
        Collective {
            kind: fence.kind.clone(),
            procs: ProcList(procs),
            data: contribution(ticket, fence.bytes).into(),
            collect: fence.collect,
            wants_context_id: matches!(fence.kind, Kind::Construct(_)),
            timeout: fence.timeout,
            incomplete: false,
            refusal: None,
        }
    }

    fn request(&self, node: NodeId, rank: Rank, ticket: usize, op: &Op) -> Request {
        let (rank, text) = (self.plan.proc(rank).rank, |number: u32| Bytes::from(number.to_string()));
        match *op {
            Op::Fence(ref fence) => Request::Collective(self.collective(node, ticket, fence)),
            Op::Get { rank, refresh } => {
                let (proc, packed_key) = (self.plan.proc(rank), Some(Bytes::from_static(KEY)));
                Request::Fetch { proc, packed_key, refresh, timeout: None }
            }
            Op::Publish { key, range, persistence } => {
                Request::Publish { rank, pairs: vec![(text(key), text(ticket as u32))], range, persistence }
            }
            Op::Lookup { key, wait, timeout } => {
                let lookup =
                    Lookup { keys: vec![text(key)], range: Range::Job, wait_for: wait.into(), timeout };
                Request::Lookup { rank, lookup }
            }
            Op::Unpublish { key } => Request::Unpublish { rank, keys: vec![text(key)], range: None },
            Op::Notify { whole_job } => {
                let event = EventBody {
                    code: ticket as i32,
                    range: 0,
                    source: ("sim".into(), rank.0),
                    info: Bytes::new(),
                };
                Request::Notify { event, whole_job }
            }
            Op::ListTasks => Request::Tasks { local_only: false },
            Op::ListSteps => Request::Namespaces,
            Op::AskTimeLeft => Request::TimeLeft,
            Op::Log => Request::Log(Vec::new()),
            Op::Abort(status) => Request::Abort { rank, status, message: "giving up".into() },
            Op::Spawn(_) => Request::Spawn { rank, programs: Vec::new(), oversubscribe: false },
            Op::Connect | Op::Pause(_) | Op::Wait => unreachable!("{op:?} makes no upcall"),
        }
    }

    fn call(&mut self, node: NodeId, op: Op) {
        let ticket = self.history.calls.len();
        let ranks = self.ranks(node);
        let Some(&rank) = ranks.alive.first() else { return };
        let mut blocking = true;
        if let Op::Fence(fence) = &op {
            let never_made =
                matches!(&fence.kind, Kind::Destruct(name) if ranks.failed_groups.contains(name));
            if never_made || !ranks.alive.iter().any(|&rank| fence.ranks.contains(rank)) {
                return;
            }
            ranks.version += 1;
            blocking = fence.blocking;
        }
        let request = self.request(node, rank, ticket, &op);
        let ranks = self.ranks(node);
        ranks.open_calls.insert(ticket);
        if blocking {
            ranks.blocked_in = Some(ticket);
        }
        let version = ranks.version;
        let pushed = match op {
            Op::Get { rank, refresh } => ranks.pushed.remove(&rank).filter(|_| !refresh),
            _ => None,
        };
        self.history.calls.push(Call {
            node,
            rank,
            op,
            made_at: self.agenda.now(),
            version,
            answers: Vec::new(),
        });
        match pushed {
            Some(data) => self.answer(node, Ticket(ticket as u64), Ok(Reply::Data(data))),
            None => self.give(node, Input::Request(Ticket(ticket as u64), request)),
        }
    }

    pub(super) fn answer(&mut self, node: NodeId, ticket: Ticket, mut result: Result<Reply, Failure>) {
        self.ranks(node).parts.complete(ticket, &mut result);
        if matches!(result, Ok(Reply::Collective { .. })) {
            self.ranks(node).pushed.clear();
        }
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
        } else if let (Op::Fence(Fence { kind: Kind::Construct(name), .. }), Some(_)) =
            (&call.op, call.failure())
        {
            self.nodes[node.index()].ranks.failed_groups.insert(name.clone());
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
        self.tell(node, rank, RankEvent::Exited(exit));
        if was_last {
            self.history.tasks_ended.insert(node, self.agenda.now());
            self.give(node, Input::TasksEnded);
        }
    }

    pub(super) fn signal_tasks(&mut self, node: NodeId, exit: Exit) {
        for rank in self.ranks(node).alive.clone() {
            self.tell(node, rank, RankEvent::Signalled(exit));
            self.end_task(node, rank, exit);
        }
    }

    pub(super) fn end_tasks(&mut self, node: NodeId, exit: Exit) {
        for rank in self.ranks(node).alive.clone() {
            self.end_task(node, rank, exit);
        }
    }
}
