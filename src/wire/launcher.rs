//! What a node asks of srun, and what srun answers.

use super::{Report, SpawnPlan, Spawned};
use crate::step::{Algorithm, NodeId};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The topic of an [`LauncherRequest::End`] for an abort, which a death on another node may have provoked.
pub const ABORT_TOPIC: &str = "an abort";
/// The same for a rank's death by a signal.
pub const DEATH_TOPIC: &str = "a death";

/// One line of the summary.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoundRecord {
    pub collective: String,
    pub algorithm: Algorithm,
    pub bytes: u64,
    /// From the first arrival until the root had the result.
    pub time: Duration,
    pub last_node: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LauncherRequest {
    Report(Report),
    /// The step is about to be killed, and srun is to exit with `code`.
    End {
        report: Report,
        code: u8,
    },
    Record(RoundRecord),
    Spawn(SpawnPlan),
    /// In a spawned step: a node's tasks have found their programs.
    Started {
        namespace: String,
        node: NodeId,
        nodes: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LauncherReply {
    Done,
    Spawned(Result<Spawned, String>),
}
