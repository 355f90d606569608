//! Has libpmix finish what one socket has caused before it reads the next.
//!
//! When a rank's socket closes, libpmix 4 to 6 queue the end of a collective that lies within the node. If
//! a second socket closes before the queue is run, they queue it again, and free the collective twice.

use super::libevent::{EV_PERSIST, EV_READ, Event, Libevent};
use std::{
    ffi::{c_int, c_short, c_void},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

/// New events get the middle one.
const PRIORITIES: c_int = 3;
const LOWEST: c_int = PRIORITIES - 1;

pub struct SingleFile {
    libevent: &'static Libevent,
    event: AtomicPtr<c_void>,
}

impl SingleFile {
    /// # Safety
    /// The loop does not run yet.
    pub unsafe fn arrange(libevent: &'static Libevent) -> Option<Self> {
        // SAFETY: by the caller's promise; the context is never freed.
        unsafe {
            ((libevent.base_priority_init)(libevent.base, PRIORITIES) == 0).then_some(())?;
            let event =
                (libevent.new)(libevent.base, -1, 0, put_sockets_last, ptr::from_ref(libevent).cast());
            (!event.is_null() && (libevent.priority_set)(event, LOWEST) == 0)
                .then(|| Self { libevent, event: AtomicPtr::new(event) })
        }
    }

    /// The event runs when nothing else is due, and so after libpmix has begun to watch the new socket.
    pub fn rank_connected(&self) {
        // SAFETY: the event is never freed, and libevent locks.
        unsafe { (self.libevent.active)(self.event.load(Ordering::Relaxed), 0, 0) }
    }
}

unsafe extern "C" fn put_sockets_last(_: c_int, _: c_short, libevent: *mut c_void) {
    unsafe extern "C" fn list(_: *mut c_void, event: Event, events: *mut c_void) -> c_int {
        // SAFETY: this is the list below.
        unsafe { &mut *events.cast::<Vec<Event>>() }.push(event);
        0
    }
    let mut events = Vec::<Event>::new();
    // SAFETY: this is the pointer that `arrange` gave. Only this thread frees events that wait on sockets.
    unsafe {
        let libevent = &*libevent.cast::<Libevent>();
        (libevent.base_foreach_event)(libevent.base, list, ptr::from_mut(&mut events).cast());
        for event in events.into_iter().filter(|&event| (libevent.get_events)(event) == EV_READ | EV_PERSIST)
        {
            (libevent.priority_set)(event, LOWEST);
        }
    }
}
