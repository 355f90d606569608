//! libpmix's `_mdxcbfunc` gives a fence's error to the first local rank, and success to the others. The engine
//! is told, and ends the step where a rank would take a failed fence for a good one.
//!
//! Versions: 4.2.3 to 6.1.0. Only libpmix 7 has the fix, so later releases of 4 to 6 are not trusted either.
//! Test: `lost_rank::with_the_rule_off_the_fence_fails_instead`, on trixie.

use crate::version::Version;

pub fn reach_all(version: Version) -> bool {
    !(Version(4, 2, 3)..Version(7, 0, 0)).contains(&version)
}
