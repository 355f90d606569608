//! When a rank goes, libpmix's `lost_connection` ends a collective that lies within the node without telling
//! its host, and the other ranks take that for success. So a step of one node is registered with one more
//! rank than it has. libpmix takes that rank to be on another node, and so passes every collective on.
//!
//! Versions: 4.2.0 to 5.0.11. 6.0.0 and 6.1.0 have the bug too, and this has not been checked for them.
//! Test: `lost_rank::the_child_of_a_wrapper_that_runs_on`, on trixie.

use crate::pmix::info::{Infos, Value};
use crate::pmix::server::Server;
use crate::sys;
use crate::version::Version;
use fenceline_common::channel::LocalStep;

pub fn is_needed(version: Version, step: &LocalStep) -> bool {
    version.is_among(Version(4, 2, 0), Version(5, 0, 11))
        && step.layout.nodes().len() == 1
        && step.layout.size() > 1
}

/// libpmix counts a collective's members by the registered size, while ranks read the stored one. So the size is
/// registered with the extra rank, and then stored without it.
pub fn register(server: &Server, description: Infos) -> Result<(), String> {
    let size = server.step.layout.size();
    server.register(description.with(sys::PMIX_JOB_SIZE, Value::U32(size + 1)))?;
    // libpmix lets no rank connect while the extra one has no data.
    server.store(size, Infos::default().with(c"fenceline.absent", Value::Bool(true)))?;
    server.store(sys::RANK_WILDCARD, Infos::default().with(sys::PMIX_JOB_SIZE, Value::U32(size)))
}
