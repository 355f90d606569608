//! Tools connect, and tools or ranks signal the step's ranks.

use crate::channel::{note_protocol, send};
use crate::pmix::info::{self, Directives, Entry};
use crate::pmix::server::{Server, with_server};
use crate::pmix::{namespace, tickets::Callback};
use crate::sys;
use fenceline_common::Request;
use fenceline_common::channel::{ClientEvent, Notice, Protocol};
use fenceline_common::step::{Rank, RankSet};
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicU64, Ordering};

/// With these a job only says what it would put up with. Fenceline neither preempts nor checkpoints.
const OFFERS: [&CStr; 2] = [sys::PMIX_JOB_CTRL_PREEMPTIBLE, sys::PMIX_JOB_CTRL_CHECKPOINT_METHOD];

/// The acceptor has admitted the tool. One without a name is given one.
pub unsafe extern "C" fn connected(
    info: *mut sys::pmix_info_t,
    info_count: usize,
    callback: sys::pmix_tool_connection_cbfunc_t,
    context: *mut c_void,
) {
    static TOOLS_NAMED: AtomicU64 = AtomicU64::new(0);
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let entries = unsafe { Directives::new(info, info_count) };
        // libpmix's own entries come after those that the tool has sent.
        let last = |key| entries.iter().filter(|entry| entry.key() == key).last();
        let mut name = match last(sys::PMIX_NSPACE).and_then(|entry| entry.text()) {
            Some(given) => {
                let rank = last(sys::PMIX_RANK).and_then(|entry| entry.number());
                namespace::proc(&given.to_string_lossy(), rank.unwrap_or(0) as u32)
            }
            None => {
                let (servers, number) =
                    (namespace::of_servers(&server.step), TOOLS_NAMED.fetch_add(1, Ordering::Relaxed));
                namespace::proc(&format!("{servers}-{}-tool-{number}", server.step.node), 0)
            }
        };
        let mut status = sys::PMIX_SUCCESS;
        match server.proc(&name) {
            None => {}
            // libpmix tells neither of a tool's finalize nor of its loss, so the task's exit is to be no fault.
            Some(proc)
                if proc.step == server.step.id
                    && server.step.layout.node_of(proc.rank) == Some(server.step.node) =>
            {
                note_protocol(Protocol::Pmix);
                send(Notice::Client(proc.rank, ClientEvent::Connected));
                send(Notice::Client(proc.rank, ClientEvent::Finalized));
                server.save_at_first_commit(proc.rank);
            }
            Some(_) => status = sys::PMIX_ERR_BAD_PARAM,
        }
        if let Some(callback) = callback {
            // SAFETY: this is the upcall's own callback and context, and libpmix copies the name.
            unsafe { callback(status, &mut name, context) };
        }
    })
}

/// If this upcall exists, libpmix itself removes the files that a rank names for clean-up, as Open MPI does
/// with its shared memory. Only other requests come here.
pub unsafe extern "C" fn control_job(
    _: *const sys::pmix_proc_t,
    targets: *const sys::pmix_proc_t,
    target_count: usize,
    info: *const sys::pmix_info_t,
    info_count: usize,
    callback: sys::pmix_info_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (targets, directives) =
            unsafe { (info::slice(targets, target_count), Directives::new(info, info_count)) };
        let Some(signal) = signal_in(directives) else {
            let is_offer = |entry: Entry<'_>| OFFERS.contains(&entry.key()) && !entry.is_required();
            let has_only_offers = info_count > 0 && directives.iter().all(is_offer);
            return if has_only_offers { sys::PMIX_OPERATION_SUCCEEDED } else { sys::PMIX_ERR_NOT_SUPPORTED };
        };
        match (i32::try_from(signal), own_ranks(server, targets)) {
            (Ok(signal), Some(ranks)) if (1..=libc::SIGRTMAX()).contains(&signal) => {
                server.request(Callback::Done(callback), context, Request::Signal { ranks, signal })
            }
            _ => sys::PMIX_ERR_BAD_PARAM,
        }
    })
}

fn signal_in(directives: Directives<'_>) -> Option<i64> {
    let by_flag = [
        (sys::PMIX_JOB_CTRL_KILL, libc::SIGKILL),
        (sys::PMIX_JOB_CTRL_TERMINATE, libc::SIGTERM),
        (sys::PMIX_JOB_CTRL_PAUSE, libc::SIGSTOP),
        (sys::PMIX_JOB_CTRL_RESUME, libc::SIGCONT),
    ];
    let flagged = by_flag.into_iter().find(|(key, _)| directives.flag(key));
    flagged.map(|(_, signal)| signal.into()).or(directives.number(sys::PMIX_JOB_CTRL_SIGNAL))
}

/// `None` if a target is no rank of this step. Without targets, all its ranks are meant.
fn own_ranks(server: &Server, targets: &[sys::pmix_proc_t]) -> Option<RankSet> {
    let size = server.step.layout.size();
    let range = |(step, rank): (_, Option<Rank>)| match rank {
        _ if step != server.step.id => None,
        None => Some((0, size)),
        Some(rank) => (rank.0 < size).then(|| (rank.0, rank.0 + 1)),
    };
    server.proc_list(targets)?.0.into_iter().map(range).collect::<Option<Vec<_>>>().map(RankSet::from)
}
