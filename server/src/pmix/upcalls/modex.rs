//! Direct modex: both the request for a remote rank's data, and the reading of a local one's.

use super::{Callback, Server, with_server};
use crate::channel::tell;
use crate::pmix::buffer::packed_key;
use crate::pmix::{answers::answer_modex, info, info::Directives, info::Infos, info::Value, namespace, sys};
use bytes::Bytes;
use fenceline_common::step::{Rank, StepId};
use fenceline_common::{Request, channel::Notice};
use std::ffi::{c_char, c_void};

pub unsafe extern "C" fn direct_modex(
    proc: *const sys::pmix_proc_t,
    info: *const sys::pmix_info_t,
    info_count: usize,
    callback: sys::pmix_modex_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (owner, directives) = unsafe { (proc.as_ref(), Directives::new(info, info_count)) };
        // libpmix already holds all that is known of the job as a whole.
        let Some((owner, proc)) = owner.and_then(|owner| Some((owner, server.proc(owner)?))) else {
            return sys::PMIX_ERR_NOT_FOUND;
        };
        let callback = if proc.step == server.step.id {
            Callback::Modex(callback)
        } else if server.departed.lock().unwrap().contains(&proc.step) {
            return sys::PMIX_ERR_NOT_FOUND;
        } else if server.tickets.holds(context) {
            // Told of a step, libpmix repeats the gets that wait for it, yet frees each at its first answer.
            return sys::PMIX_SUCCESS;
        } else {
            Callback::OtherStep(callback, namespace::name_in(&owner.nspace).to_string_lossy().into())
        };
        let packed_key = directives
            .get(sys::PMIX_REQUIRED_KEY)
            .and_then(|entry| packed_key(server.libpmix, entry.text()?));
        let (refresh, timeout) = (directives.flag(sys::PMIX_GET_REFRESH_CACHE), directives.timeout());
        server.request(callback, context, Request::Fetch { proc, packed_key, refresh, timeout })
    })
}

impl Server {
    /// libpmix drops the gets that wait for the step without a word to their callers. So those that
    /// slurmstepd has not seen yet are answered first, and later ones on the spot.
    pub fn forget_step(&'static self, step: StepId, name: String) {
        unsafe extern "C" fn forgotten(_: sys::pmix_status_t, _: *mut c_void) {}
        self.on_progress_thread(move |_| {
            self.departed.lock().unwrap().insert(step);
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

    /// An answer makes libpmix note an unknown namespace as one that is about to start here, and later
    /// calls that name it would wait for ever. This changes nothing for a step that it knows.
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
            tell(Notice::LocalData { id: id as u64, data });
        }
        let proc = namespace::proc(&self.step.namespace, rank.0);
        // SAFETY: libpmix copies the name, and the context is only a number.
        let status = unsafe { self.libpmix.PMIx_server_dmodex_request(&proc, Some(read), id as *mut c_void) };
        // libpmix works in order, so if the rank had committed anything, that has been told first.
        if last_chance || status != sys::PMIX_SUCCESS {
            self.on_progress_thread(move |_| tell(Notice::LocalData { id, data: None }));
        }
    }
}
