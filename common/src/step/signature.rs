use super::ProcSet;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The type of a collective.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Fence,
    Connect,
    Disconnect,
    Construct(Arc<str>),
    Destruct(Arc<str>),
    /// PMI's fence, with the caller's tag.
    Barrier(i32),
    /// PMI's exchange between neighbours.
    Ring,
}

impl Kind {
    pub fn is_pmi(&self) -> bool {
        matches!(self, Self::Barrier(_) | Self::Ring)
    }

    pub fn group(&self) -> Option<&str> {
        match self {
            Self::Construct(name) | Self::Destruct(name) => Some(name),
            _ => None,
        }
    }
}

/// What nodes meet on: two calls with one signature belong to one series of rounds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Signature {
    pub kind: Kind,
    pub set: ProcSet,
}
