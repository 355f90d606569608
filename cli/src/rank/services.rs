//! The client's calls for groups, names, events and queries.

use crate::client::{Client, Value, WILDCARD, first, flag, read};
use anyhow::{Context, Result};
use pmix_sys as sys;
use std::ffi::{CStr, CString, c_void};
use std::{collections::BTreeMap, sync::Mutex};
use std::{mem, ptr, slice};

/// Codes below libpmix's own range are left to applications.
pub const OWN_EVENT: sys::pmix_status_t = -4000;

static RECEIVED: Mutex<BTreeMap<sys::pmix_status_t, Option<u32>>> = Mutex::new(BTreeMap::new());

/// Whether such an event has come, and the rank that it was about.
pub fn received(code: sys::pmix_status_t) -> Option<Option<u32>> {
    RECEIVED.lock().expect("only look-ups and insertions hold the lock").get(&code).copied()
}

impl Client {
    /// Returns the group's context id, if it got one.
    pub fn construct(&self, group: &str, ranks: &[u32]) -> Result<Option<Value>> {
        let (group, with_id) = (CString::new(group)?, flag(sys::PMIX_GROUP_ASSIGN_CONTEXT_ID));
        let procs: Vec<_> = ranks.iter().map(|&rank| self.proc(rank)).collect();
        let (mut results, mut count) = (ptr::null_mut(), 0);
        // SAFETY: the arguments outlive the call, and it fills in the results.
        unsafe {
            self.call("PMIx_Group_construct", || {
                let (name, members) = (group.as_ptr(), first(&procs));
                sys::PMIx_Group_construct(name, members, procs.len(), &with_id, 1, &mut results, &mut count)
            })?;
            Ok(find(results, count, sys::PMIX_GROUP_CONTEXT_ID))
        }
    }

    pub fn destruct(&self, group: &str) -> Result<()> {
        let group = CString::new(group)?;
        // SAFETY: the name outlives the call.
        self.call("PMIx_Group_destruct", || unsafe {
            sys::PMIx_Group_destruct(group.as_ptr(), ptr::null(), 0)
        })
    }

    pub fn connect_and_disconnect(&self) -> Result<()> {
        let all = self.proc(WILDCARD);
        // SAFETY: the process outlives the call.
        self.call("PMIx_Connect", || unsafe { sys::PMIx_Connect(&all, 1, ptr::null(), 0) })?;
        // SAFETY: as above.
        self.call("PMIx_Disconnect", || unsafe { sys::PMIx_Disconnect(&all, 1, ptr::null(), 0) })
    }

    pub fn publish_name(&self, key: &str, number: u32) -> Result<()> {
        let mut name = flag(key.as_bytes());
        name.value.type_ = sys::PMIX_UINT32 as _;
        name.value.data.uint32 = number;
        // SAFETY: the entry outlives the call.
        self.call("PMIx_Publish", || unsafe { sys::PMIx_Publish(&name, 1) })
    }

    pub fn look_up(&self, key: &str) -> Result<Option<Value>> {
        // SAFETY: all zeros is an empty entry, which the call fills in.
        unsafe {
            let mut found = sys::pmix_pdata_t { key: flag(key.as_bytes()).key, ..mem::zeroed() };
            self.call("PMIx_Lookup", || sys::PMIx_Lookup(&mut found, 1, ptr::null(), 0))?;
            Ok(read(&found.value))
        }
    }

    pub fn unpublish_all(&self) -> Result<()> {
        // SAFETY: it takes empty arrays.
        self.call("PMIx_Unpublish", || unsafe { sys::PMIx_Unpublish(ptr::null_mut(), ptr::null(), 0) })
    }

    pub fn log(&self, text: &CStr) -> Result<()> {
        let mut entry = flag(sys::PMIX_LOG_STDERR);
        entry.value.type_ = sys::PMIX_STRING as _;
        entry.value.data.string = text.as_ptr().cast_mut();
        // SAFETY: the entry outlives the call, which only reads the text.
        self.call("PMIx_Log", || unsafe { sys::PMIx_Log(&entry, 1, ptr::null(), 0) })
    }

    /// From now on [`received`] tells of such events.
    pub fn listen_for(&self, mut code: sys::pmix_status_t) -> Result<()> {
        let no_info = ptr::null_mut();
        // SAFETY: without a callback the call blocks. It returns the handler's number, or an error.
        self.call("PMIx_Register_event_handler", || unsafe {
            sys::PMIx_Register_event_handler(&mut code, 1, no_info, 0, Some(on_event), None, ptr::null_mut())
                .min(0)
        })
    }

    pub fn raise_event(&self) -> Result<()> {
        let (me, range) = (self.proc(self.rank()), sys::PMIX_RANGE_NAMESPACE as _);
        // SAFETY: without a callback the call blocks.
        self.call("PMIx_Notify_event", || unsafe {
            sys::PMIx_Notify_event(OWN_EVENT, &me, range, ptr::null_mut(), 0, None, ptr::null_mut())
        })
    }

    /// `key` is a constant from libpmix's header, and so ends with a NUL.
    pub fn query(&self, key: &'static [u8]) -> Result<Value> {
        let mut keys = [key.as_ptr().cast_mut().cast(), ptr::null_mut()];
        let mut query = sys::pmix_query_t { keys: keys.as_mut_ptr(), qualifiers: ptr::null_mut(), nqual: 0 };
        let (mut results, mut count) = (ptr::null_mut(), 0);
        // SAFETY: the arguments outlive the call, and it fills in the results.
        unsafe {
            self.call("PMIx_Query_info", || sys::PMIx_Query_info(&mut query, 1, &mut results, &mut count))?;
            find(results, count, key).context("the answer lacks the key that was asked for")
        }
    }
}

/// The few results of a check are not freed, since the way to do that differs between versions.
///
/// # Safety
/// `results` is NULL, or `count` entries of libpmix's making.
unsafe fn find(results: *const sys::pmix_info_t, count: usize, key: &[u8]) -> Option<Value> {
    // SAFETY: by the caller's promise.
    let results = if results.is_null() { &[] } else { unsafe { slice::from_raw_parts(results, count) } };
    let found = results.iter().find(|entry| entry.key.iter().zip(key).all(|(&a, &b)| a as u8 == b))?;
    // SAFETY: as above.
    unsafe { read(&found.value) }
}

unsafe extern "C" fn on_event(
    _: usize,
    code: sys::pmix_status_t,
    _: *const sys::pmix_proc_t,
    info: *mut sys::pmix_info_t,
    info_count: usize,
    _: *mut sys::pmix_info_t,
    _: usize,
    done: sys::pmix_event_notification_cbfunc_fn_t,
    context: *mut c_void,
) {
    // SAFETY: libpmix's arguments are valid during the call.
    let affected = match unsafe { find(info, info_count, sys::PMIX_EVENT_AFFECTED_PROC) } {
        Some(Value::Number(rank)) => Some(rank),
        _ => None,
    };
    RECEIVED.lock().expect("only look-ups and insertions hold the lock").insert(code, affected);
    if let Some(done) = done {
        // SAFETY: this is the event's own callback and context.
        unsafe { done(0, ptr::null_mut(), 0, None, ptr::null_mut(), context) };
    }
}
