//! The step's keys and values. A put is seen on its own node at once, and on other nodes after a barrier.

use super::call::Refusal;
use bytes::{Buf, BufMut, Bytes};
use fenceline_common::step::{NodeId, RankSet};
use std::collections::{HashMap, VecDeque};

/// What this node's ranks may have stored, and again what they may have put since their last barrier.
const LOCAL_BYTES: usize = 256 << 20;
/// What an entry costs beside its text.
const ENTRY_BYTES: usize = 64;

pub type Entry = (Bytes, Bytes);

#[derive(Default)]
pub struct Store {
    values: HashMap<Bytes, Bytes>,
    stored_bytes: usize,
    /// The local puts that some node may lack, oldest first.
    recent: VecDeque<Entry>,
    recent_bytes: usize,
    /// How many puts came before those.
    older: usize,
    /// For each group that has had a barrier, how many puts it has been sent.
    sent: HashMap<RankSet, usize>,
}

impl Store {
    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(|value| &value[..])
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), Refusal> {
        let entry = (Bytes::copy_from_slice(key), Bytes::copy_from_slice(value));
        if self.stored_bytes.max(self.recent_bytes) + size(&entry) > LOCAL_BYTES {
            return Err(Refusal::StoreFull(LOCAL_BYTES));
        }
        self.recent_bytes += size(&entry);
        self.stored_bytes += size(&entry);
        if let Some(old) = self.values.insert(entry.0.clone(), entry.1.clone()) {
            self.stored_bytes = self.stored_bytes.saturating_sub(size(&(entry.0.clone(), old)));
        }
        self.recent.push_back(entry);
        Ok(())
    }

    /// Stores what needs no passing on: another node's puts, or what every node is given at the start.
    pub fn extend(&mut self, entries: impl IntoIterator<Item = Entry>) {
        self.values.extend(entries);
    }

    /// The puts that the group has not been sent. Once the whole step has them, they are forgotten.
    pub fn take_news(&mut self, group: &RankSet, is_whole_step: bool) -> Vec<Entry> {
        let end = self.older + self.recent.len();
        if is_whole_step {
            self.older = end;
            self.recent_bytes = 0;
            self.sent.clear();
            return self.recent.drain(..).collect();
        }
        let start = self.sent.insert(group.clone(), end).unwrap_or(self.older);
        self.recent.range(start - self.older..).cloned().collect()
    }
}

fn size((key, value): &Entry) -> usize {
    key.len() + value.len() + ENTRY_BYTES
}

/// A node's part of a collective: its id, its count of entries, and each key and value behind its length.
pub fn pack(node: NodeId, entries: &[Entry]) -> Bytes {
    let mut block = Vec::new();
    if !entries.is_empty() {
        block.put_u32(node.0);
        block.put_u32(entries.len() as u32);
    }
    for text in entries.iter().flat_map(|(key, value)| [key, value]) {
        block.put_u16(text.len() as u16);
        block.put_slice(text);
    }
    block.into()
}

/// Splits a collective's result into the nodes' parts. `None` if it is not such a result.
pub fn unpack(mut data: Bytes) -> Option<Vec<(NodeId, Vec<Entry>)>> {
    fn text(data: &mut Bytes) -> Option<Bytes> {
        let length = usize::from(data.try_get_u16().ok()?);
        (length <= data.len()).then(|| data.split_to(length))
    }
    let mut blocks = Vec::new();
    while !data.is_empty() {
        let (node, count) = (data.try_get_u32().ok()?, data.try_get_u32().ok()?);
        let entries = (0..count).map(|_| text(&mut data).zip(text(&mut data)));
        blocks.push((NodeId(node), entries.collect::<Option<_>>()?));
    }
    Some(blocks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_is_sent_each_put_once() {
        let (pair, all) = (RankSet::from(0..2), RankSet::from(0..4));
        let keys = |entries: Vec<Entry>| Vec::from_iter(entries.into_iter().map(|entry| entry.0));
        let mut store = Store::default();
        store.put(b"a", b"1").unwrap();
        assert_eq!(keys(store.take_news(&pair, false)), ["a"]);
        store.put(b"b", b"2").unwrap();
        assert_eq!(keys(store.take_news(&pair, false)), ["b"]);
        assert_eq!(keys(store.take_news(&all, true)), ["a", "b"]);
        store.put(b"c", b"3").unwrap();
        assert_eq!(keys(store.take_news(&pair, false)), ["c"]);
    }

    #[test]
    fn a_result_that_is_cut_short_is_refused() {
        let entries = vec![(Bytes::from("key"), Bytes::from("value"))];
        let block = pack(NodeId(3), &entries);
        assert_eq!(unpack(block.clone()), Some(vec![(NodeId(3), entries)]));
        assert!((1..block.len()).all(|length| unpack(block.slice(..length)).is_none()));
    }
}
