//! The state that libpmix's thread and the main thread share, and the operations that several upcalls need.

use super::info::{self, Infos, Value};
use super::tickets::{Callback, CallbackData, Tickets};
use super::{callbacks::release, library::Libpmix, namespace, pushed::Pushed};
use crate::channel::{send, try_send};
use crate::{clients::Clients, sys};
use fenceline_common::channel::{LocalStep, Notice, OtherStep};
use fenceline_common::step::{Proc, ProcList, Rank, StepId, settings::SpawnPrefix};
use fenceline_common::{Request, fault};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ffi::c_void,
    ptr,
    sync::{Arc, Mutex, OnceLock},
};

/// Upcalls carry no pointer to their host's state, so the process's one server is found here.
pub static SERVER: OnceLock<Server> = OnceLock::new();

/// Runs an upcall's body. A panic in it ends the process, and so never unwinds into C.
pub fn with_server<T>(body: impl FnOnce(&'static Server) -> T) -> T {
    body(SERVER.get().expect("it is set before libpmix starts"))
}

/// libpmix's server. It is never finalized, since that would only delay the end of the process.
pub struct Server {
    pub(super) libpmix: &'static Libpmix,
    pub step: LocalStep,
    pub(super) survives_losses: bool,
    pub(super) spawn_prefix: Option<SpawnPrefix>,
    pub(super) clients: Arc<Clients>,
    pub(super) tickets: Tickets,
    /// For each rank that has connected, a digest of the data that slurmstepd has been sent for it, if any.
    pub(super) saves: Mutex<HashMap<Rank, Option<u64>>>,
    pub pushed: Mutex<Pushed>,
    /// The job's other steps that slurmstepd has described, until they end.
    pub(super) other_steps: Mutex<BTreeMap<StepId, OtherStep>>,
    /// Steps that libpmix has been told to forget.
    pub(super) forgotten_steps: Mutex<HashSet<StepId>>,
}

impl Server {
    /// Registers the step and all its local ranks.
    ///
    /// Every client must be registered before the first fence, or libpmix packs data in another format.
    pub(super) fn register(&self, mut infos: Infos) -> Result<(), String> {
        let Self { libpmix, step, .. } = self;
        let local = step.local_ranks();
        let job = namespace::proc(&step.namespace, sys::RANK_WILDCARD);
        let (info, count) = infos.raw();
        // SAFETY: without a callback the call blocks, and copies what it keeps.
        let status = unsafe {
            libpmix.PMIx_server_register_nspace(
                job.nspace.as_ptr(),
                local.len() as i32,
                info,
                count,
                None,
                ptr::null_mut(),
            )
        };
        libpmix.check("register the step", status)?;
        local.iter().try_for_each(|rank| {
            let proc = namespace::proc(&step.namespace, rank.0);
            // SAFETY: without a callback the call blocks, and copies what it keeps.
            let status = unsafe {
                libpmix.PMIx_server_register_client(
                    &proc,
                    step.uid,
                    step.gid,
                    ptr::null_mut(),
                    None,
                    ptr::null_mut(),
                )
            };
            libpmix.check("register a rank", status)
        })
    }

    /// libpmix counts one local rank fewer for good when a client dies. In a step of one rank, the task's next
    /// program would then wait for ever in its first fence.
    pub(super) fn expect_another_client(&self) {
        let job = namespace::proc(&self.step.namespace, sys::RANK_WILDCARD);
        let infos = Infos::default().with(sys::PMIX_REGISTER_NODATA, Value::Bool(true));
        // SAFETY: libpmix copies the name, and the entries live until it calls back.
        self.register_soon(infos, |info, count, done, context| unsafe {
            self.libpmix.PMIx_server_register_nspace(job.nspace.as_ptr(), 1, info, count, done, context)
        });
    }

    /// Adds to the step's description.
    pub(super) fn store(&self, rank: u32, mut infos: Infos) -> Result<(), String> {
        let Self { libpmix, step, .. } = self;
        let proc = namespace::proc(&step.namespace, rank);
        infos.entries().iter_mut().try_for_each(|entry| {
            // SAFETY: the call blocks, and copies the value.
            let status = unsafe { libpmix.PMIx_Store_internal(&proc, entry.key.as_ptr(), &mut entry.value) };
            libpmix.check("add to the step's description", status)
        })
    }

    pub fn answer_op(
        &self,
        callback: sys::pmix_op_cbfunc_t,
        context: CallbackData,
        status: sys::pmix_status_t,
    ) {
        self.on_progress_thread(move |_| {
            let context = context;
            if let Some(callback) = callback {
                // SAFETY: this is the upcall's own callback and context, used once.
                unsafe { callback(status, context.0) };
            }
        });
    }

    /// Makes a non-blocking registration `call`, and keeps `infos` alive until libpmix has read them. libpmix
    /// does that on its own thread, before it handles any answer that is given later.
    pub fn register_soon(
        &self,
        mut infos: Infos,
        call: impl FnOnce(*mut sys::pmix_info_t, usize, sys::pmix_op_cbfunc_t, *mut c_void) -> sys::pmix_status_t,
    ) {
        unsafe extern "C" fn done(status: sys::pmix_status_t, infos: *mut c_void) {
            // SAFETY: this runs once, with the pointer that was given.
            unsafe { release::<Infos>(infos) };
            with_server(|server| {
                if let Err(error) = server.libpmix.check("learn of a step or a group", status) {
                    eprintln!("{error}");
                }
            });
        }
        let (info, count) = infos.raw();
        let context = Box::into_raw(Box::new(infos)).cast();
        match call(info, count, Some(done), context) {
            sys::PMIX_SUCCESS => {}
            // SAFETY: after any other status libpmix does not call back.
            status => unsafe { done(status, context) },
        }
    }

    /// Runs `work` on libpmix's own thread, after all that is queued there. Some callbacks need that, because
    /// they touch a client's queue without a lock. libpmix has no call for it, but deregistering a client that
    /// does not exist runs a callback on that thread and does nothing else.
    pub fn on_progress_thread<F: FnOnce(&'static Self) + Send + 'static>(&self, work: F) {
        unsafe extern "C" fn run<F: FnOnce(&'static Server)>(_: sys::pmix_status_t, work: *mut c_void) {
            // SAFETY: libpmix calls this once, with the pointer that it was given.
            let work = unsafe { Box::from_raw(work.cast::<F>()) };
            with_server(work);
        }
        let nobody = namespace::proc("fenceline.nobody", 0);
        // SAFETY: libpmix copies the name, and passes the box to `run`.
        unsafe {
            self.libpmix.PMIx_server_deregister_client(
                &nobody,
                Some(run::<F>),
                Box::into_raw(Box::new(work)).cast(),
            )
        }
    }

    /// Sends a request to slurmstepd, and stores the callback for its answer. Returns the upcall's status.
    pub(super) fn request(
        &self,
        callback: Callback,
        context: *mut c_void,
        request: Request,
    ) -> sys::pmix_status_t {
        fault::panic_if_asked("upcall");
        let ticket = self.tickets.insert(callback, context);
        let Err(error) = try_send(Notice::Request(ticket, request)) else { return sys::PMIX_SUCCESS };
        self.tickets.take(ticket);
        send(Notice::Warning(format!("a rank's call on {} fails: it makes {error}", self.step.node_name())));
        sys::PMIX_ERR_OUT_OF_RESOURCE
    }

    /// For a request whose answer libpmix does not wait for.
    pub(super) fn request_without_answer(&self, request: Request) {
        send(Notice::Request(self.tickets.issue(), request));
    }

    /// `None` unless it is one rank of this job.
    pub(super) fn proc(&self, proc: &sys::pmix_proc_t) -> Option<Proc> {
        let step = namespace::step_of(self.step.job, info::text_in(&proc.nspace))?;
        Some(Proc { step, rank: namespace::single_rank(proc.rank)? })
    }

    /// # Safety
    /// `proc` is null or valid.
    pub(super) unsafe fn own_rank(&self, proc: *const sys::pmix_proc_t) -> Option<Rank> {
        // SAFETY: by the caller's promise.
        self.proc(unsafe { proc.as_ref() }?).filter(|proc| proc.step == self.step.id).map(|proc| proc.rank)
    }

    /// `None` if one of them is not of this job. An empty list is the whole step.
    pub(super) fn proc_list(&self, procs: &[sys::pmix_proc_t]) -> Option<ProcList> {
        let mut list = if procs.is_empty() { ProcList::all(self.step.id) } else { ProcList::default() };
        for proc in procs {
            let step = namespace::step_of(self.step.job, info::text_in(&proc.nspace))?;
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
