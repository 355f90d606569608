//! Fence, connect and disconnect.

use crate::pmix::server::{Server, with_server};
use crate::pmix::tickets::{Callback, CallbackData};
use crate::pmix::workarounds::timers::{self, Lifetime};
use crate::pmix::workarounds::{fence_errors, relative_ranks, unreported_loss};
use crate::pmix::{callbacks::answer_modex, info, info::Directives};
use crate::sys;
use bytes::Bytes;
use fenceline_common::step::{Failure, Kind, ProcList, limits};
use fenceline_common::{Collective, Request};
use std::ffi::{CStr, c_char, c_void};

const KNOWN: &[&CStr] = &[
    sys::PMIX_COLLECT_DATA,
    sys::PMIX_COLLECT_GENERATED_JOB_INFO,
    sys::PMIX_SORTED_PROC_ARRAY,
    sys::PMIX_LOCAL_COLLECTIVE_STATUS,
];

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

impl Server {
    /// libpmix has the data of its own ranks already, and would only store a second copy.
    fn reaches_other_servers(&self, procs: &ProcList) -> bool {
        self.step.layout.nodes().len() > 1 || procs.steps().any(|step| step != self.step.id)
    }

    /// Builds the request for any collective, without its data. `known` lists the directives that this kind of
    /// collective understands, beyond those that all do.
    pub(super) fn collective(
        &self,
        kind: Kind,
        procs: &[sys::pmix_proc_t],
        directives: Directives<'_>,
        known: &[&CStr],
    ) -> (Collective, Lifetime) {
        let procs = self.proc_list(procs);
        let unsupported =
            directives.require_more_than(KNOWN.iter().chain(known)).then_some(Failure::Unsupported);
        let refusal = unsupported.or(procs.is_none().then_some(Failure::ForeignNamespace));
        let procs = procs.unwrap_or_else(|| ProcList::all(self.step.id));
        let statuses = directives.iter().filter(|entry| entry.key() == sys::PMIX_LOCAL_COLLECTIVE_STATUS);
        let lost_member = statuses.filter_map(|entry| entry.number()).any(|status| status != 0);
        let timeout = directives.timeout();
        if let Some(timeout) = timeout {
            timers::warn_of_endless_loop(self, &kind, &procs, timeout);
        }
        let lifetime = timers::lifetime(self, &kind, &procs, timeout, lost_member);
        let collective = Collective {
            timeout: timeout.map(|timeout| timers::engine_timeout(self.libpmix.version, &kind, timeout)),
            incomplete: lost_member || unreported_loss::has_dropped_member(self, &procs),
            refusal,
            kind,
            procs,
            data: Default::default(),
            collect: false,
            wants_context_id: false,
        };
        (collective, lifetime)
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
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (procs, directives) =
            unsafe { (info::slice(procs, proc_count), Directives::new(info, info_count)) };
        let blob = Blob(data, data_length);
        let collect = directives.flag(sys::PMIX_COLLECT_DATA);
        let (mut fence, lifetime) = server.collective(Kind::Fence, procs, directives, &[]);
        fence.collect = collect;
        if let Lifetime::Unknown = lifetime {
            server.request_without_answer(Request::Collective(fence));
            // The error is given during the upcall, before libpmix's timer can free the call. Where it is not
            // given, the step ends, or that timer gives every rank an error.
            if server.survives_losses && fence_errors::reach_all(server.libpmix.version) {
                answer_modex(callback, CallbackData(context), sys::PMIX_ERR_PROC_TERM_WO_SYNC, Bytes::new());
            }
            return sys::PMIX_SUCCESS;
        }
        if data_length as u64 > limits::COLLECTIVE_BYTES {
            fence.refusal = Some(Failure::TooLarge { bytes: data_length as u64 });
        } else if collect
            && server.reaches_other_servers(&fence.procs)
            && relative_ranks::can_share_data(server, &fence.procs)
        {
            // libpmix 6 passes a few bytes even for a fence that does not collect. No node needs those.
            fence.data = Bytes::from_owner(blob).into();
        }
        server.request(Callback::Modex(callback), context, Request::Collective(fence))
    })
}

/// # Safety
/// The arguments are an upcall's.
unsafe fn connect_or_disconnect(
    kind: Kind,
    (procs, proc_count): (*const sys::pmix_proc_t, usize),
    (info, info_count): (*const sys::pmix_info_t, usize),
    callback: sys::pmix_op_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: by the caller's promise.
        let (procs, directives) =
            unsafe { (info::slice(procs, proc_count), Directives::new(info, info_count)) };
        let (call, lifetime) = server.collective(kind, procs, directives, &[]);
        let call = Request::Collective(call);
        match lifetime {
            Lifetime::UntilAnswered => server.request(Callback::Op(callback), context, call),
            Lifetime::Until(at) => server.request(Callback::OpUntil(callback, at), context, call),
            // A later answer is unsafe. The step ends, or libpmix's timer gives every rank an error.
            Lifetime::Unknown => {
                server.request_without_answer(call);
                sys::PMIX_SUCCESS
            }
        }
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
    unsafe {
        connect_or_disconnect(Kind::Connect, (procs, proc_count), (info, info_count), callback, context)
    }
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
    unsafe {
        connect_or_disconnect(Kind::Disconnect, (procs, proc_count), (info, info_count), callback, context)
    }
}
