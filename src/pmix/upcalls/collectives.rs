//! Fence, connect and disconnect.

use super::{Callback, Host, guard};
use crate::engine::{Collective, Request};
use crate::pmix::{info, info::Directives, sys};
use crate::step::{Failure, Kind, Proc, ProcList};
use bytes::Bytes;
use std::{
    ffi::{CStr, c_char, c_void},
    sync::PoisonError,
    time::{Duration, Instant},
};

const KNOWN: &[&CStr] = &[
    sys::PMIX_COLLECT_DATA,
    sys::PMIX_COLLECT_GENERATED_JOB_INFO,
    sys::PMIX_SORTED_PROC_ARRAY,
    sys::PMIX_LOCAL_COLLECTIVE_STATUS,
];

/// Time to withdraw from a round before libpmix's own timer fires.
const HEAD_START: Duration = Duration::from_millis(300);

/// A node's data, which libpmix leaves for its host to free.
struct Blob(*mut c_char, usize);

// SAFETY: nothing else refers to the memory.
unsafe impl Send for Blob {}

impl AsRef<[u8]> for Blob {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: libpmix gave the length with the pointer.
        unsafe { info::slice(self.0.cast(), self.1) }
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        // SAFETY: it is null or from `malloc`.
        unsafe { libc::free(self.0.cast()) }
    }
}

impl Host {
    /// Where libpmix would give one step's data to another's ranks, direct modex does the work instead.
    pub(super) fn can_share_data(&self, procs: &ProcList) -> bool {
        self.libpmix.version.tells_namespaces_apart() || procs.steps().all(|step| step == self.step.card.id)
    }

    pub(super) fn collective(
        &self,
        kind: Kind,
        procs: &[sys::pmix_proc_t],
        directives: Directives<'_>,
        known: &[&CStr],
    ) -> Collective {
        let procs = self.proc_list(procs);
        let unsupported =
            directives.require_more_than(KNOWN.iter().chain(known)).then_some(Failure::Unsupported);
        let refusal = unsupported.or(procs.is_none().then_some(Failure::ForeignNamespace));
        let head_start =
            if self.libpmix.version.times_out_by_itself(&kind) { HEAD_START } else { Duration::ZERO };
        let statuses = directives.iter().filter(|entry| entry.key() == sys::PMIX_LOCAL_COLLECTIVE_STATUS);
        let (step, gave_up) =
            (self.step.card.id, statuses.filter_map(|entry| entry.number()).any(|status| status != 0));
        let procs = procs.unwrap_or_else(|| ProcList::all(step));
        let has_neighbours = self.step.local_ranks().len() > 1;
        let incomplete =
            gave_up || (has_neighbours && self.sockets.any_dropped(|rank| procs.names(Proc { step, rank })));
        Collective {
            refusal,
            kind,
            procs,
            data: Bytes::new(),
            collect: false,
            wants_context_id: false,
            timeout: directives.timeout().map(|timeout| timeout - head_start),
            incomplete,
        }
    }
}

pub unsafe extern "C" fn fence(
    procs: *const sys::pmix_proc_t,
    proc_count: usize,
    info: *const sys::pmix_info_t,
    info_count: usize,
    data: *mut c_char,
    data_length: usize,
    callback: sys::pmix_modex_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    guard(|host| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (procs, directives) =
            unsafe { (info::slice(procs, proc_count), Directives::new(info, info_count)) };
        let (blob, collect) = (Blob(data, data_length), directives.flag(sys::PMIX_COLLECT_DATA));
        let mut fence = Collective { collect, ..host.collective(Kind::Fence, procs, directives, &[]) };
        let mut callback_with_data = Callback::Modex(callback);
        // Version 6 sends a flag even when it does not collect; nobody needs it.
        if collect && host.can_share_data(&fence.procs) {
            let subset = Some(&fence.procs).filter(|procs| !procs.is_all(host.step.card.id));
            let (news, receipt) = host.repeats().trim(host.libpmix, &Bytes::from_owner(blob), subset);
            let nodes =
                subset.map_or(usize::MAX, |procs| procs.0.len()).min(host.step.card.layout.nodes().len());
            host.heap.lock().unwrap_or_else(PoisonError::into_inner).expect(news.len() * nodes);
            (fence.data, callback_with_data) = (news, Callback::Collecting(callback, receipt));
        }
        host.request(callback_with_data, context, Request::Collective(fence))
    })
}

/// # Safety
/// The arguments are an upcall's.
unsafe fn meet(
    kind: Kind,
    (procs, proc_count): (*const sys::pmix_proc_t, usize),
    (info, info_count): (*const sys::pmix_info_t, usize),
    callback: sys::pmix_op_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    guard(|host| {
        // SAFETY: by the caller's promise.
        let (procs, directives) =
            unsafe { (info::slice(procs, proc_count), Directives::new(info, info_count)) };
        let freed_at = directives
            .timeout()
            .filter(|_| host.libpmix.version.times_out_by_itself(&kind))
            .map(|timeout| Instant::now() + timeout);
        let callback =
            freed_at.map_or(Callback::Op(callback), |at| Callback::OpUntil(callback, at - HEAD_START / 10));
        host.request(callback, context, Request::Collective(host.collective(kind, procs, directives, &[])))
    })
}

pub unsafe extern "C" fn connect(
    procs: *const sys::pmix_proc_t,
    proc_count: usize,
    info: *const sys::pmix_info_t,
    info_count: usize,
    callback: sys::pmix_op_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    // SAFETY: this is an upcall.
    unsafe { meet(Kind::Connect, (procs, proc_count), (info, info_count), callback, context) }
}

pub unsafe extern "C" fn disconnect(
    procs: *const sys::pmix_proc_t,
    proc_count: usize,
    info: *const sys::pmix_info_t,
    info_count: usize,
    callback: sys::pmix_op_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    // SAFETY: this is an upcall.
    unsafe { meet(Kind::Disconnect, (procs, proc_count), (info, info_count), callback, context) }
}
