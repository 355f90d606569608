//! The process table, gathered from the nodes when a rank asks for it.

use super::{Engine, Reply, Ticket, Timer};
use crate::step::{Peer, Rank};
use crate::wire::{RankState, Routed, TaskInfo};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// Ranks of nodes that have not answered by then are listed as silent.
const CENSUS_TIME: Duration = Duration::from_secs(5);

pub(super) struct ProcTable {
    ticket: Ticket,
    awaited: BTreeSet<Peer>,
    tasks: BTreeMap<Rank, TaskInfo>,
}

impl Engine {
    pub(super) fn start_census(&mut self, ticket: Ticket, local_only: bool) {
        if local_only {
            return self.answer(ticket, Ok(Reply::Tasks(self.local_tasks())));
        }
        let id = self.next_number();
        let nodes = self.world.own().layout.nodes().map(|node| Peer { step: self.me.step, node });
        let awaited: BTreeSet<_> = nodes.filter(|&peer| !self.routes.is_dead(peer)).collect();
        awaited.iter().for_each(|&peer| self.route(peer, Routed::ProcTable { id }));
        self.censuses.insert(id, ProcTable { ticket, awaited, tasks: BTreeMap::new() });
        self.timers.set(Timer::ProcTable(id), self.now + CENSUS_TIME);
    }

    pub(super) fn local_tasks(&self) -> Vec<TaskInfo> {
        let apps = self.world.own().layout.apps();
        let program = |rank| {
            apps.iter()
                .find(|app| app.ranks.contains(rank))?
                .command
                .as_deref()?
                .split(' ')
                .next()
                .map(String::from)
        };
        let describe =
            |state, rank| TaskInfo { rank, pid: self.ranks.pid(rank), state, command: program(rank) };
        let groups = self.ranks.by_state(self.world.everyone());
        let mut tasks: Vec<_> = groups
            .iter()
            .flat_map(|(state, ranks)| ranks.iter().map(|rank| describe(*state, rank)))
            .collect();
        tasks.sort_by_key(|task| task.rank);
        tasks
    }

    pub(super) fn census_reply(&mut self, from: Peer, id: u64, tasks: Vec<TaskInfo>) {
        let Some(census) = self.censuses.get_mut(&id) else { return };
        if census.awaited.remove(&from) {
            census.tasks.extend(tasks.into_iter().map(|task| (task.rank, task)));
        }
        if census.awaited.is_empty() {
            self.close_census(id);
        }
    }

    pub(super) fn close_census(&mut self, id: u64) {
        let Some(ProcTable { ticket, mut tasks, .. }) = self.censuses.remove(&id) else { return };
        self.timers.cancel(&Timer::ProcTable(id));
        let unknown =
            |rank| TaskInfo { rank, pid: None, state: RankState::Silent(CENSUS_TIME), command: None };
        let table = (0..self.world.own().layout.size())
            .map(Rank)
            .map(|rank| tasks.remove(&rank).unwrap_or_else(|| unknown(rank)));
        self.answer(ticket, Ok(Reply::Tasks(table.collect())));
    }
}
