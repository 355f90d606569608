//! The process table, gathered from the nodes when a rank asks for it.

use crate::durations::PROC_TABLE_TIME;
use crate::engine::{context::Context, timer::Timer};
use crate::step::{Peer, Rank};
use crate::wire::{RankState, Routed, TaskInfo};
use fenceline_common::{Reply, Ticket};
use std::collections::{BTreeMap, BTreeSet};

struct Query {
    ticket: Ticket,
    awaited: BTreeSet<Peer>,
    rows: BTreeMap<Rank, TaskInfo>,
}

#[derive(Default)]
pub struct ProcTables {
    queries: BTreeMap<u64, Query>,
}

impl ProcTables {
    pub fn is_idle(&self) -> bool {
        self.queries.is_empty()
    }

    pub fn query(&mut self, cx: &mut Context, ticket: Ticket, local_only: bool) {
        if local_only {
            return cx.answer(ticket, Ok(Reply::Tasks(local_rows(cx))));
        }
        let id = cx.next_number();
        let nodes = cx.steps.own().layout.nodes().map(|node| Peer { step: cx.me.step, node });
        let awaited: BTreeSet<_> = nodes.filter(|&peer| !cx.tree.is_dead(peer)).collect();
        for &peer in &awaited {
            cx.route(peer, Routed::ProcTable { id });
        }
        self.queries.insert(id, Query { ticket, awaited, rows: BTreeMap::new() });
        cx.timers.set(Timer::ProcTable(id), cx.now + PROC_TABLE_TIME);
    }

    pub fn send_rows(&self, cx: &mut Context, to: Peer, id: u64) {
        cx.route(to, Routed::ProcTableReply { id, tasks: local_rows(cx) });
    }

    pub fn take_rows(&mut self, cx: &mut Context, from: Peer, id: u64, rows: Vec<TaskInfo>) {
        let Some(query) = self.queries.get_mut(&id) else { return };
        if query.awaited.remove(&from) {
            query.rows.extend(rows.into_iter().map(|row| (row.rank, row)));
        }
        if query.awaited.is_empty() {
            self.close(cx, id);
        }
    }

    pub fn close(&mut self, cx: &mut Context, id: u64) {
        let Some(Query { ticket, mut rows, .. }) = self.queries.remove(&id) else { return };
        cx.timers.cancel(&Timer::ProcTable(id));
        let silent =
            |rank| TaskInfo { rank, pid: None, state: RankState::Silent(PROC_TABLE_TIME), command: None };
        let ranks = (0..cx.steps.own().layout.size()).map(Rank);
        let table = ranks.map(|rank| rows.remove(&rank).unwrap_or_else(|| silent(rank))).collect();
        cx.answer(ticket, Ok(Reply::Tasks(table)));
    }
}

fn local_rows(cx: &Context) -> Vec<TaskInfo> {
    let program = |rank| {
        let app = cx.steps.own().layout.apps().iter().find(|app| app.ranks.contains(rank))?;
        app.command.as_deref()?.split(' ').next().map(String::from)
    };
    let row = |(rank, state)| TaskInfo { rank, pid: cx.ranks.pid(rank), state, command: program(rank) };
    cx.ranks.states().map(row).collect()
}
