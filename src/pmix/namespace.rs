//! Namespace names, and the processes in them.

use super::{info, sys};
use crate::step::{Rank, Secret, StepId};
use crate::wire::handshake;
use std::ffi::{CStr, c_char};

/// libpmix believes the uid that a client claims, but it does check the namespace. So the name holds a
/// part that only the job's user can know. Open MPI hashes the name to 16 bits and adds the number
/// after the `@`, which keeps a job's steps apart.
pub fn namespace_of(job: u32, step: StepId, secret: &Secret) -> String {
    let unguessable = hex::encode(&handshake::sign(secret, "namespace", &[])[..16]);
    format!("slurm.pmix.{job}.{step}.{unguessable}@{}", step.0 % 0x7fff + 1)
}

/// The step of `job` that the name belongs to.
pub(super) fn step_of(job: u32, namespace: &CStr) -> Option<StepId> {
    let mut parts = namespace.to_str().ok()?.strip_prefix("slurm.pmix.")?.split('.');
    (parts.next()?.parse() == Ok(job)).then(|| parts.next()?.parse().ok().map(StepId))?
}

pub(super) fn proc(namespace: &str, rank: u32) -> sys::pmix_proc_t {
    sys::pmix_proc_t { nspace: info::fixed(namespace.as_bytes()), rank }
}

pub(super) fn name_in(field: &[c_char]) -> &CStr {
    // SAFETY: `c_char` and `u8` have one layout.
    let bytes = unsafe { std::slice::from_raw_parts(field.as_ptr().cast(), field.len()) };
    CStr::from_bytes_until_nul(bytes).unwrap_or_default()
}

/// `None` for the values that stand for sets of ranks, or for none.
pub(super) fn single_rank(rank: u32) -> Option<Rank> {
    (rank < crate::step::limits::RANKS).then_some(Rank(rank))
}
