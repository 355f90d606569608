//! Upcalls that wait for their answers. Taking a ticket out is the only way to answer, so no upcall is
//! answered twice.

use crate::sys;
use dashmap::DashMap;
use fenceline_common::{Reply, Ticket};
use rustc_hash::FxBuildHasher;
use std::{
    collections::VecDeque,
    ffi::{CString, c_void},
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
    /// A group's construction or destruction, with its members.
    Group(sys::pmix_info_cbfunc_t, Vec<sys::pmix_proc_t>),
    /// It takes results, and there are none.
    Done(sys::pmix_info_cbfunc_t),
    Lookup(sys::pmix_lookup_cbfunc_t),
    Query(PendingQuery),
    Spawn(sys::pmix_spawn_cbfunc_t),
}

/// One key of a query, with the process set, the namespace and the node that it asks about, if any.
pub struct QueryKey {
    pub key: CString,
    pub pset: Option<CString>,
    pub namespace: Option<CString>,
    pub node: Option<CString>,
}

/// A query whose keys are answered one after the other.
pub struct PendingQuery {
    pub callback: sys::pmix_info_cbfunc_t,
    pub unanswered: VecDeque<QueryKey>,
    /// Each key has slurmstepd's reply, if it needed one.
    pub answered: Vec<(QueryKey, Option<Reply>)>,
    /// How many keys the caller asked for, including those that are not offered.
    pub asked: usize,
}

pub struct Tickets {
    waiting: DashMap<Ticket, (Callback, CallbackData), FxBuildHasher>,
    issued: AtomicU64,
}

impl Tickets {
    pub fn new() -> Self {
        // The default number of shards grows with the node's CPUs, but only two threads use this map.
        Self { waiting: DashMap::with_hasher_and_shard_amount(FxBuildHasher, 2), issued: AtomicU64::new(0) }
    }

    /// A new ticket with no callback, as for a request whose answer nobody waits for.
    pub fn issue(&self) -> Ticket {
        Ticket(self.issued.fetch_add(1, Ordering::Relaxed))
    }

    pub fn insert(&self, callback: Callback, data: *mut c_void) -> Ticket {
        let ticket = self.issue();
        self.waiting.insert(ticket, (callback, CallbackData(data)));
        ticket
    }

    /// Whether an upcall with this context is waiting already.
    pub fn holds(&self, data: *mut c_void) -> bool {
        self.waiting.iter().any(|waiting| waiting.1.0 == data)
    }

    /// libpmix can make these upcalls twice with one context, which must get one answer.
    pub fn may_be_repeated(&self, ticket: Ticket) -> bool {
        self.waiting
            .get(&ticket)
            .is_some_and(|waiting| matches!(waiting.0, Callback::OtherStep(..) | Callback::Group(..)))
    }

    pub fn take_gets_from(&self, namespace: &str) -> Vec<(sys::pmix_modex_cbfunc_t, CallbackData)> {
        let mut taken = Vec::new();
        self.waiting.retain(|_, waiting| match waiting {
            (Callback::OtherStep(callback, name), data) if name == namespace => {
                taken.push((*callback, *data));
                false
            }
            _ => true,
        });
        taken
    }

    pub fn take(&self, ticket: Ticket) -> Option<(Callback, CallbackData)> {
        self.waiting.remove(&ticket).map(|(_, waiting)| waiting)
    }
}
