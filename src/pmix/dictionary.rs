//! Remembers what libpmix finds in its dictionary of keys.
//!
//! For every value that it stores or fetches, libpmix 5 compares the key with up to 600 others, one by one.
//! That is a third of a small fence's time. It calls its own search through the dynamic linker, so a
//! function of the same name can stand in front. A libpmix that binds its symbols early never calls it.

use super::library::SONAME;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use rustc_hash::FxHashMap;
use std::{
    ffi::{CStr, OsStr, c_char, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    ptr,
    sync::{Mutex, OnceLock},
};

/// In place of a number, it asks for a search by name.
const BY_NAME: u32 = u32::MAX;

type Entry = *mut c_void;
type Search = unsafe extern "C" fn(u32, *const c_char, *mut c_void) -> Entry;

/// Ranks choose the keys, but the worst that they can make of this is the search that it replaces.
#[derive(Default)]
struct Found(FxHashMap<Box<CStr>, Entry>);

// SAFETY: the entries are only handed back to libpmix.
unsafe impl Send for Found {}

impl Found {
    fn get_or_search(&mut self, key: &CStr, search: impl FnOnce() -> Entry) -> Entry {
        self.0.get(key).copied().unwrap_or_else(|| {
            let entry = search();
            if !entry.is_null() {
                self.0.insert(key.into(), entry);
            }
            entry
        })
    }
}

static FOUND: OnceLock<Mutex<Found>> = OnceLock::new();

/// Puts this library into the global scope. Call before libpmix is put there. If it fails, libpmix searches.
pub fn stand_in_front() {
    let mut about = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills the record when it succeeds, and the library is not loaded anew.
    unsafe {
        if libc::dladdr(ptr::from_ref(&FOUND).cast(), about.as_mut_ptr()) != 0 {
            let path = OsStr::from_bytes(CStr::from_ptr(about.assume_init().dli_fname).to_bytes());
            std::mem::forget(Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_NOLOAD));
        }
    }
}

/// A started server has one dictionary, whose entries stay until it finalizes, and ours never does. A client
/// replaces its dictionary, so it must not call this.
pub fn start_remembering() {
    FOUND.get_or_init(Mutex::default);
}

/// Call once the step is registered, which stores many keys.
pub fn log_effect() {
    match FOUND.get().and_then(|found| found.lock().ok()).map(|found| found.0.is_empty()) {
        Some(true) => log::debug!("this libpmix binds its symbols early, so its keys are not remembered"),
        Some(false) => log::debug!("libpmix's keys are remembered"),
        None => {}
    }
}

fn libpmixs_search() -> Option<Search> {
    static SEARCH: OnceLock<Option<Search>> = OnceLock::new();
    // SAFETY: the library is open already and stays so, and a look-up in it finds its own function.
    *SEARCH.get_or_init(|| unsafe { Some(*Library::new(SONAME).ok()?.get(b"pmix_hash_lookup_key").ok()?) })
}

/// # Safety
/// Only libpmix calls it. Before 5.0.2 there is no third argument, and whatever is passed on is ignored.
#[unsafe(no_mangle)]
unsafe extern "C" fn pmix_hash_lookup_key(number: u32, key: *const c_char, dictionary: *mut c_void) -> Entry {
    let Some(search) = libpmixs_search() else { return ptr::null_mut() };
    // SAFETY: the arguments are libpmix's own.
    let search = || unsafe { search(number, key, dictionary) };
    // No thread waits here, so neither can a forked child.
    match FOUND.get().filter(|_| number == BY_NAME && !key.is_null()).map(Mutex::try_lock) {
        // SAFETY: a key is a C string.
        Some(Ok(mut found)) => found.get_or_search(unsafe { CStr::from_ptr(key) }, search),
        _ => search(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_searched_for_until_it_is_found() {
        let (mut found, [first, second]) = (Found::default(), [1, 2].map(ptr::without_provenance_mut));
        assert!(found.get_or_search(c"key", ptr::null_mut).is_null());
        assert_eq!(found.get_or_search(c"key", || first), first);
        assert_eq!(found.get_or_search(c"key2", || second), second);
        assert_eq!(found.get_or_search(c"key", || unreachable!()), first);
    }
}
