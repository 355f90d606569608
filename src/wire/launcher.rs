//! What a node asks of srun, and what srun answers.

use super::{Report, SpawnPlan, Spawned};
use crate::step::{Algorithm, NodeId};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The topic of an [`LauncherRequest::End`] for an abort, which a death on another node may have provoked.
pub const ABORT_TOPIC: &str = "an abort";
/// The same for a rank's death by a signal.
pub const DEATH_TOPIC: &str = "a death";
/// The topic of a [`LauncherRequest::Report`] that srun adds to its next line, and the words that say it in any line.
pub const OUT_OF_MEMORY: &str = "the step ran out of memory";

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
    /// Whether srun is to wait for this node when the last task has ended, since a report may still come.
    Linger(bool),
    /// Has Slurm cancelled the step?
    AskCancelled,
    /// What the controller has said to the node that was to call it.
    TellCancelled(bool),
    /// Is this node to have the controller kill the step? `Done` means that another one does.
    AskToKill,
}

impl LauncherRequest {
    /// An srun of the first release hangs up on these, and the node does without.
    pub fn is_optional(&self) -> bool {
        matches!(self, Self::Linger(_) | Self::AskCancelled | Self::TellCancelled(_) | Self::AskToKill)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LauncherReply {
    Done,
    Spawned(Result<Spawned, String>),
    /// This node is the first to ask.
    CallController,
    Cancelled(bool),
}
