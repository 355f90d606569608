//! Upcalls that wait for their answers. Taking a ticket out is the only way to answer, so no upcall is
//! answered twice.

use super::sys;
use dashmap::DashMap;
use fenceline_common::Ticket;
use rustc_hash::FxBuildHasher;
use std::{
    ffi::c_void,
    sync::atomic::{AtomicU64, Ordering},
};

/// libpmix's own context for a callback.
#[derive(Clone, Copy)]
pub struct CallbackData(pub *mut c_void);

// SAFETY: we never look behind the pointer, and libpmix takes it back on any thread.
unsafe impl Send for CallbackData {}
// SAFETY: as above.
unsafe impl Sync for CallbackData {}

pub enum Callback {
    Modex(sys::pmix_modex_cbfunc_t),
    /// A get from another step, with the namespace that it names.
    OtherStep(sys::pmix_modex_cbfunc_t, String),
    Op(sys::pmix_op_cbfunc_t),
    /// libpmix may answer by itself from that time on, and must then not be called.
    OpUntil(sys::pmix_op_cbfunc_t, std::time::Instant),
    /// With the members.
    Group(sys::pmix_info_cbfunc_t, Vec<sys::pmix_proc_t>),
    Lookup(sys::pmix_lookup_cbfunc_t),
    Query(super::upcalls::query::Inquiry),
    Spawn(sys::pmix_spawn_cbfunc_t),
}

pub struct Tickets {
    parked: DashMap<Ticket, (Callback, CallbackData), FxBuildHasher>,
    issued: AtomicU64,
}

impl Tickets {
    pub fn new() -> Self {
        // Two threads use it, however many CPUs the node has.
        Self { parked: DashMap::with_hasher_and_shard_amount(FxBuildHasher, 2), issued: AtomicU64::new(0) }
    }

    /// For a request whose answer nobody waits for.
    pub fn unparked(&self) -> Ticket {
        Ticket(self.issued.fetch_add(1, Ordering::Relaxed))
    }

    pub fn park(&self, callback: Callback, data: *mut c_void) -> Ticket {
        let ticket = self.unparked();
        self.parked.insert(ticket, (callback, CallbackData(data)));
        ticket
    }

    pub fn holds(&self, data: *mut c_void) -> bool {
        self.parked.iter().any(|parked| parked.1.0 == data)
    }

    /// libpmix can make these upcalls twice with one context, which must get one answer.
    pub fn may_be_repeated(&self, ticket: Ticket) -> bool {
        self.parked
            .get(&ticket)
            .is_some_and(|parked| matches!(parked.0, Callback::OtherStep(..) | Callback::Group(..)))
    }

    pub fn take_gets_from(&self, namespace: &str) -> Vec<(sys::pmix_modex_cbfunc_t, CallbackData)> {
        let mut taken = Vec::new();
        self.parked.retain(|_, parked| match parked {
            (Callback::OtherStep(callback, name), data) if name == namespace => {
                taken.push((*callback, *data));
                false
            }
            _ => true,
        });
        taken
    }

    pub fn take(&self, ticket: Ticket) -> Option<(Callback, CallbackData)> {
        self.parked.remove(&ticket).map(|(_, parked)| parked)
    }
}
