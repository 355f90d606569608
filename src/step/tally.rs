use super::{Payload, Peer};
use serde::{Deserialize, Serialize};
use std::{fmt, time::Duration};

/// How a round's data travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    Tree,
    Ring,
    Bruck,
    /// A binary tree that enters each switch once. A wide one would have its leaders send large data many times over.
    SwitchTree,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tree => "tree",
            Self::SwitchTree => "tree of switches",
            Self::Ring => "ring",
            Self::Bruck => "bruck",
        })
    }
}

/// What the nodes of one subtree bring to a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// A node that collects data, and one that does not. Both at once are a disagreement.
    pub collecting: Option<Peer>,
    pub not_collecting: Option<Peer>,
    pub wants_context_id: bool,
    /// Each node's data size, in tree order. Empty stands for all zeros.
    pub sizes: Vec<u64>,
    /// The data itself, in tree order, while it is small. Otherwise empty.
    #[serde(skip)]
    pub data: Payload,
    /// How long the first node had waited when this was sent.
    pub waited: Duration,
    pub last_to_arrive: Peer,
}

impl Tally {
    pub fn total(&self) -> u64 {
        self.sizes.iter().fold(0, |sum, size| sum.saturating_add(*size))
    }

    pub fn carries_all_data(&self) -> bool {
        self.data.len() as u64 == self.total()
    }

    /// The memory that the tally holds.
    pub fn weight(&self) -> usize {
        size_of_val(&self.sizes[..]) + self.data.len()
    }
}
