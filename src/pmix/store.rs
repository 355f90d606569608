//! Puts a fence's data straight into libpmix's `hash` store.
//!
//! Given a reply, libpmix 4.2 and 5.0 copy each value three times on its way there, and never free one of
//! the copies. The way in is the one by which libpmix stores what a rank commits, and is not public.

use super::{Libpmix, fence_data, library::SONAME, namespace, sys};
use libloading::os::unix::Library;
use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
};

/// More than any build's `pmix_kval_t`.
const MOST_WORDS_IN_A_PAIR: usize = 64;

type Put =
    unsafe extern "C" fn(*const sys::pmix_proc_t, sys::pmix_scope_t, *mut c_void) -> sys::pmix_status_t;

/// The start of `pmix_gds_base_module_t`.
#[repr(C)]
struct Module {
    name: *const c_char,
    _is_thread_safe: bool,
    _other_functions: [*const c_void; 6],
    put: Option<Put>,
}

/// `pmix_class_t`.
#[repr(C)]
struct Class {
    _name_parent_and_functions: [*const c_void; 4],
    _epoch_and_depth: [c_int; 2],
    _inherited_functions: [*const c_void; 2],
    instance_size: usize,
}

pub struct Store {
    libpmix: &'static Libpmix,
    put: Put,
    /// A `pmix_kval_t` ends with its key and its value, and the store reads nothing else of it. The rest
    /// differs between builds.
    words_in_a_pair: usize,
}

impl Store {
    /// `None` if this libpmix is not known to allow it.
    ///
    /// # Safety
    /// The server has started, with `hash` as its only store.
    pub unsafe fn open(libpmix: &'static Libpmix) -> Option<Self> {
        type Choose = unsafe extern "C" fn(*const sys::pmix_info_t, usize) -> *const Module;
        libpmix.version.store_is_known().then_some(())?;
        // SAFETY: the library is open already and stays so, and the types are those of the versions that were checked.
        unsafe {
            let library = Library::new(SONAME).ok()?;
            let module =
                library.get::<Choose>(b"pmix_gds_base_assign_module").ok()?(ptr::null(), 0).as_ref()?;
            let pairs = library.get::<*const Class>(b"pmix_kval_t_class").ok()?.as_ref()?;
            let words_in_a_pair = pairs.instance_size / size_of::<usize>();
            (CStr::from_ptr(module.name) == c"hash" && (2..=MOST_WORDS_IN_A_PAIR).contains(&words_in_a_pair))
                .then_some(Self { libpmix, put: module.put?, words_in_a_pair })
        }
    }

    /// Stores the reply to a fence within one step. After `None`, libpmix must be given all of it.
    ///
    /// # Safety
    /// This is libpmix's thread.
    pub unsafe fn put_reply(&self, namespace: &str, reply: &[u8]) -> Option<()> {
        let (mut owner, mut pair) =
            (namespace::proc(namespace, 0), [ptr::null::<c_void>(); MOST_WORDS_IN_A_PAIR]);
        for node in fence_data::nodes(reply) {
            for rank in node?.ranks() {
                let rank = rank?;
                owner.rank = namespace::single_rank(rank.rank.0)?.0;
                for item in rank.items(self.libpmix) {
                    let item = item?;
                    let value = item.value.raw();
                    pair[self.words_in_a_pair - 2] = item.key.as_ptr().cast();
                    pair[self.words_in_a_pair - 1] = ptr::from_ref(&value).cast();
                    // SAFETY: by the caller's promise; the store copies the key and the value.
                    let status =
                        unsafe { (self.put)(&owner, sys::PMIX_REMOTE as u8, pair.as_mut_ptr().cast()) };
                    (status == sys::PMIX_SUCCESS).then_some(())?;
                }
            }
        }
        Some(())
    }
}
