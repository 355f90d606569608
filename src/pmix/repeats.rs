//! At every collecting fence libpmix hands over all that the node's ranks have ever committed. This takes
//! out what the fence's members already have.
//!
//! In versions 4 and 5 that is done key by key. Data that is not understood is compared as a whole.

use super::fence_data::{self, Item, NodeData, RankData};
use super::{Libpmix, buffer::Packer};
use crate::step::{ProcList, Rank};
use bytes::Bytes;
use std::collections::HashMap;

/// A rank and one of its keys; or neither, for a node's whole data.
type Slot = (Option<Rank>, Bytes);

struct Sent {
    value: Bytes,
    /// The members of a fence that delivered this value.
    audience: Option<u64>,
    /// Tells this value from any other that the slot has had.
    edition: u64,
}

/// What a fence carries, to be confirmed when it succeeds.
pub struct Receipt {
    audience: u64,
    carried: Vec<(Slot, u64)>,
}

#[derive(Default)]
pub struct Repeats {
    sent: HashMap<Slot, Sent>,
    editions: u64,
    /// The last subset that fenced, and its number. The whole step is 0.
    subset: (ProcList, u64),
}

impl Repeats {
    /// `subset` is `None` for the whole step.
    pub fn trim(&mut self, libpmix: &Libpmix, data: &Bytes, subset: Option<&ProcList>) -> (Bytes, Receipt) {
        if let Some(subset) = subset.filter(|&subset| *subset != self.subset.0) {
            self.subset = (subset.clone(), self.subset.1 + 1);
        }
        let mut receipt = Receipt { audience: subset.map_or(0, |_| self.subset.1), carried: Vec::new() };
        let mut nodes = fence_data::nodes(data);
        let node = nodes
            .next()
            .flatten()
            .filter(|_| libpmix.version.fence_data_is_known() && nodes.next().is_none());
        let Some((node, mut ranks)) = node.as_ref().and_then(|node| Some((node, by_rank(libpmix, node)?)))
        else {
            self.sent.retain(|slot, _| slot.0.is_none());
            let is_news = self.is_news((None, Bytes::new()), data, &mut receipt);
            return (if is_news { data.clone() } else { Bytes::new() }, receipt);
        };
        self.sent.remove(&(None, Bytes::new()));
        let mut dropped = false;
        for (rank, items) in &mut ranks {
            let before = items.len();
            items.retain(|item| {
                let slot = (Some(rank.rank), Bytes::copy_from_slice(item.key.to_bytes()));
                self.is_news(slot, item.packed_value, &mut receipt)
            });
            dropped |= items.len() < before;
        }
        ranks.retain(|(_, items)| !items.is_empty());
        let trimmed = if ranks.is_empty() {
            Some(Bytes::new())
        } else {
            dropped.then(|| assemble(libpmix, node.head, &ranks)).flatten()
        };
        (trimmed.unwrap_or_else(|| data.clone()), receipt)
    }

    fn is_news(&mut self, slot: Slot, value: &[u8], receipt: &mut Receipt) -> bool {
        let edition = match self.sent.get(&slot).filter(|sent| sent.value == value) {
            Some(sent) if sent.audience == Some(0) || sent.audience == Some(receipt.audience) => {
                return false;
            }
            Some(sent) => sent.edition,
            None => {
                self.editions += 1;
                self.sent.insert(
                    slot.clone(),
                    Sent { value: Bytes::copy_from_slice(value), audience: None, edition: self.editions },
                );
                self.editions
            }
        };
        receipt.carried.push((slot, edition));
        true
    }

    pub fn confirm(&mut self, receipt: Receipt) {
        for (slot, edition) in receipt.carried {
            if let Some(sent) =
                self.sent.get_mut(&slot).filter(|sent| sent.edition == edition && sent.audience != Some(0))
            {
                sent.audience = Some(receipt.audience);
            }
        }
    }

    /// The rank's data (or with `None`, everyone's) has gone out another way, so others may hold
    /// values that no fence has seen.
    pub fn forget(&mut self, rank: Option<Rank>) {
        self.sent.retain(|slot, _| rank.is_some() && slot.0.is_some() && slot.0 != rank);
    }
}

fn by_rank<'a>(libpmix: &'a Libpmix, node: &'a NodeData<'_>) -> Option<Vec<(RankData<'a>, Vec<Item<'a>>)>> {
    let with_items =
        |rank: RankData<'a>| rank.items(libpmix).collect::<Option<_>>().map(|items| (rank, items));
    node.ranks().map(|rank| with_items(rank?)).collect()
}

fn assemble(libpmix: &Libpmix, head: &[u8], ranks: &[(RankData<'_>, Vec<Item<'_>>)]) -> Option<Bytes> {
    let (mut inner, mut outer) = (Packer::new(libpmix), Packer::new(libpmix));
    for (rank, items) in ranks {
        let kept: Vec<_> = [rank.head].into_iter().chain(items.iter().map(|item| item.packed)).collect();
        inner.byte_object(&kept.concat())?;
    }
    outer.byte_object(&[head, inner.bytes()].concat())?;
    Some(Bytes::copy_from_slice(outer.bytes()))
}
