//! What a node's server finds out about its ranks, when it is asked to look.

use crate::stacks::Stacks;
use crate::step::Rank;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The ranks whose tasks run, each with the task's process id.
pub type Tasks = Vec<(Rank, i32)>;

/// The ranks whose last call is unanswered. For PMIx this is inferred from their sockets.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waits {
    /// Each with the age of its call.
    pub ranks: Vec<(Rank, Duration)>,
    /// A few of libpmix's messages get no answer. This says that some rank's main thread also behaves as in a wait.
    pub is_confirmed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankDetail {
    pub rank: Rank,
    /// Under a wrapper, this is the MPI program and not the task.
    pub pid: i32,
    pub kernel_state: String,
    /// Of one core, while the server looked.
    pub cpu_percent: u32,
    /// The age of its unanswered call.
    pub waited: Option<Duration>,
}

/// A request is for one of the two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub ranks: Vec<RankDetail>,
    pub stacks: Stacks,
}
