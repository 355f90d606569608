use crate::step::{Failure, Peer, StepDescriptor, StepId};
use fenceline_common::{EventBody, Name, NameId, NameRequest, TaskInfo};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Rare traffic within a step, which goes along its tree instead of opening links.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Routed {
    Name {
        id: u64,
        request: NameRequest,
    },
    NameReply {
        id: u64,
        result: Result<Vec<Name>, Failure>,
    },
    /// To the publisher's node: the name lasted until its first read, and has been read.
    NameRead(NameId),
    /// To the next node towards the head: a request has waited this long.
    NameWaits(std::time::Duration),
    ProcTable {
        id: u64,
    },
    ProcTableReply {
        id: u64,
        tasks: Vec<TaskInfo>,
    },
    /// The rest are for the head.
    Introduced(Introduction),
    /// Whether a failure of that step is to end this one.
    Connection {
        step: StepId,
        connected: bool,
    },
    NotifyJob(Notification),
}

/// Between the heads of two steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HeadMessage {
    Welcome { descriptor: Arc<StepDescriptor>, names: Vec<Name> },
    Published(Vec<Name>),
    Removed(Vec<NameId>),
    NameRead(NameId),
    Event(Notification),
    StepExit { clean: bool },
}

/// The first message from another step. It comes through Slurm, which proves that a slurmstepd sent it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Introduction {
    pub job: u32,
    pub head: Peer,
    pub descriptor: Arc<StepDescriptor>,
}

impl Introduction {
    /// Tells it from other things on the socket that Slurm forwards to. The wire version follows.
    pub const PREFIX: &[u8] = b"FLMEETME";
}

/// A rank's event, on its way to other nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notification {
    /// Where it was raised, and that node's number for it.
    pub id: (Peer, u64),
    pub body: EventBody,
}
