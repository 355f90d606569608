//! Direct modex: both the request for a remote rank's data, and the reading of a local one's.

use crate::pmix::buffer::packed_key;
use crate::pmix::info::{self, Directives, Infos, Value};
use crate::pmix::server::{Server, with_server};
use crate::pmix::tickets::{Callback, CallbackData};
use crate::pmix::{callbacks::answer_modex, namespace};
use crate::{channel::send, sys};
use bytes::Bytes;
use fenceline_common::step::{Rank, StepId};
use fenceline_common::{Request, channel::Notice};
use std::{ffi::c_char, ffi::c_void, time::Instant};

pub unsafe extern "C" fn direct_modex(
    proc: *const sys::pmix_proc_t,
    info: *const sys::pmix_info_t,
    info_count: usize,
    answer: sys::pmix_modex_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (owner, directives) = unsafe { (proc.as_ref(), Directives::new(info, info_count)) };
        let Some(owner) = owner else { return sys::PMIX_ERR_NOT_FOUND };
        let name = info::text_in(&owner.nspace);
        let Some(step) = namespace::step_of(server.step.job, name) else { return sys::PMIX_ERR_NOT_FOUND };
        let callback = if step == server.step.id {
            Callback::Modex(answer)
        } else if server.forgotten_steps.lock().unwrap().contains(&step) {
            return sys::PMIX_ERR_NOT_FOUND;
        } else if server.tickets.holds(context) {
            // When a step is registered, libpmix repeats the gets that wait for it. It frees each at its first
            // answer, so the repeat must get none.
            return sys::PMIX_SUCCESS;
        } else {
            Callback::OtherStep(answer, name.to_string_lossy().into())
        };
        // What belongs to no single rank is part of a step's description. libpmix holds all that is known of that,
        // unless the step is new to this node.
        let Some(proc) = server.proc(owner) else {
            if step == server.step.id || server.other_steps.lock().unwrap().contains_key(&step) {
                return sys::PMIX_ERR_NOT_FOUND;
            }
            return server.request(callback, context, Request::FindStep(step));
        };
        let packed_key = directives
            .get(sys::PMIX_REQUIRED_KEY)
            .and_then(|entry| packed_key(server.libpmix, entry.text()?));
        let refresh = directives.flag(sys::PMIX_GET_REFRESH_CACHE);
        if step == server.step.id {
            let pushed = server.pushed.lock().unwrap().take(Instant::now(), proc.rank, packed_key.as_ref());
            if let Some(data) = pushed.filter(|_| !refresh) {
                answer_modex(answer, CallbackData(context), sys::PMIX_SUCCESS, data);
                return sys::PMIX_SUCCESS;
            }
        }
        let timeout = directives.timeout();
        server.request(callback, context, Request::Fetch { proc, packed_key, refresh, timeout })
    })
}

impl Server {
    /// Deregisters another step. libpmix would drop the gets that wait for that step, and leave their callers
    /// waiting. So those gets are failed first, and later ones are failed at once.
    pub fn forget_step(&'static self, step: StepId, name: String) {
        unsafe extern "C" fn forgotten(_: sys::pmix_status_t, _: *mut c_void) {}
        self.on_progress_thread(move |_| {
            self.forgotten_steps.lock().unwrap().insert(step);
            self.other_steps.lock().unwrap().remove(&step);
            for (callback, context) in self.tickets.take_gets_from(&name) {
                answer_modex(callback, context, sys::PMIX_ERR_UNREACH, Bytes::new());
            }
            let job = namespace::proc(&name, sys::RANK_WILDCARD);
            // SAFETY: libpmix copies the name.
            unsafe {
                self.libpmix.PMIx_server_deregister_nspace(
                    job.nspace.as_ptr(),
                    Some(forgotten),
                    std::ptr::null_mut(),
                )
            };
        });
    }

    /// Registers a namespace as having no ranks here. Otherwise the answer to a get makes libpmix take an
    /// unknown namespace for one that is about to start on this node, and later calls that name it wait for
    /// ever. This changes nothing for a step that libpmix knows.
    pub fn mark_as_remote(&self, name: &str) {
        self.register_other(name, Infos::default().with(sys::PMIX_REGISTER_NODATA, Value::Bool(true)));
    }

    pub fn register_other(&self, name: &str, infos: Infos) {
        let job = namespace::proc(name, sys::RANK_WILDCARD);
        // SAFETY: libpmix copies the name, and the other arguments are as it wants them.
        self.register_soon(infos, |info, count, done, context| unsafe {
            self.libpmix.PMIx_server_register_nspace(job.nspace.as_ptr(), 0, info, count, done, context)
        });
    }

    /// Sends slurmstepd a local rank's data, once the rank has committed some. With `last_chance`, slurmstepd
    /// is told if there is none yet.
    pub fn read_local(&'static self, id: u64, rank: Rank, last_chance: bool) {
        unsafe extern "C" fn read(
            status: sys::pmix_status_t,
            data: *mut c_char,
            length: usize,
            id: *mut c_void,
        ) {
            // SAFETY: the data is valid during the call.
            let data = (status == sys::PMIX_SUCCESS)
                .then(|| Bytes::copy_from_slice(unsafe { info::slice(data.cast(), length) }));
            send(Notice::LocalData { id: id as u64, data: data.map(Into::into) });
        }
        let proc = namespace::proc(&self.step.namespace, rank.0);
        // SAFETY: libpmix copies the name, and the context is only a number.
        let status = unsafe { self.libpmix.PMIx_server_dmodex_request(&proc, Some(read), id as *mut c_void) };
        // libpmix runs its queue in order, so if the rank has committed anything, `read` sends that first.
        if last_chance || status != sys::PMIX_SUCCESS {
            self.on_progress_thread(move |_| send(Notice::LocalData { id, data: None }));
        }
    }
}
