use super::Framed;
use crate::step::{Failure, Layout, NodeId, Payload, Rank, RankSet, StepDescriptor, StepId};
use crate::{EventBody, Reply, Request, Ticket, Version};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::{mem, os::fd::RawFd, path::PathBuf, time::Duration};

/// From slurmstepd to the server.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Start(Box<Start>),
    /// Each local rank's CPUs, as a list such as `0-3,8`. No rank is admitted before this.
    Bindings(Vec<(Rank, String)>),
    Answer(Ticket, Result<Reply, Failure>),
    /// Read what a local rank has committed. Unless `last_chance`, wait for its first commit.
    ReadLocal {
        id: u64,
        rank: Rank,
        last_chance: bool,
    },
    /// Another step of the job has been found.
    Describe(OtherStep),
    /// Another step, with this namespace, has ended.
    Forget(StepId, String),
    /// Give an event to the local ranks.
    Raise(EventBody),
    /// Tell the local ranks that these ranks of that namespace have failed.
    Lost(String, RankSet),
    /// libpmix's own thread answers with [`Notice::Alive`]. The ranks have exited without a word from libpmix.
    Probe {
        exited: Vec<Rank>,
    },
}

/// From the server to slurmstepd, which trusts it no more than the job's owner.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// The first notice: libpmix is loaded, and about to start.
    Loaded {
        version: Version,
        /// Some versions give a fence's error to one local rank, and success to the others.
        fence_errors_reach_all: bool,
    },
    /// The second notice.
    Ready(Ready),
    /// The server cannot go on, for this reason.
    Failed(String),
    Request(Ticket, Request),
    Client(Rank, ClientEvent),
    /// The answer to [`Command::ReadLocal`]; `None` if the rank has committed nothing.
    LocalData {
        id: u64,
        data: Option<Bytes>,
    },
    /// What the rank has committed so far, to be served when the server has ended.
    Saved(Rank, #[serde(skip)] Bytes),
    /// The rank's client has gone, and has committed nothing beyond what is saved.
    SavedAll(Rank),
    /// A line for the user.
    Warning(String),
    /// A line for the user, if libpmix reports an error.
    WarningOnError(String),
    KnownBug(KnownBug),
    /// A rank's socket has been used since the last probe.
    Activity,
    /// Of the probe's ranks, those whose last bytes libpmix has yet to read.
    Alive {
        unread: Vec<Rank>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClientEvent {
    Connected,
    Finalized,
    /// The connection closed without a finalize.
    Disconnected,
}

/// A bug of libpmix that may explain the server's failure, with its remedy.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum KnownBug {
    Crashes(String),
    /// A call has been made that can make libpmix loop for ever, once this time has passed.
    Spins(String, Duration),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub step: LocalStep,
    /// The site's libpmix files, the default first.
    pub libraries: Vec<PathBuf>,
    /// The leading numbers of the version that the job wants among those.
    pub library_version: Option<Vec<u16>>,
    /// libpmix's own directory.
    pub directory: PathBuf,
    /// The node's hardware as hwloc's XML, unless discovery has failed.
    pub topology: Option<String>,
    pub share_topology: bool,
    /// The step goes on without ranks that die.
    pub survives_losses: bool,
    /// Inherited: a TCP listener for the ranks, in the node's network namespace.
    pub listener: RawFd,
    /// Inherited: a `sock_diag` socket in that namespace, if the kernel has them.
    pub socket_owners: Option<RawFd>,
    /// Inherited: a pipe that takes the number of the signal by which the server crashes.
    pub crash_pipe: RawFd,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    /// For each local rank in turn, the variables by which it finds the server.
    pub environments: Vec<Vec<(String, String)>>,
    /// The kernel's id for libpmix's thread.
    pub thread: i32,
}

/// The step that this node serves.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct LocalStep {
    pub job: u32,
    pub id: StepId,
    pub namespace: String,
    pub layout: Layout,
    pub node: NodeId,
    /// The allocation's slots.
    pub universe: u32,
    /// The namespace and rank that spawned the step.
    pub parent: Option<(String, u32)>,
    pub uid: u32,
    pub gid: u32,
    pub working_directory: String,
    pub scratch_base: PathBuf,
    pub scratch: PathBuf,
}

impl LocalStep {
    pub fn local_ranks(&self) -> &[Rank] {
        self.layout.ranks_on(self.node)
    }

    pub fn node_name(&self) -> &str {
        self.layout.name(self.node).unwrap_or_default()
    }
}

/// Another step of the job, without its secret.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct OtherStep {
    pub id: StepId,
    pub namespace: String,
    pub layout: Layout,
}

impl From<&StepDescriptor> for OtherStep {
    fn from(descriptor: &StepDescriptor) -> Self {
        Self { id: descriptor.id, namespace: descriptor.namespace.clone(), layout: descriptor.layout.clone() }
    }
}

impl Command {
    fn data(&mut self) -> Option<&mut Payload> {
        match self {
            Self::Answer(_, Ok(Reply::Collective { data, .. } | Reply::Data(data))) => Some(data),
            _ => None,
        }
    }
}

impl Framed for Command {
    /// The server takes whatever slurmstepd sends.
    const HEADER_BYTES: u64 = u32::MAX as u64;

    fn take_data(&mut self) -> Payload {
        self.data().map(mem::take).unwrap_or_default()
    }

    fn put_data(&mut self, data: Bytes) -> Option<()> {
        self.data().map(|place| *place = data.into())
    }
}

impl Notice {
    fn data(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Request(_, Request::Collective(collective)) => Some(&mut collective.data),
            Self::LocalData { data: Some(data), .. } | Self::Saved(_, data) => Some(data),
            _ => None,
        }
    }
}

impl Framed for Notice {
    const HEADER_BYTES: u64 = crate::step::limits::HEADER_BYTES;

    fn take_data(&mut self) -> Payload {
        self.data().map(mem::take).unwrap_or_default().into()
    }

    fn put_data(&mut self, data: Bytes) -> Option<()> {
        self.data().map(|place| *place = data)
    }
}
