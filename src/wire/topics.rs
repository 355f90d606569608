use fenceline_common::Report;
use sha2::{Digest, Sha256};
use std::collections::HashSet;

/// Past this many topics, reports on new ones are dropped.
const MOST_TOPICS: usize = 1 << 16;

/// Lets one report on each topic through. It keeps digests, since a topic may be long.
#[derive(Default)]
pub struct Topics(HashSet<[u8; 32]>);

impl Topics {
    pub fn is_first(&mut self, report: &Report) -> bool {
        let Some(topic) = &report.topic else { return true };
        self.0.len() < MOST_TOPICS && self.0.insert(Sha256::digest(topic).into())
    }
}
