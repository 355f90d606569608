use crate::step::{Peer, Proc};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Who may see a name, or whose names a lookup considers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Range {
    Process,
    Node,
    Step,
    Job,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Persistence {
    FirstRead,
    /// Until its publisher exits.
    Process,
    /// There is no daemon to keep a name longer.
    Step,
}

/// The publisher's node, and that node's number for the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NameId(pub Peer, pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Client {
    pub proc: Proc,
    pub namespace: String,
    /// Steps number their nodes differently, so nodes are compared by name.
    pub node: String,
}

impl Range {
    pub fn joins(self, one: &Client, other: &Client) -> bool {
        match self {
            Self::Process => one.proc == other.proc,
            Self::Node => one.node == other.node,
            Self::Step => one.proc.step == other.proc.step,
            Self::Job => true,
        }
    }

    pub fn crosses_steps(self) -> bool {
        matches!(self, Self::Node | Self::Job)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    pub id: NameId,
    pub key: Bytes,
    /// As libpmix packed it.
    pub value: Bytes,
    pub owner: Client,
    pub range: Range,
    pub persistence: Persistence,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lookup {
    pub keys: Vec<Bytes>,
    pub range: Range,
    /// Wait until this many of the keys are there.
    pub wait_for: usize,
    pub timeout: Option<Duration>,
}

/// To the step's head, which keeps the directory. Each may be repeated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NameRequest {
    Publish(Vec<Name>),
    Lookup(Client, Lookup),
    Remove(Vec<NameId>),
}
