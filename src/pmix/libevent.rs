//! The event loop of libpmix's thread.

use super::{Libpmix, library::SONAME};
use libloading::os::unix::Library;
use std::{
    ffi::{c_char, c_int, c_short, c_void},
    ptr,
};

pub const EV_READ: c_short = 0x02;
pub const EV_WRITE: c_short = 0x04;
pub const EV_PERSIST: c_short = 0x10;

pub type Event = *mut c_void;
type Base = *mut c_void;
type Callback = unsafe extern "C" fn(c_int, c_short, *mut c_void);
type Visitor = unsafe extern "C" fn(Base, Event, *mut c_void) -> c_int;

/// libevent 2.1's functions, without their `event_`.
pub struct Libevent {
    pub base: Base,
    pub base_priority_init: unsafe extern "C" fn(Base, c_int) -> c_int,
    pub base_foreach_event: unsafe extern "C" fn(Base, Visitor, *mut c_void) -> c_int,
    pub new: unsafe extern "C" fn(Base, c_int, c_short, Callback, *const c_void) -> Event,
    pub add: unsafe extern "C" fn(Event, *const libc::timeval) -> c_int,
    pub del: unsafe extern "C" fn(Event) -> c_int,
    pub active: unsafe extern "C" fn(Event, c_int, c_short),
    pub priority_set: unsafe extern "C" fn(Event, c_int) -> c_int,
    pub get_events: unsafe extern "C" fn(Event) -> c_short,
}

// SAFETY: the loop is made with locks, and never freed.
unsafe impl Send for Libevent {}
// SAFETY: as above.
unsafe impl Sync for Libevent {}

impl Libevent {
    /// Call before the server starts, which then runs this loop. `None` if this libpmix is not known
    /// to allow it, or uses libev.
    pub fn open(libpmix: &Libpmix) -> Option<&'static Self> {
        libpmix.version.event_loop_is_known().then_some(())?;
        // SAFETY: the library is open already and stays so, and a look-up in it also finds its own libevent.
        // The types are those of libevent 2.1 and of the libpmix versions that were checked.
        unsafe {
            let library = Library::new(SONAME).ok()?;
            let use_locks = library.get::<unsafe extern "C" fn() -> c_int>(b"evthread_use_pthreads").ok()?;
            let base_of = library
                .get::<unsafe extern "C" fn(*const c_char) -> Base>(b"pmix_progress_thread_init")
                .ok()?;
            let mut libevent = Self {
                base: ptr::null_mut(),
                base_priority_init: *library.get(b"event_base_priority_init").ok()?,
                base_foreach_event: *library.get(b"event_base_foreach_event").ok()?,
                new: *library.get(b"event_new").ok()?,
                add: *library.get(b"event_add").ok()?,
                del: *library.get(b"event_del").ok()?,
                active: *library.get(b"event_active").ok()?,
                priority_set: *library.get(b"event_priority_set").ok()?,
                get_events: *library.get(b"event_get_events").ok()?,
            };
            (use_locks() == 0).then_some(())?;
            // Without a name it gives the loop that the server shares.
            libevent.base = ptr::NonNull::new(base_of(ptr::null()))?.as_ptr();
            Some(Box::leak(Box::new(libevent)))
        }
    }
}
