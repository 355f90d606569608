//! Ways around libpmix's crashes and wrong results. Each file names the upstream function, the versions, and
//! the cluster test that fails without it. `docs/versions.md` lists the bugs.

pub mod absent_rank;
pub mod fence_errors;
pub mod relative_ranks;
pub mod serial_closes;
pub mod timers;
pub mod tool_closes;
pub mod unknown_nodes;
pub mod unreported_loss;
