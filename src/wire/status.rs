//! What `fenceline status` asks, and what a node answers.

use serde::{Deserialize, Serialize};
use std::time::Duration;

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

/// The answer is the node's name and an `Inspection`. A node of the first release gives none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InspectRequest {
    pub reply_to: StatusRequest,
    pub subject: SurveySubject,
    /// The node answers with what it has after this long.
    pub time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SurveySubject {
    /// The details of the node's own ranks.
    Ranks,
    /// The stacks of all ranks, which the node collects over the step's tree.
    StepStacks,
    /// The stacks of the node's own ranks.
    NodeStacks,
}

impl InspectRequest {
    pub const PREFIX: &[u8] = b"FLINSPCT";
}
