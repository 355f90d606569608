//! libpmix's `pmix_gds_base_store_modex` numbers the ranks in a collective's data by the namespaces that each
//! node happens to host, so it would give one step's data to another's ranks. A collective of several steps
//! carries no rank's data then, and direct modex does the work.
//!
//! Versions: 4.2.0 to 5.0.11. The numbering belongs to the data format of libpmix 4 and 5, so the workaround
//! covers all their releases.
//! Test: `several_steps::gets_fences_groups_and_events_cross_steps`.

use crate::pmix::{buffer, server::Server};
use fenceline_common::step::ProcList;

pub fn can_share_data(server: &Server, procs: &ProcList) -> bool {
    server.libpmix.version.major() >= 6 || procs.steps().all(|step| step == server.step.id)
}

/// A group's data is a numbered section of ranks' data, and then one of group information, which is kept.
pub fn without_rank_data<'a>(server: &Server, data: &'a [u8]) -> &'a [u8] {
    buffer::after_number_and_bytes(server.libpmix, data).unwrap_or_default()
}
