//! A rank connects, finalizes, loses its connection or aborts.

use crate::pmix::server::with_server;
use crate::pmix::tickets::{Callback, CallbackData};
use crate::pmix::{info, info::Directives};
use crate::{channel::note_protocol, channel::send, rendezvous, sys};
use fenceline_common::Request;
use fenceline_common::channel::{ClientEvent, Notice, Protocol};
use std::{
    ffi::{c_char, c_int, c_void},
    ptr,
};

/// An abort's line shows only the start of its message.
const LONGEST_ABORT_MESSAGE: usize = 1 << 16;

pub unsafe extern "C" fn connected(
    proc: *const sys::pmix_proc_t,
    _: *mut c_void,
    _: sys::pmix_op_cbfunc_t,
    _: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        if let Some(rank) = unsafe { server.own_rank(proc) } {
            note_protocol(Protocol::Pmix);
            send(Notice::Client(rank, ClientEvent::Connected));
            server.clients.connected(rank);
            server.save_at_first_commit(rank);
        }
        sys::PMIX_OPERATION_SUCCEEDED
    })
}

/// The rank is answered once its data is saved, since its exit may end this process.
pub unsafe extern "C" fn finalized(
    proc: *const sys::pmix_proc_t,
    _: *mut c_void,
    callback: sys::pmix_op_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let Some(rank) = (unsafe { server.own_rank(proc) }) else { return sys::PMIX_OPERATION_SUCCEEDED };
        send(Notice::Client(rank, ClientEvent::Finalized));
        server.clients.disconnected(rank);
        if !server.clients.any_connected() {
            rendezvous::remove();
        }
        let context = CallbackData(context);
        server.save_finally(rank, move || server.answer_op(callback, context, sys::PMIX_SUCCESS));
        sys::PMIX_SUCCESS
    })
}

/// # Safety
/// `proc` is null or valid.
unsafe fn disconnected(proc: *const sys::pmix_proc_t) {
    with_server(|server| {
        // SAFETY: by the caller's promise.
        if let Some(rank) = unsafe { server.own_rank(proc) } {
            send(Notice::Client(rank, ClientEvent::Disconnected));
            server.clients.disconnected(rank);
            server.save_finally(rank, || {});
            if server.step.layout.size() == 1 {
                server.expect_another_client();
            }
        }
    })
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
        disconnected(source);
        for others in Directives::new(info, info_count).iter().filter(|entry| entry.key() == sys::PMIX_PROCID)
        {
            for proc in others.procs() {
                disconnected(proc);
            }
        }
        if let Some(done) = done {
            done(sys::PMIX_EVENT_ACTION_COMPLETE, ptr::null_mut(), 0, None, ptr::null_mut(), context);
        }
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
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (rank, message) = unsafe { (server.own_rank(proc), info::c_str(message).to_bytes()) };
        let message =
            String::from_utf8_lossy(&message[..message.len().min(LONGEST_ABORT_MESSAGE)]).into_owned();
        let Some(rank) = rank else { return sys::PMIX_ERR_BAD_PARAM };
        server.request(Callback::Op(callback), context, Request::Abort { rank, status, message })
    })
}
