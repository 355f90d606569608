use super::{Payload, Peer};
use serde::{Deserialize, Serialize};
use std::{sync::Arc, time::Duration};

/// What the nodes of one subtree bring to a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contribution {
    /// A node that collects data, and one that does not. Both at once are a disagreement.
    pub collecting: Option<Peer>,
    pub not_collecting: Option<Peer>,
    pub wants_context_id: bool,
    /// Each node's data size, in tree order. Empty stands for all zeros.
    pub sizes: Vec<u64>,
    /// The data itself, in tree order, while it is small. Otherwise empty.
    pub data: Payload,
    /// How long the first node had waited when this was sent.
    pub waited: Duration,
    pub last_to_arrive: Peer,
}

impl Contribution {
    pub fn total(&self) -> u64 {
        self.sizes.iter().fold(0, |sum, size| sum.saturating_add(*size))
    }

    /// Where each node's data starts in the result, and then the total.
    pub fn offsets(&self) -> Arc<[u64]> {
        let ends = self.sizes.iter().scan(0, |end, size| {
            *end += size;
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }

    pub fn carries_all_data(&self) -> bool {
        self.data.len() as u64 == self.total()
    }
}
