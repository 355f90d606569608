//! Ranks come, go and abort.

use super::{Callback, guard};
use crate::engine::{Input, RankEvent, Request};
use crate::pmix::{info, info::Directives, namespace, sys};
use std::{
    ffi::{c_char, c_int, c_void},
    ptr,
};

/// # Safety
/// `proc` is null or valid.
unsafe fn note(proc: *const sys::pmix_proc_t, event: RankEvent) -> sys::pmix_status_t {
    guard(|host| {
        // SAFETY: by the caller's promise.
        if let Some(rank) = unsafe { host.own_rank(proc) } {
            (host.tell)(Input::Rank(rank, event));
            if event == RankEvent::Connected {
                host.single_file.as_ref().inspect(|file| file.rank_connected());
                host.sockets.set(rank, host.front_door.get().and_then(|door| door.hand_over(rank)));
            } else {
                host.sockets.set(rank, None);
            }
        }
        sys::PMIX_OPERATION_SUCCEEDED
    })
}

pub unsafe extern "C" fn connected(
    proc: *const sys::pmix_proc_t,
    _: *mut c_void,
    _: sys::pmix_op_cbfunc_t,
    _: *mut c_void,
) -> sys::pmix_status_t {
    // SAFETY: libpmix's arguments are valid during the call.
    unsafe { note(proc, RankEvent::Connected) }
}

pub unsafe extern "C" fn finalized(
    proc: *const sys::pmix_proc_t,
    _: *mut c_void,
    _: sys::pmix_op_cbfunc_t,
    _: *mut c_void,
) -> sys::pmix_status_t {
    // SAFETY: libpmix's arguments are valid during the call.
    unsafe { note(proc, RankEvent::Finalized) }
}

/// The handler for `PMIX_ERR_LOST_CONNECTION`. One event may gather several ranks.
pub unsafe extern "C" fn lost_connection(
    _: usize,
    _: sys::pmix_status_t,
    source: *const sys::pmix_proc_t,
    info: *mut sys::pmix_info_t,
    info_count: usize,
    _: *mut sys::pmix_info_t,
    _: usize,
    done: sys::pmix_event_notification_cbfunc_fn_t,
    context: *mut c_void,
) {
    // SAFETY: libpmix's arguments are valid during the call.
    unsafe {
        note(source, RankEvent::Disconnected);
        for others in Directives::new(info, info_count).iter().filter(|entry| entry.key() == sys::PMIX_PROCID)
        {
            others.procs().iter().for_each(|proc| _ = note(proc, RankEvent::Disconnected));
        }
        done.inspect(|done| {
            done(sys::PMIX_EVENT_ACTION_COMPLETE, ptr::null_mut(), 0, None, ptr::null_mut(), context)
        });
    }
}

/// Ends the whole step, whichever processes the rank lists.
pub unsafe extern "C" fn abort(
    proc: *const sys::pmix_proc_t,
    _: *mut c_void,
    status: c_int,
    message: *const c_char,
    _: *mut sys::pmix_proc_t,
    _: usize,
    callback: sys::pmix_op_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    guard(|host| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (rank, message) =
            unsafe { (host.own_rank(proc), info::c_str(message).to_string_lossy().into_owned()) };
        let Some(rank) = rank else { return sys::PMIX_ERR_BAD_PARAM };
        host.request(Callback::Op(callback), context, Request::Abort { rank, status, message })
    })
}

/// Without this slot libpmix admits any local process that brings a name of its own.
pub unsafe extern "C" fn refuse_tool(
    _: *mut sys::pmix_info_t,
    _: usize,
    callback: sys::pmix_tool_connection_cbfunc_t,
    context: *mut c_void,
) {
    let mut nobody = namespace::proc("", sys::RANK_UNDEF);
    // SAFETY: this is the upcall's own callback and context, and libpmix copies the name.
    callback.inspect(|callback| unsafe { callback(sys::PMIX_ERR_NOT_SUPPORTED, &mut nobody, context) });
}
