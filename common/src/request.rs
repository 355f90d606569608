//! What ranks ask of the engine, and its replies.

use crate::step::{Failure, Kind, Loss, Payload, Proc, ProcList, Rank, RankSet, StepId};
use crate::{Lookup, Name, Persistence, Program, Range, Report, Spawned};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};
use std::{fmt, time::Duration};

/// Stands for an upcall that waits for its one answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u64);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Collective(Collective),
    Fetch {
        proc: Proc,
        packed_key: Option<Bytes>,
        refresh: bool,
        timeout: Option<Duration>,
    },
    Abort {
        rank: Rank,
        status: i32,
        message: String,
    },
    /// Pairs of a key and a packed value.
    Publish {
        rank: Rank,
        pairs: Vec<(Bytes, Bytes)>,
        range: Range,
        persistence: Persistence,
    },
    Lookup {
        rank: Rank,
        lookup: Lookup,
    },
    Unpublish {
        rank: Rank,
        keys: Vec<Bytes>,
        range: Option<Range>,
    },
    Notify {
        event: EventBody,
        whole_job: bool,
    },
    Log(Vec<Report>),
    Tasks {
        local_only: bool,
    },
    Namespaces,
    TimeLeft,

    Spawn {
        rank: Rank,
        programs: Vec<Program>,
        oversubscribe: bool,
    },
    /// Is answered once the server has been given that step's description, or the step is known to be gone.
    FindStep(StepId),
    /// For ranks of the caller's own step.
    Signal {
        ranks: RankSet,
        signal: i32,
    },
    /// The second half of a spawn. Only the engine makes it.
    #[serde(skip)]
    Adopt(Spawned),
}

impl Request {
    /// The steps that must be known to serve this.
    pub fn steps(&self) -> SmallVec<[StepId; 2]> {
        match self {
            Self::Collective(collective) => collective.procs.steps().collect(),
            Self::Fetch { proc: Proc { step, .. }, .. }
            | Self::FindStep(step)
            | Self::Adopt(Spawned { step, .. }) => smallvec![*step],
            _ => SmallVec::new(),
        }
    }
}

/// All of this node's members have entered a collective.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Collective {
    pub kind: Kind,
    pub procs: ProcList,
    pub data: Payload,
    pub collect: bool,
    pub wants_context_id: bool,
    pub timeout: Option<Duration>,
    /// libpmix gave up on a local member.
    pub incomplete: bool,
    /// The call cannot be served. The engine knows how to tell that to every local member.
    pub refusal: Option<Failure>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Collective {
        data: Payload,
        context_id: Option<u64>,
    },
    Data(Payload),
    Done,
    Names(Vec<Name>),
    Tasks(Vec<TaskInfo>),
    Namespaces(Vec<String>),
    TimeLeft(Duration),
    /// The new step's namespace.
    Spawned(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventBody {
    pub code: i32,
    pub range: u8,
    pub source: (String, u32),
    /// As libpmix packed it.
    pub info: Bytes,
}

/// One row of the process table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskInfo {
    pub rank: Rank,
    pub pid: Option<i32>,
    pub state: RankState,
    pub command: Option<String>,
}

/// What is known of a rank that a collective waits for, gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RankState {
    Exited(Loss),
    /// Nothing has ever come from its node.
    NotStarted,
    /// Its node has stopped answering, this long ago.
    Silent(Duration),
    NotConnected,
    /// Its task runs on, and may start another PMIx program.
    Finalized,
    Connected,
}

impl fmt::Display for RankState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exited(_) => "exited",
            Self::NotStarted => "not started",
            Self::Silent(_) => "silent",
            Self::NotConnected => "not yet in PMIx_Init",
            Self::Finalized => "finalized",
            Self::Connected => "connected",
        })
    }
}
