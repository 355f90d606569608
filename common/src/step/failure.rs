use super::{Peer, Proc, StepId};
use serde::{Deserialize, Serialize};

/// How a task ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    /// Slurm took the status before it could be read.
    Unknown,
}

impl Exit {
    pub fn signal_name(signal: u8) -> String {
        nix::sys::signal::Signal::try_from(i32::from(signal))
            .map_or(format!("signal {signal}"), |signal| signal.to_string())
    }

    /// The code that a shell would give.
    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
            Self::Unknown => 1,
        }
    }
}

/// Why a rank will never enter another collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Loss {
    /// It finalized and exited, which is a fault only if a collective needs it.
    Finished(Exit),
    NeverConnected(Exit),
    Unfinalized(Exit),
    /// Its PMIx client went away unfinalized while the task, perhaps a script, ran on.
    Disconnected,
}

impl Loss {
    pub fn exit(self) -> Option<Exit> {
        match self {
            Self::Finished(exit) | Self::NeverConnected(exit) | Self::Unfinalized(exit) => Some(exit),
            Self::Disconnected => None,
        }
    }
}

/// Why a request was not served.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    RankLost(Proc, Loss),
    NodeLost(Peer),
    /// The step has ended, or never existed.
    StepGone(StepId),
    /// libpmix on this node dropped a member from the collective.
    Incomplete(Peer),
    /// The caller's own `PMIX_TIMEOUT` passed.
    Timeout,
    CollectMismatch {
        collecting: Peer,
        not_collecting: Peer,
    },
    MembershipMismatch(Peer, Peer),
    NoSuchRank(Proc),
    /// No member of the set is on the caller's node.
    NotAMember,
    /// The set names a namespace that is not one of this job's.
    ForeignNamespace,
    /// The caller requires a directive that is not offered.
    Unsupported,
    NotFound,
    /// Only a root of an earlier release gives this.
    NoSuchGroup,
    /// This node leads as many live groups as it may.
    OutOfContextIds(Peer),
    DuplicateName,
    TooManyNames,
    SpawnFailed,
    TooLarge {
        bytes: u64,
    },
    RankDataTooLarge(Proc),
    TooManyEarlyRounds(Peer),
    TooManyRequests(Peer),
    /// Of those that wait for srun or the controller.
    TooManyCalls(Peer),
    /// The step is shutting down.
    Ending,
    /// Some members speak PMI and others PMIx, so they can never meet.
    MixedProtocols,
}

impl Failure {
    /// MPI libraries tend to drop such an error, so the user gets a line as well.
    pub fn is_callers_mistake(&self) -> bool {
        matches!(self, Self::NoSuchRank(_) | Self::NotAMember | Self::ForeignNamespace | Self::Unsupported)
    }
}
