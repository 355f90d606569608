//! Queries. A new key goes in [`OFFERED`] and in `value_for`, and in `advance_query` if slurmstepd must be asked.

use crate::pmix::info::{self, Directives, Infos, Value};
use crate::pmix::server::{Server, with_server};
use crate::pmix::tickets::{Callback, CallbackData, PendingQuery, QueryKey};
use crate::pmix::{callbacks::answer_infos, describe::pset_name, namespace, workarounds::unknown_nodes};
use crate::sys;
use fenceline_common::step::{Exit, Layout, Loss, Rank, StepId};
use fenceline_common::{RankState, TaskInfo};
use fenceline_common::{Reply, Request};
use std::{
    collections::{HashSet, VecDeque},
    ffi::{CStr, CString, c_void},
};

/// From 5.0.7, libpmix passes `PMIx_Resolve_nodes` and `PMIx_Resolve_peers` on as these queries.
const RESOLVE_NODES: &CStr = c"pmix.qry.node";
const RESOLVE_PEERS: &CStr = c"pmix.qry.peers";
const QUALIFIERS: &[&CStr] = &[
    sys::PMIX_QUERY_REFRESH_CACHE,
    sys::PMIX_NSPACE,
    sys::PMIX_PSET_NAME,
    sys::PMIX_HOSTNAME,
    sys::PMIX_PROCID,
    sys::PMIX_RANK,
    sys::PMIX_USERID,
    sys::PMIX_GRPID,
];
const OFFERED: [&CStr; 12] = [
    sys::PMIX_QUERY_SUPPORTED_KEYS,
    sys::PMIX_QUERY_NAMESPACES,
    sys::PMIX_QUERY_NAMESPACE_INFO,
    sys::PMIX_JOB_SIZE,
    sys::PMIX_QUERY_NUM_PSETS,
    sys::PMIX_QUERY_PSET_NAMES,
    sys::PMIX_QUERY_PSET_MEMBERSHIP,
    sys::PMIX_QUERY_PROC_TABLE,
    sys::PMIX_QUERY_LOCAL_PROC_TABLE,
    sys::PMIX_TIME_REMAINING,
    RESOLVE_NODES,
    RESOLVE_PEERS,
];

pub unsafe extern "C" fn query(
    _: *mut sys::pmix_proc_t,
    queries: *mut sys::pmix_query_t,
    count: usize,
    callback: sys::pmix_info_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        let mut pending =
            PendingQuery { callback, unanswered: VecDeque::new(), answered: Vec::new(), asked: 0 };
        // SAFETY: libpmix's arguments are valid during the call.
        for query in unsafe { info::slice(queries, count) } {
            // SAFETY: as above.
            let (keys, qualifiers) =
                unsafe { (info::c_strs(query.keys), Directives::new(query.qualifiers, query.nqual)) };
            if qualifiers.require_more_than(QUALIFIERS) {
                return sys::PMIX_ERR_NOT_SUPPORTED;
            }
            let text_of = |key| qualifiers.get(key).and_then(|entry| entry.text());
            let about_another_step = text_of(sys::PMIX_NSPACE)
                .is_some_and(|name| name.to_bytes() != server.step.namespace.as_bytes());
            let is_table =
                |key: &CStr| key == sys::PMIX_QUERY_PROC_TABLE || key == sys::PMIX_QUERY_LOCAL_PROC_TABLE;
            pending.asked += keys.len();
            let offered = keys
                .into_iter()
                .filter(|key| OFFERED.contains(key) && !(about_another_step && is_table(key)));
            pending.unanswered.extend(offered.map(|key| QueryKey {
                key: key.into(),
                pset: text_of(sys::PMIX_PSET_NAME).map(CString::from),
                namespace: text_of(sys::PMIX_NSPACE).filter(|name| !name.is_empty()).map(CString::from),
                node: text_of(sys::PMIX_HOSTNAME).map(CString::from),
            }));
        }
        if pending.unanswered.is_empty() {
            return sys::PMIX_ERR_NOT_SUPPORTED;
        }
        server.advance_query(pending, CallbackData(context));
        sys::PMIX_SUCCESS
    })
}

impl Server {
    pub fn continue_query(
        &'static self,
        mut pending: PendingQuery,
        context: CallbackData,
        reply: Option<Reply>,
    ) {
        pending.answered.extend(pending.unanswered.pop_front().map(|query_key| (query_key, reply)));
        self.advance_query(pending, context);
    }

    /// Asks slurmstepd about the next key that needs it, one at a time. When none is left, answers libpmix.
    fn advance_query(&'static self, mut pending: PendingQuery, context: CallbackData) {
        while let Some(query_key) = pending.unanswered.front() {
            let request = match &*query_key.key {
                key if key == sys::PMIX_QUERY_NAMESPACES => Some(Request::Namespaces),
                key if key == sys::PMIX_QUERY_PROC_TABLE => Some(Request::Tasks { local_only: false }),
                key if key == sys::PMIX_QUERY_LOCAL_PROC_TABLE => Some(Request::Tasks { local_only: true }),
                key if key == sys::PMIX_TIME_REMAINING => Some(Request::TimeLeft),
                key if key == RESOLVE_NODES || key == RESOLVE_PEERS => {
                    self.unknown_step_in(query_key).map(Request::FindStep)
                }
                _ => None,
            };
            let Some(request) = request else {
                pending.answered.extend(pending.unanswered.pop_front().map(|query_key| (query_key, None)));
                continue;
            };
            self.request(Callback::Query(pending), context.0, request);
            return;
        }
        self.on_progress_thread(move |_| {
            let mut results = Infos::default();
            let resolves_nodes = matches!(&pending.answered[..], [(only, _)] if *only.key == *RESOLVE_NODES);
            for (query_key, reply) in pending.answered {
                if let Some(value) = self.value_for(&query_key, reply) {
                    results.add(&query_key.key, value);
                }
            }
            let status = match results.entries().len() {
                0 if resolves_nodes && pending.asked == 1 => unknown_nodes::status(self.libpmix.version),
                0 => sys::PMIX_ERR_NOT_FOUND,
                found if found < pending.asked => sys::PMIX_QUERY_PARTIAL_SUCCESS,
                _ => sys::PMIX_SUCCESS,
            };
            answer_infos(pending.callback, context, status, results);
        });
    }

    fn value_for(&self, query_key: &QueryKey, reply: Option<Reply>) -> Option<Value> {
        let (step, key) = (&self.step, &*query_key.key);
        let apps = step.layout.apps();
        Some(match reply {
            Some(Reply::Namespaces(names)) => Value::Text(names.join(",")),
            Some(Reply::Tasks(tasks)) => Value::Tasks(tasks.iter().map(|task| self.task_row(task)).collect()),
            Some(Reply::TimeLeft(left)) => Value::U32(left.as_secs().try_into().unwrap_or(u32::MAX)),
            _ if key == sys::PMIX_QUERY_SUPPORTED_KEYS => {
                Value::Text(OFFERED.map(CStr::to_string_lossy).join(","))
            }
            _ if key == sys::PMIX_QUERY_NAMESPACE_INFO => {
                let mut steps = Infos::default();
                self.for_each_step(query_key, |name, layout| {
                    let command =
                        layout.apps().iter().find_map(|app| app.command.clone()).unwrap_or_default();
                    let about = Infos::default()
                        .with(sys::PMIX_NSPACE, Value::Text(name.into()))
                        .with(sys::PMIX_CMD_LINE, Value::Text(command));
                    steps.add(sys::PMIX_JOB_INFO_ARRAY, Value::Infos(about));
                });
                Value::Infos(steps)
            }
            _ if key == sys::PMIX_JOB_SIZE => {
                let mut size = None;
                self.for_each_step(query_key, |_, layout| _ = size.get_or_insert(layout.size()));
                Value::U32(size?)
            }
            _ if key == sys::PMIX_QUERY_NUM_PSETS => Value::Size(apps.len()),
            _ if key == sys::PMIX_QUERY_PSET_NAMES => {
                Value::Text((0..apps.len()).map(pset_name).collect::<Vec<_>>().join(","))
            }
            _ if key == sys::PMIX_QUERY_PSET_MEMBERSHIP => {
                let number = (0..apps.len()).find(|&number| {
                    query_key
                        .pset
                        .as_ref()
                        .is_some_and(|name| name.to_bytes() == pset_name(number).as_bytes())
                })?;
                Value::Procs(
                    apps[number].ranks.iter().map(|rank| namespace::proc(&step.namespace, rank.0)).collect(),
                )
            }
            _ if key == RESOLVE_NODES => Value::Text(self.nodes_of(query_key)?),
            _ if key == RESOLVE_PEERS => Value::Procs(self.peers_of(query_key)?),
            _ => return None,
        })
    }

    fn unknown_step_in(&self, query_key: &QueryKey) -> Option<StepId> {
        let step = namespace::step_of(self.step.job, query_key.namespace.as_ref()?)?;
        (step != self.step.id && !self.other_steps.lock().unwrap().contains_key(&step)).then_some(step)
    }

    /// Visits the step that a query names. A query that names none is about every step that this node knows.
    fn for_each_step(&self, query_key: &QueryKey, mut visit: impl FnMut(&str, &Layout)) {
        let others = self.other_steps.lock().unwrap();
        let others = others.values().map(|other| (&other.namespace, &other.layout));
        for (name, layout) in [(&self.step.namespace, &self.step.layout)].into_iter().chain(others) {
            if query_key.namespace.as_ref().is_none_or(|wanted| wanted.to_bytes() == name.as_bytes()) {
                visit(name, layout);
            }
        }
    }

    fn nodes_of(&self, query_key: &QueryKey) -> Option<String> {
        let (mut nodes, mut seen) = (Vec::new(), HashSet::new());
        self.for_each_step(query_key, |_, layout| {
            nodes.extend(layout.names().iter().filter(|&name| seen.insert(name.clone())).cloned());
        });
        (!nodes.is_empty()).then(|| nodes.join(","))
    }

    /// Without an answer libpmix looks in its own store, where it also finds a node by an alias.
    fn peers_of(&self, query_key: &QueryKey) -> Option<Vec<sys::pmix_proc_t>> {
        let wanted =
            query_key.node.as_ref().map_or(self.step.node_name().into(), |node| node.to_string_lossy());
        let mut peers = Vec::new();
        self.for_each_step(query_key, |name, layout| {
            if let Some(node) = layout.nodes().find(|&node| layout.name(node) == Some(&wanted)) {
                peers.extend(layout.ranks_on(node).iter().map(|rank| namespace::proc(name, rank.0)));
            }
        });
        (!peers.is_empty()).then_some(peers)
    }

    fn task_row(&self, task: &TaskInfo) -> info::TaskRow {
        let (layout, Rank(rank)) = (&self.step.layout, task.rank);
        let (state, exit) = match task.state {
            RankState::Connected => (sys::PMIX_PROC_STATE_CONNECTED, None),
            RankState::NotConnected | RankState::Finalized => (sys::PMIX_PROC_STATE_RUNNING, None),
            RankState::NotStarted | RankState::Silent(_) => (sys::PMIX_PROC_STATE_UNDEF, None),
            RankState::Exited(loss) => match (loss, loss.exit()) {
                (_, exit @ Some(Exit::Signal(_))) => (sys::PMIX_PROC_STATE_ABORTED_BY_SIG, exit),
                (Loss::Finished(_) | Loss::NeverConnected(_), exit) => {
                    (sys::PMIX_PROC_STATE_TERMINATED, exit)
                }
                (_, exit) => (sys::PMIX_PROC_STATE_TERM_WO_SYNC, exit),
            },
        };
        info::TaskRow {
            proc: namespace::proc(&self.step.namespace, rank),
            host: layout.node_of(task.rank).and_then(|node| layout.name(node)).unwrap_or_default().into(),
            program: task.command.clone().unwrap_or_default(),
            pid: task.pid.unwrap_or(0),
            exit_code: exit.map_or(0, Exit::code).into(),
            state: state as u8,
        }
    }
}
