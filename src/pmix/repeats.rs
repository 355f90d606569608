//! At every collecting fence libpmix hands over all that the node's ranks have ever committed, and
//! every server grows by each reply. This takes out what the fence's members already have.
//!
//! In versions 4 and 5 a node's data is a byte object that holds flags, perhaps a table of keys, and
//! one byte object for each rank: its number, then its keys (or their places in the table) and values.
//! In other versions the data is compared as a whole. Whatever is not understood is sent as it is.

use super::buffer::{Packer, unpack};
use super::{Libpmix, sys};
use crate::step::{ProcList, Rank};
use bytes::Bytes;
use std::{collections::HashMap, ops::Range};

const HAS_KEY_TABLE: u8 = 2;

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
    pub fn trim(&mut self, libpmix: &Libpmix, data: Bytes, subset: Option<&ProcList>) -> (Bytes, Receipt) {
        if let Some(subset) = subset.filter(|&subset| *subset != self.subset.0) {
            self.subset = (subset.clone(), self.subset.1 + 1);
        }
        let mut receipt = Receipt { audience: subset.map_or(0, |_| self.subset.1), carried: Vec::new() };
        let parsed = libpmix.version.fence_data_is_known().then(|| parse(libpmix, &data)).flatten();
        let Some((head, mut ranks)) = parsed else {
            self.sent.retain(|slot, _| slot.0.is_none());
            let is_news = self.is_news((None, Bytes::new()), &data, &mut receipt);
            return (if is_news { data } else { Bytes::new() }, receipt);
        };
        self.sent.remove(&(None, Bytes::new()));
        let mut dropped = false;
        for rank in &mut ranks {
            let before = rank.items.len();
            rank.items.retain(|item| {
                self.is_news(
                    (Some(rank.rank), item.key.clone()),
                    &rank.bytes[item.value.clone()],
                    &mut receipt,
                )
            });
            dropped |= rank.items.len() < before;
        }
        ranks.retain(|rank| !rank.items.is_empty());
        let trimmed = if ranks.is_empty() {
            Some(Bytes::new())
        } else {
            dropped.then(|| assemble(libpmix, &head, &ranks)).flatten()
        };
        (trimmed.unwrap_or(data), receipt)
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

struct Item {
    key: Bytes,
    whole: Range<usize>,
    value: Range<usize>,
}

struct RankData {
    rank: Rank,
    bytes: Vec<u8>,
    /// Where the rank's number ends.
    head: usize,
    items: Vec<Item>,
}

fn byte_object(libpmix: &Libpmix, bytes: &mut &[u8]) -> Option<Vec<u8>> {
    // SAFETY: the type matches; libpmix allocates the object's bytes and leaves them to us.
    unsafe {
        let object: sys::pmix_byte_object_t = unpack(libpmix, bytes, sys::PMIX_BYTE_OBJECT)?;
        let copy = super::info::slice(object.bytes.cast(), object.size).to_vec();
        libc::free(object.bytes.cast());
        Some(copy)
    }
}

/// libpmix's packed integers: seven bits a byte, low ones first; signed ones are doubled.
fn number(bytes: &mut &[u8]) -> Option<usize> {
    let (digits, rest) = bytes.split_at(bytes.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1);
    *bytes = rest;
    Some(digits.iter().rev().fold(0, |number, byte| number << 7 | usize::from(byte & 0x7f)))
}

/// Each packed run starts with its count.
fn count_of(expected: usize, bytes: &mut &[u8]) -> Option<()> {
    (number(bytes)? == expected * 2).then_some(())
}

fn one_number(bytes: &mut &[u8]) -> Option<usize> {
    count_of(1, bytes)?;
    number(bytes)
}

fn text(bytes: &mut &[u8]) -> Option<Bytes> {
    let length = number(bytes)? / 2;
    bytes.split_off(..length).filter(|text| text.last() == Some(&0)).map(Bytes::copy_from_slice)
}

/// Returns what comes before the ranks, and the ranks.
fn parse(libpmix: &Libpmix, mut data: &[u8]) -> Option<(Vec<u8>, Vec<RankData>)> {
    let bucket = byte_object(libpmix, &mut data).filter(|_| data.is_empty())?;
    let mut rest = &bucket[..];
    count_of(1, &mut rest)?;
    let mut keys = Vec::new();
    if rest.split_off_first()? & HAS_KEY_TABLE != 0 {
        let count = one_number(&mut rest)?;
        count_of(count, &mut rest)?;
        keys = (0..count).map(|_| text(&mut rest)).collect::<Option<_>>()?;
    }
    let (head, mut ranks) = (bucket[..bucket.len() - rest.len()].to_vec(), Vec::new());
    while !rest.is_empty() {
        ranks.push(parse_rank(libpmix, byte_object(libpmix, &mut rest)?, &keys)?);
    }
    Some((head, ranks))
}

fn parse_rank(libpmix: &Libpmix, mut bytes: Vec<u8>, keys: &[Bytes]) -> Option<RankData> {
    const COUNT_OF_ONE: u8 = 2;
    let (total, mut rest) = (bytes.len(), &bytes[..]);
    let rank = Rank(one_number(&mut rest)?.try_into().ok()?);
    let (head, mut items) = (total - rest.len(), Vec::new());
    let mut start = head;
    while start < total {
        let mut rest = &bytes[start..];
        let key = if keys.is_empty() {
            count_of(1, &mut rest).and_then(|()| text(&mut rest))?
        } else {
            keys.get(one_number(&mut rest)?)?.clone()
        };
        // After a spelled key the value has no count of its own, so the key's last byte stands in for one.
        let count_at = total - rest.len() - usize::from(keys.is_empty());
        let covered = std::mem::replace(bytes.get_mut(count_at)?, COUNT_OF_ONE);
        let mut rest = &bytes[count_at..];
        // SAFETY: the type matches, with room to spare, and what libpmix allocates for it is freed once.
        unsafe {
            libpmix.PMIx_Value_destruct(
                unpack::<[sys::pmix_value_t; 2]>(libpmix, &mut rest, sys::PMIX_VALUE)?.as_mut_ptr(),
            )
        };
        let end = total - rest.len();
        bytes[count_at] = covered;
        items.push(Item { key, whole: start..end, value: count_at + 1..end });
        start = end;
    }
    Some(RankData { rank, bytes, head, items })
}

fn assemble(libpmix: &Libpmix, head: &[u8], ranks: &[RankData]) -> Option<Bytes> {
    let (mut inner, mut outer) = (Packer::new(libpmix), Packer::new(libpmix));
    for RankData { bytes, head, items, .. } in ranks {
        let kept: Vec<_> = [&bytes[..*head]]
            .into_iter()
            .chain(items.iter().map(|item| &bytes[item.whole.clone()]))
            .collect();
        inner.byte_object(&kept.concat())?;
    }
    outer.byte_object(&[head, inner.bytes()].concat())?;
    Some(Bytes::copy_from_slice(outer.bytes()))
}

/// A group's data is a numbered section of ranks' data, and then one of group information.
pub fn without_first_section<'a>(libpmix: &Libpmix, mut data: &'a [u8]) -> Option<&'a [u8]> {
    one_number(&mut data)?;
    byte_object(libpmix, &mut data)?;
    Some(data)
}
