//! Messages that a node may leave unread, since no job needs them to finish.
//!
//! The first release ends a step on any message that it does not know. So these travel as the answer to a get with
//! the number 0, which no node asks, and every release drops.

use super::{Message, Note, Snapshot, decode, encode};
use crate::step::{Rank, RankSet};
use bytes::Bytes;
use fenceline_common::stacks::Stacks;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// All go between neighbours in the step's tree. New variants go last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Optional {
    /// Asks for the stacks of the receiver and of all nodes beyond it, within `budget`.
    SampleStacks {
        id: u64,
        budget: Duration,
    },
    Stacks {
        id: u64,
        stacks: Stacks,
    },
    /// Towards the head, which is to print the step's stacks.
    StacksWanted,
    /// From the head to every node.
    StacksShown,
    /// To every node.
    Signal {
        ranks: RankSet,
        signal: i32,
    },
    /// Towards the head, for the step log.
    Note(Note),
    /// A [`Snapshot`] that the receiver has not asked for, and is likely to.
    Pushed {
        rank: Rank,
        epoch: u64,
        /// How much longer it may be used.
        life: Duration,
        data: Bytes,
    },
}

impl From<Optional> for Message {
    fn from(message: Optional) -> Self {
        Self::Fetched { id: 0, result: Ok(Snapshot { epoch: 0, data: Bytes::from(encode(&message)).into() }) }
    }
}

impl Message {
    pub fn is_optional(&self) -> bool {
        matches!(self, Self::Fetched { id: 0, .. })
    }

    /// `None` too for one of a later release.
    pub fn optional(&self) -> Option<Optional> {
        match self {
            Self::Fetched { id: 0, result: Ok(snapshot) } => decode(&snapshot.data.joined()).ok(),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_of_a_later_release_is_left_unread() {
        assert_eq!(Message::from(Optional::StacksShown).optional(), Some(Optional::StacksShown));
        let data = Bytes::from_static(&[99, 1, 2]).into();
        let later = Message::Fetched { id: 0, result: Ok(Snapshot { epoch: 0, data }) };
        assert!(later.is_optional() && later.optional().is_none());
    }
}
