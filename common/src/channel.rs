//! The messages on the socket pair between slurmstepd and `fenceline-server`.

use crate::frame::{Format, FrameError, Framed};
use crate::inspection::{Inspection, Tasks, Waits};
use crate::parts::Part;
use crate::step::{Failure, Layout, NodeId, Payload, Rank, RankSet, Settings, StepId, limits};
use crate::{EventBody, Reply, Request, Ticket};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::{os::fd::RawFd, path::PathBuf, time::Duration};

/// slurmstepd names it when it starts the server, which refuses any other than its own.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// A frame's prefix is the length alone.
const PREFIX_BYTES: usize = 4;

/// A server that crashes prints a line of this text and the signal's number. Slurm reaps any child of slurmstepd,
/// so the exit status will not do.
pub const CRASH_LINE: &str = "fatal signal ";

/// From slurmstepd to the server.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Start {
        start: Box<Start>,
        /// Inherited: a TCP listener for the ranks, in the node's network namespace.
        listener: RawFd,
        /// Inherited: a `sock_diag` socket in that namespace, if the kernel has them.
        socket_owners: Option<RawFd>,
        /// Inherited: on this, each task sends its rank and its PMI socket. `None` if PMI is turned off.
        pmi_sockets: Option<RawFd>,
    },
    /// Each local rank's CPUs. No rank is admitted before this.
    Bindings(Vec<(Rank, Affinity)>),
    Answer(Ticket, Result<Reply, Failure>),
    /// Some of a collective's result, ahead of its answer.
    Part(Part),
    /// Read what a local rank has committed. Unless `last_chance`, wait for its first commit.
    ReadLocal {
        id: u64,
        rank: Rank,
        last_chance: bool,
    },
    /// A remote rank's data, which may answer a get for that long, or until a command [outdates](Self::outdates_pushes) it.
    Pushed {
        rank: Rank,
        life: Duration,
        data: Payload,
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
    /// It is answered with [`Notice::Waits`].
    FindWaits(Tasks),
    /// Asks for the ranks' details, or for their stacks within that time.
    Inspect {
        id: u64,
        tasks: Tasks,
        stacks: Option<Duration>,
    },
    Signal(Tasks, i32),
}

impl Command {
    /// Whether this may tell a rank that another has replaced a value.
    pub fn outdates_pushes(&self) -> bool {
        matches!(self, Self::Answer(_, Ok(Reply::Collective { .. } | Reply::Names(_))) | Self::Raise(_))
    }
}

/// The CPUs on which a task may run.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Affinity {
    /// A list such as `0-3,8`.
    pub cpus: String,
    /// Whether they were chosen for this task, and are not just all that its step may use.
    pub is_bound: bool,
}

/// From the server to slurmstepd, which trusts it no more than the job's owner.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// The first notice: libpmix is loaded, and about to start.
    Loaded {
        version: [u16; 3],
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
        data: Option<Payload>,
    },
    /// What the rank has committed so far, to be served when the server has ended.
    Saved(Rank, Payload),
    /// The rank's client has gone, and has committed nothing beyond what is saved.
    SavedAll(Rank),
    /// A line for the user.
    Warning(String),
    /// A line for the user, if libpmix reports an error.
    WarningOnError(String),
    /// A line for the user, if a task dies of `SIGPIPE` or passes on a child's such death.
    WarningOnBrokenPipe(String),
    /// A line for the user when the node's last task has ended. It replaces any earlier one.
    WarningAtEnd(Option<String>),
    KnownBug(KnownBug),
    /// A rank's socket has been used since the last probe.
    Activity,
    /// Of the probe's ranks, those whose last bytes libpmix has yet to read.
    Alive {
        unread: Vec<Rank>,
    },
    Waits(Waits),
    Inspected(u64, Inspection),
    /// The first rank has connected in this protocol.
    Protocol(Protocol),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    Pmix,
    Pmi1,
    Pmi2,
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
    pub settings: Settings,
    /// libpmix's own directory.
    pub directory: PathBuf,
    /// What Slurm mounts in each rank's container, under `srun --container`.
    pub container_mount: Option<Mount>,
    /// The node's hardware as hwloc's XML, unless discovery has failed.
    pub topology: Option<String>,
    /// The directory in `/dev/shm` that the server may make, for what it shares with the ranks.
    pub shared_directory: PathBuf,
    pub program: TaskProgram,
    /// The keys and values that the spawning rank has put for this step through PMI.
    pub pmi_presets: Vec<(Vec<u8>, Vec<u8>)>,
}

/// What Slurm is about to run, from which the server tells whether the ranks can share its memory.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskProgram {
    /// As the user typed it. `None` if the node's tasks may run different programs, or run in a container.
    pub name: Option<String>,
    /// Those of the job's variables that [`Self::needs`]. The others include the step's secret.
    pub variables: Vec<(String, String)>,
}

impl TaskProgram {
    pub fn needs(variable: &str) -> bool {
        ["PATH", "LD_", "PMIX_MCA_gds", "PYXIS_"].iter().any(|start| variable.starts_with(start))
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub destination: PathBuf,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    /// The variables by which ranks find the server: those that all have, and then each local rank's own.
    pub common_variables: Vec<(String, String)>,
    pub rank_variables: Vec<Vec<(String, String)>>,
    /// Whether those send the ranks to the shared directory for the step's description.
    pub has_shared_store: bool,
    /// The step's placement in MPICH's notation.
    pub process_map: String,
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

impl Framed for Command {
    /// The server takes whatever slurmstepd sends.
    const FORMAT: Format = Format { prefix_bytes: PREFIX_BYTES, length_at: 0, longest_body: u32::MAX as u64 };
    const LONGEST_HEADER: u64 = Self::FORMAT.longest_body;

    fn data(&mut self) -> Option<&mut Payload> {
        match self {
            Self::Answer(_, Ok(Reply::Collective { data, .. } | Reply::Data(data))) => Some(data),
            Self::Part(Part { data, .. }) | Self::Pushed { data, .. } => Some(data),
            _ => None,
        }
    }
}

impl Framed for Notice {
    const FORMAT: Format =
        Format { longest_body: limits::HEADER_BYTES + limits::COLLECTIVE_BYTES, ..Command::FORMAT };

    fn data(&mut self) -> Option<&mut Payload> {
        match self {
            Self::Request(_, Request::Collective(collective)) => Some(&mut collective.data),
            Self::LocalData { data: Some(data), .. } | Self::Saved(_, data) => Some(data),
            _ => None,
        }
    }
}

pub fn to_frame(message: impl Framed) -> Result<Payload, FrameError> {
    let body = message.into_body()?;
    let mut frame = Payload::from(Bytes::copy_from_slice(&(body.len() as u32).to_be_bytes()));
    frame.append(&body);
    Ok(frame)
}

pub fn from_frame<T: Framed>(frame: &Bytes) -> Result<T, FrameError> {
    T::from_body(frame.slice(PREFIX_BYTES..))
}
