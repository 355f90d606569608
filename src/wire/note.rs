//! What nodes tell the head, for the step's record.

use crate::step::{NodeId, Rank};
use fenceline_common::channel::Protocol;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// All ranks of the sender's subtree have connected.
    Connected,
    Protocol(Protocol),
    /// A wait for this node has been reported in this line.
    Stall(NodeId, String),
    ThroughSlurm,
    Blocked {
        from: NodeId,
        to: NodeId,
    },
    /// Slurm has ended a task, or one has failed.
    TaskEnded(Ending),
    /// Fenceline has ended the step.
    StepEnded(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Completed,
    Cancelled,
    TaskFailed,
    Aborted,
    RankLost,
    NodeLost,
    TimedOut,
    Fault,
}

/// What has gone wrong, and where.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blame {
    pub outcome: Outcome,
    pub node: Option<NodeId>,
    pub rank: Option<Rank>,
}

impl From<Outcome> for Blame {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, node: None, rank: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub blame: Blame,
    pub cause: Option<String>,
    pub code: Option<u8>,
}
