//! Has libpmix's own thread do work of ours, as one more event of its loop.

use super::libevent::{EV_PERSIST, EV_READ, EV_WRITE, Libevent};
use std::{
    ffi::{c_int, c_short, c_void},
    os::fd::{IntoRawFd, OwnedFd},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

/// Is told whether the descriptor is readable, and returns whether to go on. It must not panic.
pub type Work = Box<dyn Fn(bool) -> bool + Send + Sync>;

/// It lasts as long as the process, as libpmix's server does.
pub struct Loan {
    libevent: &'static Libevent,
    work: Work,
    event: AtomicPtr<c_void>,
}

impl Loan {
    pub(super) fn take(libevent: &'static Libevent, watched: OwnedFd, work: Work) -> Option<&'static Self> {
        let loan: &Self = Box::leak(Box::new(Self { libevent, work, event: AtomicPtr::default() }));
        let (descriptor, context) = (watched.into_raw_fd(), ptr::from_ref(loan).cast());
        // SAFETY: the descriptor and the context are never freed.
        unsafe {
            let event = (libevent.new)(libevent.base, descriptor, EV_READ | EV_PERSIST, run, context);
            loan.event.store(event, Ordering::Release);
            (!event.is_null() && (libevent.add)(event, ptr::null()) == 0).then_some(loan)
        }
    }

    /// The work runs soon, but never within this call.
    pub fn ring(&self) {
        // SAFETY: the event is never freed, and libevent locks.
        unsafe { (self.libevent.active)(self.event.load(Ordering::Acquire), EV_WRITE.into(), 0) }
    }
}

unsafe extern "C" fn run(_: c_int, reasons: c_short, loan: *mut c_void) {
    // SAFETY: this is the pointer that `take` gave.
    let loan = unsafe { &*loan.cast::<Loan>() };
    if !(loan.work)(reasons & EV_READ != 0) {
        // SAFETY: an event may be deleted in its own callback.
        unsafe { (loan.libevent.del)(loan.event.load(Ordering::Acquire)) };
    }
}
