use super::{Allocation, SpawnPlan, Spawned};
use crate::step::Algorithm;
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// One line of Fenceline's own, for srun's stderr.
    Diagnosis,
    /// A rank's `PMIx_Log` text, printed as it is.
    Stdout,
    Stderr,
}

/// Something for the user to read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub stream: Stream,
    /// Only the step's first report on a topic is printed.
    pub topic: Option<String>,
    pub text: String,
}

impl Report {
    pub fn on(topic: impl Into<String>, text: impl Into<String>) -> Self {
        Self { stream: Stream::Diagnosis, topic: Some(topic.into()), text: text.into() }
    }

    /// A diagnosis that is its own topic.
    pub fn once(text: impl Into<String>) -> Self {
        let text = text.into();
        Self::on(text.clone(), text)
    }
}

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
    Say(Report),
    /// The step is about to be killed, and srun is to exit with `code`.
    End {
        report: Report,
        code: u8,
    },
    Record(RoundRecord),
    Spawn(SpawnPlan, Allocation),
    /// In a spawned step: one more node's tasks have found their programs.
    Started {
        namespace: String,
        nodes: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LauncherReply {
    Done,
    Spawned(Result<Spawned, String>),
}

/// From `fenceline status`, through Slurm: send your state to this port of this host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatusRequest {
    pub version: u16,
    pub host: String,
    pub port: u16,
    /// Starts the answer, to show that it is one.
    pub token: [u8; 16],
}

/// Ranks of one node that are in one state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Awaited {
    pub node: String,
    pub ranks: String,
    pub state: String,
}

/// A collective that has waited long enough to be looked into.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitStatus {
    pub collective: String,
    pub waited: Duration,
    pub waiting_for: Vec<Awaited>,
    pub unlisted_nodes: u32,
    pub likely_deadlock: Option<String>,
}

/// One node's answer to `fenceline status`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub node: String,
    pub ranks: Vec<Awaited>,
    /// The collectives that this node leads, and those whose way up is blocked at its parent.
    pub waits: Vec<WaitStatus>,
}

impl StatusRequest {
    /// Tells a request from a peer's frames, on the socket that Slurm forwards both to.
    pub const PREFIX: &[u8] = b"FLSTATUS";
}
