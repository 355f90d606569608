//! Gives the engine's answers to libpmix.

use super::tickets::{Callback, CallbackData};
use super::{Server, info::Infos, namespace, sys, upcalls::with_server};
use bytes::Bytes;
use fenceline_common::step::{Failure, Loss};
use fenceline_common::{Reply, Ticket};
use std::{ffi::c_void, ptr, time::Instant};

pub fn status_of(failure: &Failure) -> sys::pmix_status_t {
    match failure {
        Failure::RankLost(_, Loss::Finished(_)) | Failure::StepGone(_) | Failure::NodeLost(_) => {
            sys::PMIX_ERR_UNREACH
        }
        Failure::RankLost(..) | Failure::Incomplete(_) => sys::PMIX_ERR_PROC_TERM_WO_SYNC,
        Failure::Timeout => sys::PMIX_ERR_TIMEOUT,
        Failure::CollectMismatch { .. }
        | Failure::MembershipMismatch(..)
        | Failure::NoSuchRank(_)
        | Failure::NotAMember
        | Failure::ForeignNamespace => sys::PMIX_ERR_BAD_PARAM,
        Failure::Unsupported => sys::PMIX_ERR_NOT_SUPPORTED,
        Failure::NotFound | Failure::NoSuchGroup => sys::PMIX_ERR_NOT_FOUND,
        Failure::DuplicateName => sys::PMIX_ERR_DUPLICATE_KEY,
        Failure::SpawnFailed => sys::PMIX_ERR_JOB_FAILED_TO_LAUNCH,
        Failure::OutOfContextIds(_)
        | Failure::TooManyNames
        | Failure::TooLarge { .. }
        | Failure::RankDataTooLarge(_)
        | Failure::TooManyEarlyRounds(_)
        | Failure::TooManyRequests(_)
        | Failure::TooManyCalls(_) => sys::PMIX_ERR_OUT_OF_RESOURCE,
        Failure::Ending => sys::PMIX_ERR_LOST_CONNECTION,
    }
}

/// Frees a box that was lent to libpmix.
pub unsafe extern "C" fn release<T>(boxed: *mut c_void) {
    // SAFETY: libpmix calls this once, with the pointer that it was given.
    drop(unsafe { Box::from_raw(boxed.cast::<T>()) });
}

impl Server {
    pub fn answer(&'static self, ticket: Ticket, result: Result<Reply, Failure>) {
        // A repeated upcall is known by its ticket, so that stays until libpmix is between two of its tasks.
        if self.tickets.may_be_repeated(ticket) {
            self.on_progress_thread(move |server| server.answer_now(ticket, result));
        } else {
            self.answer_now(ticket, result);
        }
    }

    fn answer_now(&'static self, ticket: Ticket, result: Result<Reply, Failure>) {
        let Some((callback, context)) = self.tickets.take(ticket) else { return };
        // The ranks are gone, and libpmix may have freed the record of a collective that lost one.
        if result == Err(Failure::Ending) {
            return;
        }
        let status = result.as_ref().map_or_else(status_of, |_| sys::PMIX_SUCCESS);
        match callback {
            Callback::Modex(callback) => answer_modex(callback, context, status, data_of(result)),
            Callback::OtherStep(callback, namespace) => {
                if result.is_err() {
                    self.mark_as_remote(&namespace);
                }
                answer_modex(callback, context, status, data_of(result));
                // libpmix has yet to read the answer, and may repeat the get before that.
                let placeholder = self.tickets.park(Callback::Op(None), context.0);
                self.on_progress_thread(move |_| drop(self.tickets.take(placeholder)));
            }
            Callback::Op(callback) => self.answer_op(callback, context, status),
            Callback::OpUntil(callback, freed_at) => self.on_progress_thread(move |_| {
                let context = context;
                // SAFETY: this is the upcall's own callback and context, and libpmix's timer has not fired.
                callback
                    .filter(|_| Instant::now() < freed_at)
                    .inspect(|callback| unsafe { callback(status, context.0) });
            }),
            Callback::Group(callback, members) => {
                let results = match result {
                    Ok(Reply::Collective { data, context_id }) => {
                        self.group_results(members, &data.joined(), context_id)
                    }
                    _ => Infos::default(),
                };
                answer_infos(callback, context, status, results);
            }
            Callback::Lookup(callback) => {
                let names = if let Ok(Reply::Names(names)) = result { names } else { Vec::new() };
                self.on_progress_thread(move |_| self.answer_lookup(callback, context, status, &names));
            }
            Callback::Query(inquiry) => self.continue_query(inquiry, context, result.ok()),
            Callback::Spawn(callback) => {
                let mut child =
                    namespace::proc(if let Ok(Reply::Spawned(name)) = &result { name } else { "" }, 0);
                // SAFETY: this is the upcall's own callback and context, and libpmix copies the name.
                callback
                    .inspect(|callback| unsafe { callback(status, child.nspace.as_mut_ptr(), context.0) });
            }
        }
    }

    pub fn answer_op(
        &self,
        callback: sys::pmix_op_cbfunc_t,
        context: CallbackData,
        status: sys::pmix_status_t,
    ) {
        self.on_progress_thread(move |_| {
            let context = context;
            // SAFETY: this is the upcall's own callback and context, used once.
            callback.inspect(|callback| unsafe { callback(status, context.0) });
        });
    }

    /// Makes a call that reads `infos` later, on libpmix's thread, and before any answer that follows.
    pub fn register_soon(
        &self,
        mut infos: Infos,
        call: impl FnOnce(*mut sys::pmix_info_t, usize, sys::pmix_op_cbfunc_t, *mut c_void) -> sys::pmix_status_t,
    ) {
        unsafe extern "C" fn done(status: sys::pmix_status_t, infos: *mut c_void) {
            // SAFETY: this runs once, with the pointer that was given.
            unsafe { release::<Infos>(infos) };
            with_server(|server| {
                let outcome = server.libpmix.check("learn of another step or a group", status);
                outcome.unwrap_or_else(|error| eprintln!("{error}"));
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

    /// Some callbacks touch a client's queue without a lock, so they must run on libpmix's own thread.
    /// Deregistering a client that does not exist gets there, and does nothing else.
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
}

fn data_of(result: Result<Reply, Failure>) -> Bytes {
    match result {
        Ok(Reply::Collective { data, .. } | Reply::Data(data)) => data.joined(),
        _ => Bytes::new(),
    }
}

pub fn answer_modex(
    callback: sys::pmix_modex_cbfunc_t,
    context: CallbackData,
    status: sys::pmix_status_t,
    data: Bytes,
) {
    let Some(callback) = callback else { return };
    // An empty buffer that is not null fails a collecting fence.
    let (start, length) = (if data.is_empty() { ptr::null() } else { data.as_ptr().cast() }, data.len());
    // SAFETY: libpmix reads the data on its own thread, and then calls `release`.
    unsafe {
        callback(
            status,
            start,
            length,
            context.0,
            Some(release::<Bytes>),
            Box::into_raw(Box::new(data)).cast(),
        )
    }
}

pub fn answer_infos(
    callback: sys::pmix_info_cbfunc_t,
    context: CallbackData,
    status: sys::pmix_status_t,
    mut results: Infos,
) {
    let (info, count) = results.raw();
    // SAFETY: libpmix reads the array, and then calls `release`.
    callback.inspect(|callback| unsafe {
        callback(
            status,
            info,
            count,
            context.0,
            Some(release::<Infos>),
            Box::into_raw(Box::new(results)).cast(),
        )
    });
}
