//! Local ranks' data, kept for gets that come after the node's PMIx server has ended with its last task.

use crate::step::{Budget, Rank, Reservation, limits};
use bytes::Bytes;
use std::collections::BTreeMap;

#[derive(Default)]
struct Entry {
    data: Option<(Bytes, Reservation)>,
    /// The rank may have committed more than this.
    may_be_partial: bool,
    did_not_fit: bool,
}

#[derive(Default)]
pub struct Saved {
    ranks: BTreeMap<Rank, Entry>,
    budget: Budget<{ limits::SAVED_BYTES }>,
}

/// The rank may have committed the key, but the server ended before that was saved.
#[derive(Debug, PartialEq)]
pub struct NotSaved;

impl Saved {
    pub fn client_connected(&mut self, rank: Rank) {
        self.ranks.entry(rank).or_default().may_be_partial = true;
    }

    pub fn store(&mut self, rank: Rank, data: Bytes) {
        let entry = self.ranks.entry(rank).or_default();
        entry.data = None;
        entry.data = self.budget.try_reserve(data.len() as u64).map(|room| (data, room));
        entry.did_not_fit = entry.data.is_none();
    }

    pub fn mark_complete(&mut self, rank: Rank) {
        self.ranks.entry(rank).or_default().may_be_partial = false;
    }

    /// `None` if the rank has committed nothing.
    pub fn read(&self, rank: Rank, packed_key: Option<&Bytes>) -> Result<Option<Bytes>, NotSaved> {
        let Some(entry) = self.ranks.get(&rank) else { return Ok(None) };
        let has_key = |data: &Bytes| packed_key.is_none_or(|key| memchr::memmem::find(data, key).is_some());
        let data = entry.data.as_ref().map(|(data, _)| data);
        if (entry.may_be_partial || entry.did_not_fit) && !data.is_some_and(has_key) {
            return Err(NotSaved);
        }
        Ok(data.cloned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_an_early_copy_lacks_may_have_been_committed_later() {
        let (mut saved, rank, data) = (Saved::default(), Rank(3), Bytes::from("first=1"));
        assert_eq!(saved.read(rank, None), Ok(None));
        saved.client_connected(rank);
        assert_eq!(saved.read(rank, None), Err(NotSaved));
        saved.store(rank, data.clone());
        assert_eq!(saved.read(rank, Some(&"first".into())), Ok(Some(data.clone())));
        assert_eq!(saved.read(rank, Some(&"second".into())), Err(NotSaved));
        saved.mark_complete(rank);
        assert_eq!(saved.read(rank, Some(&"second".into())), Ok(Some(data)));
    }
}
