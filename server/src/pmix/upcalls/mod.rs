//! libpmix's calls into its host. Each copies its arguments, parks its callback under a ticket, tells
//! slurmstepd, and returns. They run on libpmix's thread, where no blocking PMIx call may be made.

pub mod clients;
mod collectives;
mod events;
mod groups;
pub mod modex;
mod names;
pub mod query;
mod spawn;

use super::tickets::Callback;
use super::{Server, namespace, sys};
use crate::channel::{tell, try_tell};
use fenceline_common::step::{Proc, ProcList, Rank};
use fenceline_common::{Request, channel::Notice, fault};
use std::{ffi::c_void, sync::OnceLock};

/// Upcalls carry no context, and a process has one server.
pub static SERVER: OnceLock<Server> = OnceLock::new();

/// libpmix copies the table at its own size, which has grown and will.
#[repr(C)]
pub struct Table {
    pub slots: sys::pmix_server_module_t,
    later_slots: [usize; 64],
}

/// libpmix answers `PMIX_ERR_NOT_SUPPORTED` for an empty slot.
pub fn table() -> Table {
    let slots = sys::pmix_server_module_t {
        client_connected: Some(clients::connected),
        client_finalized: Some(clients::finalized),
        abort: Some(clients::abort),
        tool_connected: Some(clients::refuse_tool),
        job_control: Some(clients::control_job),
        fence_nb: Some(collectives::fence),
        connect: Some(collectives::connect),
        disconnect: Some(collectives::disconnect),
        direct_modex: Some(modex::direct_modex),
        group: Some(groups::group),
        publish: Some(names::publish),
        lookup: Some(names::lookup),
        unpublish: Some(names::unpublish),
        notify_event: Some(events::notify),
        register_events: Some(events::register),
        log: Some(events::log),
        query: Some(query::query),
        spawn: Some(spawn::spawn),
        ..Default::default()
    };
    Table { slots, later_slots: [0; 64] }
}

/// Runs an upcall's body. A panic in it ends the process, and so never unwinds into C.
pub fn with_server<T>(body: impl FnOnce(&'static Server) -> T) -> T {
    body(SERVER.get().expect("it is set before libpmix starts"))
}

impl Server {
    fn request(&self, callback: Callback, context: *mut c_void, request: Request) -> sys::pmix_status_t {
        fault::panic_if_asked("upcall");
        let ticket = self.tickets.park(callback, context);
        let Err(error) = try_tell(Notice::Request(ticket, request)) else { return sys::PMIX_SUCCESS };
        self.tickets.take(ticket);
        tell(Notice::Warning(format!("a rank's call on {} fails: it makes {error}", self.step.node_name())));
        sys::PMIX_ERR_OUT_OF_RESOURCE
    }

    /// For a request whose answer libpmix does not wait for.
    fn request_without_answer(&self, request: Request) {
        tell(Notice::Request(self.tickets.unparked(), request));
    }

    /// `None` unless it is one rank of this job.
    fn proc(&self, proc: &sys::pmix_proc_t) -> Option<Proc> {
        let step = namespace::step_of(self.step.job, namespace::name_in(&proc.nspace))?;
        Some(Proc { step, rank: namespace::single_rank(proc.rank)? })
    }

    /// # Safety
    /// `proc` is null or valid.
    unsafe fn own_rank(&self, proc: *const sys::pmix_proc_t) -> Option<Rank> {
        // SAFETY: by the caller's promise.
        self.proc(unsafe { proc.as_ref() }?).filter(|proc| proc.step == self.step.id).map(|proc| proc.rank)
    }

    /// `None` if one of them is not of this job. An empty list is the whole step.
    fn proc_list(&self, procs: &[sys::pmix_proc_t]) -> Option<ProcList> {
        let mut list = if procs.is_empty() { ProcList::all(self.step.id) } else { ProcList::default() };
        for proc in procs {
            let step = namespace::step_of(self.step.job, namespace::name_in(&proc.nspace))?;
            match proc.rank {
                sys::RANK_WILDCARD => list.0.push((step, None)),
                sys::RANK_LOCAL_NODE | sys::RANK_LOCAL_PEERS if step == self.step.id => {
                    list.0.extend(self.step.local_ranks().iter().map(|&rank| (step, Some(rank))));
                }
                rank => list.0.push((step, Some(Rank(rank)))),
            }
        }
        Some(list)
    }
}
