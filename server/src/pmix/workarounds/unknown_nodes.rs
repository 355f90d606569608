//! When the host answers `PMIx_Resolve_nodes` with an error, libpmix's `pmix_server_locally_resolve_node` searches
//! its own store, for a namespace that it never initialises. It may then list the nodes of all steps for an unknown
//! one. A success without results reaches the rank as "not found".
//!
//! Versions: 5.0.7 to 6.1.0.
//! Test: `several_steps::steps_resolve_each_other_before_and_after_they_connect`.

use crate::{sys, version::Version};

/// The status for a step whose nodes are not known.
pub fn status(version: Version) -> sys::pmix_status_t {
    if version.is_among(Version(5, 0, 7), Version(6, 1, 0)) {
        sys::PMIX_SUCCESS
    } else {
        sys::PMIX_ERR_NOT_FOUND
    }
}
