//! libpmix's calls into its host. Each copies its arguments, parks its callback under a ticket, tells
//! the loop, and returns. They run on libpmix's thread, where no blocking PMIx call may be made.

pub mod clients;
mod collectives;
mod events;
mod groups;
pub mod modex;
mod names;
pub mod query;
mod spawn;

use super::tickets::{Callback, Tickets};
use super::{
    Description, Libpmix, front_door::FrontDoor, heap::Heap, namespace, repeats::Repeats,
    single_file::SingleFile, sockets::Sockets, store::Store, sys,
};
use crate::engine::{Input, Request};
use crate::step::{Proc, ProcList, Rank, StepId};
use dashmap::DashSet;
use rustc_hash::FxBuildHasher;
use std::{
    ffi::c_void,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

/// Upcalls carry no context, and a process has one server.
pub static HOST: OnceLock<Host> = OnceLock::new();

pub struct Host {
    pub libpmix: &'static Libpmix,
    pub step: Description,
    pub tickets: Tickets,
    pub repeats: Mutex<Repeats>,
    pub store: OnceLock<Store>,
    pub heap: Mutex<Heap>,
    /// Steps that libpmix has been told to forget.
    pub departed: DashSet<StepId, FxBuildHasher>,
    pub front_door: OnceLock<Arc<FrontDoor>>,
    pub sockets: Sockets,
    pub single_file: Option<SingleFile>,
    pub tell: Box<dyn Fn(Input) + Send + Sync>,
}

/// libpmix copies the table at its own size, which has grown and will.
#[repr(C)]
pub struct Table {
    pub slots: sys::pmix_server_module_t,
    later_slots: [usize; 64],
}

/// libpmix answers `PMIX_ERR_NOT_SUPPORTED` for an empty slot. `job_control` must stay empty: filling
/// it lets ranks name files for root to delete.
pub fn table() -> Table {
    let slots = sys::pmix_server_module_t {
        client_connected: Some(clients::connected),
        client_finalized: Some(clients::finalized),
        abort: Some(clients::abort),
        tool_connected: Some(clients::refuse_tool),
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

/// Runs an upcall's body. A panic fails the step instead of unwinding into C.
pub fn guard(body: impl FnOnce(&'static Host) -> sys::pmix_status_t) -> sys::pmix_status_t {
    let Some(host) = HOST.get() else { return sys::PMIX_ERR_INIT };
    std::panic::catch_unwind(AssertUnwindSafe(|| body(host))).unwrap_or_else(|_| {
        (host.tell)(Input::Fault(format!(
            "internal error on {} while serving a rank",
            host.step.node_name()
        )));
        sys::PMIX_ERROR
    })
}

impl Host {
    pub fn repeats(&self) -> MutexGuard<'_, Repeats> {
        self.repeats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn request(&self, callback: Callback, context: *mut c_void, request: Request) -> sys::pmix_status_t {
        crate::fault::panic_if_asked("upcall");
        (self.tell)(Input::Request(self.tickets.park(callback, context), request));
        sys::PMIX_SUCCESS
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
        self.proc(unsafe { proc.as_ref() }?)
            .filter(|proc| proc.step == self.step.card.id)
            .map(|proc| proc.rank)
    }

    /// `None` if one of them is not of this job. An empty list is the whole step.
    fn proc_list(&self, procs: &[sys::pmix_proc_t]) -> Option<ProcList> {
        let mut list = if procs.is_empty() { ProcList::all(self.step.card.id) } else { ProcList::default() };
        for proc in procs {
            let step = namespace::step_of(self.step.job, namespace::name_in(&proc.nspace))?;
            match proc.rank {
                sys::RANK_WILDCARD => list.0.push((step, None)),
                sys::RANK_LOCAL_NODE | sys::RANK_LOCAL_PEERS if step == self.step.card.id => {
                    list.0.extend(self.step.local_ranks().iter().map(|&rank| (step, Some(rank))));
                }
                rank => list.0.push((step, Some(Rank(rank)))),
            }
        }
        Some(list)
    }
}
