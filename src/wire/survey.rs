use super::Presence;
use crate::step::{Key, Peer, RankSet};
use serde::{Deserialize, Serialize};
use std::time::Duration;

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
