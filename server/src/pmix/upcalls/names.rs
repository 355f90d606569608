//! Publish, lookup and unpublish.

use crate::pmix::buffer::{Unpacked, pack_entries};
use crate::pmix::info::{self, Directives};
use crate::pmix::namespace;
use crate::pmix::server::{Server, with_server};
use crate::pmix::tickets::{Callback, CallbackData};
use crate::sys;
use bytes::Bytes;
use fenceline_common::Request;
use fenceline_common::{Lookup, Name, Persistence, Range};
use std::ffi::{CStr, c_char, c_void};

const KNOWN: &[&CStr] =
    &[sys::PMIX_RANGE, sys::PMIX_PERSISTENCE, sys::PMIX_WAIT, sys::PMIX_USERID, sys::PMIX_GRPID];

/// `None` for a custom or unknown range. PMIx's session is Slurm's job, and no name is seen beyond it.
fn range(directives: Directives<'_>) -> Option<Range> {
    match directives.number(sys::PMIX_RANGE).map_or(sys::PMIX_RANGE_UNDEF, |range| range as i32) {
        sys::PMIX_RANGE_PROC_LOCAL => Some(Range::Process),
        sys::PMIX_RANGE_LOCAL => Some(Range::Node),
        sys::PMIX_RANGE_NAMESPACE => Some(Range::Step),
        sys::PMIX_RANGE_UNDEF | sys::PMIX_RANGE_RM | sys::PMIX_RANGE_SESSION | sys::PMIX_RANGE_GLOBAL => {
            Some(Range::Job)
        }
        _ => None,
    }
}

/// Open MPI 5's `MPI_Lookup_name` passes an uninitialised range. So a range is heeded only if the
/// caller requires it.
fn lookup_range(directives: Directives<'_>) -> Option<Range> {
    let required = directives.get(sys::PMIX_RANGE).is_some_and(|entry| entry.is_required());
    if required { range(directives) } else { Some(Range::Job) }
}

fn copied(key: &CStr) -> Bytes {
    Bytes::copy_from_slice(key.to_bytes())
}

pub unsafe extern "C" fn publish(
    proc: *const sys::pmix_proc_t,
    info: *const sys::pmix_info_t,
    info_count: usize,
    callback: sys::pmix_op_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (rank, entries) = unsafe { (server.own_rank(proc), Directives::new(info, info_count)) };
        // Data and directives share the array; directives have reserved keys.
        let data = || entries.iter().filter(|entry| !entry.key().to_bytes().starts_with(b"pmix."));
        let known: Vec<_> = data().map(|entry| entry.key()).chain(KNOWN.iter().copied()).collect();
        let Some(range) = range(entries).filter(|_| !entries.require_more_than(&known)) else {
            return sys::PMIX_ERR_NOT_SUPPORTED;
        };
        let persistence = match entries.number(sys::PMIX_PERSISTENCE).map(|persistence| persistence as i32) {
            Some(sys::PMIX_PERSIST_FIRST_READ) => Persistence::FirstRead,
            Some(sys::PMIX_PERSIST_PROC) => Persistence::Process,
            _ => Persistence::Step,
        };
        let pairs: Option<Vec<_>> =
            data().map(|entry| Some((copied(entry.key()), pack_entries(server.libpmix, [entry])?))).collect();
        let Some((rank, pairs)) = rank.zip(pairs.filter(|pairs| !pairs.is_empty())) else {
            return sys::PMIX_ERR_BAD_PARAM;
        };
        server.request(Callback::Op(callback), context, Request::Publish { rank, pairs, range, persistence })
    })
}

pub unsafe extern "C" fn lookup(
    proc: *const sys::pmix_proc_t,
    keys: *mut *mut c_char,
    info: *const sys::pmix_info_t,
    info_count: usize,
    callback: sys::pmix_lookup_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (rank, keys, directives) =
            unsafe { (server.own_rank(proc), info::c_strs(keys), Directives::new(info, info_count)) };
        let Some(range) = lookup_range(directives).filter(|_| !directives.require_more_than(KNOWN)) else {
            return sys::PMIX_ERR_NOT_SUPPORTED;
        };
        let Some(rank) = rank else { return sys::PMIX_ERR_BAD_PARAM };
        // The directive is a flag, or a number of keys where 0 is all of them.
        let wait_for = directives.get(sys::PMIX_WAIT).map_or(0, |wait| match wait.number() {
            Some(count @ 1..) => count as usize,
            Some(_) => keys.len(),
            None => keys.len() * usize::from(wait.flag()),
        });
        let lookup = Lookup {
            keys: keys.into_iter().map(copied).collect(),
            range,
            wait_for,
            timeout: directives.timeout(),
        };
        server.request(Callback::Lookup(callback), context, Request::Lookup { rank, lookup })
    })
}

pub unsafe extern "C" fn unpublish(
    proc: *const sys::pmix_proc_t,
    keys: *mut *mut c_char,
    info: *const sys::pmix_info_t,
    info_count: usize,
    callback: sys::pmix_op_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (rank, keys, directives) =
            unsafe { (server.own_rank(proc), info::c_strs(keys), Directives::new(info, info_count)) };
        let Some(range) = range(directives).filter(|_| !directives.require_more_than(KNOWN)) else {
            return sys::PMIX_ERR_NOT_SUPPORTED;
        };
        let Some(rank) = rank else { return sys::PMIX_ERR_BAD_PARAM };
        let keys = keys.into_iter().map(copied).collect();
        let range = directives.get(sys::PMIX_RANGE).map(|_| range);
        server.request(Callback::Op(callback), context, Request::Unpublish { rank, keys, range })
    })
}

impl Server {
    /// Call on libpmix's thread.
    pub fn answer_lookup(
        &self,
        callback: sys::pmix_lookup_cbfunc_t,
        context: CallbackData,
        status: sys::pmix_status_t,
        names: &[Name],
    ) {
        let values: Vec<_> = names.iter().map(|name| Unpacked::new(self.libpmix, &name.value)).collect();
        let found = |(name, value): (&Name, &Unpacked)| {
            let entry = value.directives().iter().next()?.raw();
            Some(sys::pmix_pdata_t {
                proc_: namespace::proc(&name.owner.namespace, name.owner.proc.rank.0),
                key: entry.key,
                value: entry.value,
            })
        };
        let mut found: Vec<_> = names.iter().zip(&values).filter_map(found).collect();
        if let Some(callback) = callback {
            // SAFETY: this is the upcall's own callback and context, and libpmix copies the data during the call.
            unsafe { callback(status, found.as_mut_ptr(), found.len(), context.0) };
        }
    }
}
