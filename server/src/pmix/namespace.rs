//! Namespace names, and the processes in them.

use super::info;
use crate::sys;
use fenceline_common::channel::LocalStep;
use fenceline_common::step::{Rank, StepId};
use std::ffi::CStr;

/// The step of `job` that the name belongs to.
pub(super) fn step_of(job: u32, namespace: &CStr) -> Option<StepId> {
    let mut parts = namespace.to_str().ok()?.strip_prefix("slurm.pmix.")?.split('.');
    if parts.next()?.parse() != Ok(job) {
        return None;
    }
    parts.next()?.parse().ok().map(StepId)
}

/// The step's servers are a namespace too, in which each has its node's number for a rank. The name has no dot,
/// because one parts it from the rank in a server's URI.
pub(super) fn of_servers(step: &LocalStep) -> String {
    format!("fenceline-{}-{}", step.job, step.id)
}

pub(super) fn proc(namespace: &str, rank: u32) -> sys::pmix_proc_t {
    sys::pmix_proc_t { nspace: info::fixed(namespace.as_bytes()), rank }
}

/// `None` for the values that stand for sets of ranks, or for none.
pub fn single_rank(rank: u32) -> Option<Rank> {
    (rank < fenceline_common::step::limits::RANKS).then_some(Rank(rank))
}
