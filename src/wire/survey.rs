use crate::step::{Key, Loss, Peer, RankSet};
use serde::{Deserialize, Serialize};
use std::{fmt, time::Duration};

/// What is known of a rank that a collective waits for, gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Presence {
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

impl fmt::Display for Presence {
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

/// A node that has not entered a collective. libpmix does not tell which of its connected ranks is
/// late, so `ranks` are the members in the gravest state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Absence {
    pub peer: Peer,
    pub ranks: RankSet,
    pub presence: Presence,
    /// Other collectives that those ranks are all in, each with its root.
    pub waits_in: Vec<(Key, Peer)>,
}

/// One subtree's answer to a survey.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// The longest wait in the subtree, if anybody waits.
    pub waited: Option<Duration>,
    pub absent: Vec<Absence>,
    /// Absent nodes beyond those listed.
    pub unlisted: u32,
}

/// One link of a chain of waits: the collective `key`, led by `root`, waits for `ranks` on `peer`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub root: Peer,
    pub key: Key,
    pub peer: Peer,
    pub ranks: RankSet,
}
