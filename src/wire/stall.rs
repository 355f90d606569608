use crate::step::{Peer, RankSet, Signature};
use fenceline_common::RankState;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A node that has not entered a collective. `ranks` are its members in the gravest state. If all are
/// connected, they are those that are likely late, or all of them where that cannot be told.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MissingNode {
    pub peer: Peer,
    pub ranks: RankSet,
    pub state: RankState,
    /// Other collectives that those ranks are all in, each with its root.
    pub waits_in: Vec<(Signature, Peer)>,
}

impl MissingNode {
    pub fn is_silent_for(&self, time: Duration) -> bool {
        matches!(self.state, RankState::Silent(silence) if silence >= time)
    }
}

/// One subtree's answer to a stall probe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StallReport {
    /// The longest wait in the subtree, if anybody waits.
    pub waited: Option<Duration>,
    pub missing: Vec<MissingNode>,
    /// Missing nodes beyond those listed.
    pub unlisted: u32,
}

/// One link of a chain of waits: the collective `signature`, led by `root`, waits for `ranks` on `peer`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub root: Peer,
    pub signature: Signature,
    pub peer: Peer,
    pub ranks: RankSet,
}
