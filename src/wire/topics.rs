use fenceline_common::Report;
use sha2::{Digest, Sha256};
use std::collections::HashSet;

/// Further topics are not remembered, so their repeats get through.
const MOST_TOPICS: usize = 1 << 16;

/// Lets one report on each topic through. It keeps digests, since a topic may be long.
#[derive(Default)]
pub struct Topics(HashSet<[u8; 32]>);

impl Topics {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn is_first(&mut self, report: &Report) -> bool {
        let Some(digest) = report.topic.as_ref().map(|topic| Sha256::digest(topic).into()) else {
            return true;
        };
        if self.count() < MOST_TOPICS { self.0.insert(digest) } else { !self.0.contains(&digest) }
    }
}
