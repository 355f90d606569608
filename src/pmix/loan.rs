//! Has libpmix's own thread do work of ours, as one more event of its libevent loop.

use super::{Libpmix, library::SONAME};
use libloading::os::unix::Library;
use std::{
    ffi::{c_char, c_int, c_short, c_void},
    os::fd::{IntoRawFd, OwnedFd},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

const EV_READ: c_short = 0x02;
const EV_WRITE: c_short = 0x04;
const EV_PERSIST: c_short = 0x10;

/// Is told whether the descriptor is readable, and returns whether to go on. It must not panic.
pub type Work = Box<dyn Fn(bool) -> bool + Send + Sync>;

type Callback = unsafe extern "C" fn(c_int, c_short, *mut c_void);
type EventBase = unsafe extern "C" fn(*const c_char) -> *mut c_void;
type EventNew = unsafe extern "C" fn(*mut c_void, c_int, c_short, Callback, *const c_void) -> *mut c_void;
type EventAdd = unsafe extern "C" fn(*mut c_void, *const libc::timeval) -> c_int;

/// It lasts as long as the process, as libpmix's server does.
pub struct Loan {
    work: Work,
    event: AtomicPtr<c_void>,
    activate: unsafe extern "C" fn(*mut c_void, c_int, c_short),
    delete: unsafe extern "C" fn(*mut c_void) -> c_int,
}

impl Loan {
    /// Call once the server runs. `None` if this libpmix is not known to allow it, or uses libev.
    pub fn take(libpmix: &Libpmix, watched: OwnedFd, work: Work) -> Option<&'static Self> {
        libpmix.version.event_loop_is_known().then_some(())?;
        // SAFETY: the library is open already and stays so, and a look-up in it also finds its own libevent.
        // The types are those of libevent 2 and of the libpmix versions that were checked.
        unsafe {
            let library = Library::new(SONAME).ok()?;
            let base = *library.get::<EventBase>(b"pmix_progress_thread_init").ok()?;
            let new = *library.get::<EventNew>(b"event_new").ok()?;
            let add = *library.get::<EventAdd>(b"event_add").ok()?;
            let (activate, delete) = (*library.get(b"event_active").ok()?, *library.get(b"event_del").ok()?);
            // Without a name it gives the loop of the thread that is running.
            let base = ptr::NonNull::new(base(ptr::null()))?;
            let loan: &Self =
                Box::leak(Box::new(Self { work, event: AtomicPtr::default(), activate, delete }));
            let context = ptr::from_ref(loan).cast();
            let event = new(base.as_ptr(), watched.into_raw_fd(), EV_READ | EV_PERSIST, run, context);
            loan.event.store(event, Ordering::Release);
            (!event.is_null() && add(event, ptr::null()) == 0).then_some(loan)
        }
    }

    /// The work runs soon, but never within this call.
    pub fn ring(&self) {
        // SAFETY: the event is never freed, and libevent locks.
        unsafe { (self.activate)(self.event.load(Ordering::Acquire), EV_WRITE.into(), 0) }
    }
}

unsafe extern "C" fn run(_: c_int, reasons: c_short, loan: *mut c_void) {
    // SAFETY: this is the pointer that `take` gave.
    let loan = unsafe { &*loan.cast::<Loan>() };
    if !(loan.work)(reasons & EV_READ != 0) {
        // SAFETY: an event may be deleted in its own callback.
        unsafe { (loan.delete)(loan.event.load(Ordering::Acquire)) };
    }
}
