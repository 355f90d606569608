//! Reads a fence's data in place, in the format of libpmix 4 and 5.
//!
//! A node's data is a byte object that holds flags, perhaps a table of keys, and one byte object for each
//! rank: its number, then its keys (or their places in the table) and values. A reply is several nodes' data.
//! Each iterator yields `None` for what it does not understand, and then ends.

use super::packed::{COUNT_OF_ONE, byte_object, count_of, one_number, sized, text, value_type};
use super::{Libpmix, buffer::unpack, sys};
use crate::step::Rank;
use std::{ffi::CStr, iter, ptr};

const HAS_KEY_TABLE: u8 = 2;

pub struct NodeData<'a> {
    /// What comes before the ranks.
    pub head: &'a [u8],
    keys: Vec<&'a CStr>,
    ranks: &'a [u8],
}

pub struct RankData<'a> {
    pub rank: Rank,
    /// What comes before the items.
    pub head: &'a [u8],
    keys: &'a [&'a CStr],
    items: &'a [u8],
}

pub struct Item<'a> {
    pub key: &'a CStr,
    pub value: Value<'a>,
    pub packed: &'a [u8],
    pub packed_value: &'a [u8],
}

pub enum Value<'a> {
    /// Most of the data is in byte objects, so libpmix is not asked to unpack them.
    Bytes(&'a [u8]),
    /// The second is room for a libpmix whose values are larger.
    Unpacked(&'a Libpmix, [sys::pmix_value_t; 2]),
}

impl Value<'_> {
    /// It points into this value, and is only to be read.
    pub fn raw(&self) -> sys::pmix_value_t {
        match self {
            Self::Unpacked(_, [value, _]) => *value,
            Self::Bytes(bytes) => {
                let start = if bytes.is_empty() { ptr::null() } else { bytes.as_ptr() };
                let mut value =
                    sys::pmix_value_t { type_: sys::PMIX_BYTE_OBJECT as u16, ..Default::default() };
                value.data.bo = sys::pmix_byte_object_t { bytes: start.cast_mut().cast(), size: bytes.len() };
                value
            }
        }
    }
}

impl Drop for Value<'_> {
    fn drop(&mut self) {
        if let Self::Unpacked(libpmix, [value, _]) = self {
            // SAFETY: libpmix made the value, and it is freed once.
            unsafe { libpmix.PMIx_Value_destruct(value) };
        }
    }
}

pub fn nodes(reply: &[u8]) -> impl Iterator<Item = Option<NodeData<'_>>> {
    parts(reply, |rest| {
        let whole = byte_object(rest)?;
        let (mut ranks, mut keys) = (whole, Vec::new());
        count_of(1, &mut ranks)?;
        if ranks.split_off_first()? & HAS_KEY_TABLE != 0 {
            let count = one_number(&mut ranks)?;
            count_of(count, &mut ranks)?;
            keys = (0..count).map(|_| text(&mut ranks)).collect::<Option<_>>()?;
        }
        Some(NodeData { head: before(ranks, whole), keys, ranks })
    })
}

impl NodeData<'_> {
    pub fn ranks(&self) -> impl Iterator<Item = Option<RankData<'_>>> {
        parts(self.ranks, |rest| {
            let whole = byte_object(rest)?;
            let mut items = whole;
            let rank = Rank(one_number(&mut items)?.try_into().ok()?);
            Some(RankData { rank, head: before(items, whole), keys: &self.keys, items })
        })
    }
}

impl<'a> RankData<'a> {
    pub fn items(&self, libpmix: &'a Libpmix) -> impl Iterator<Item = Option<Item<'a>>> {
        let (keys, mut copy) = (self.keys, Vec::new());
        parts(self.items, move |rest| {
            let from_key = *rest;
            let key = if keys.is_empty() {
                count_of(1, rest).and_then(|()| text(rest))?
            } else {
                keys.get(one_number(rest)?).filter(|_| count_of(1, rest).is_some())?
            };
            let from_value = *rest;
            let value = if value_type(rest)? == sys::PMIX_BYTE_OBJECT {
                Value::Bytes(sized(rest)?)
            } else {
                *rest = from_value;
                other_value(libpmix, rest, &mut copy)?
            };
            Some(Item { key, value, packed: before(rest, from_key), packed_value: before(rest, from_value) })
        })
    }
}

/// libpmix unpacks only what follows a count, and a value after a spelled key has none. So it reads from a
/// copy of the rank's remaining bytes, which is made once. `value_type` has accepted the value.
fn other_value<'a>(libpmix: &'a Libpmix, rest: &mut &[u8], copy: &mut Vec<u8>) -> Option<Value<'a>> {
    if copy.is_empty() {
        *copy = [&[COUNT_OF_ONE], *rest].concat();
    }
    let count_at = copy.len() - rest.len() - 1;
    copy[count_at] = COUNT_OF_ONE;
    let mut unread = &copy[count_at..];
    // SAFETY: what the value holds fits it, and it is plain C data.
    let value = Value::Unpacked(libpmix, unsafe { unpack(libpmix, &mut unread, sys::PMIX_VALUE) }?);
    *rest = rest.get(rest.len().checked_sub(unread.len())?..)?;
    Some(value)
}

/// A group's data is a numbered section of ranks' data, and then one of group information.
pub fn without_first_section(mut data: &[u8]) -> Option<&[u8]> {
    one_number(&mut data)?;
    byte_object(&mut data)?;
    Some(data)
}

fn parts<'a, T>(
    mut rest: &'a [u8],
    mut split: impl FnMut(&mut &'a [u8]) -> Option<T>,
) -> impl Iterator<Item = Option<T>> {
    iter::from_fn(move || {
        let part = (!rest.is_empty()).then(|| split(&mut rest))?;
        if part.is_none() {
            rest = &[];
        }
        Some(part)
    })
}

/// The part of `whole` that has been read when `rest` is left.
fn before<'a>(rest: &[u8], whole: &'a [u8]) -> &'a [u8] {
    &whole[..whole.len() - rest.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(bytes: &[u8]) -> Vec<u8> {
        [&[COUNT_OF_ONE, bytes.len() as u8], bytes].concat()
    }

    /// Rank 5 spells its key; ranks 6 and 300 share a table.
    fn two_nodes() -> [Vec<u8>; 2] {
        let spelled = [b"\x02\x01", &object(b"\x02\x05\x02\x04k\0\x1b\x02hi")[..]].concat();
        let (table, six) = (b"\x02\x03\x02\x02\x04\x04a\0\x04b\0", b"\x02\x06\x02\x01\x02\x1b\0");
        let tabled = [table, &object(six)[..], &object(b"\x02\xac\x02\x02\0\x02\x1b\x01x")].concat();
        [object(&spelled), object(&tabled)]
    }

    fn read(reply: &[u8]) -> Option<Vec<String>> {
        let mut found = Vec::new();
        for node in nodes(reply) {
            for rank in node?.ranks() {
                let rank = rank?;
                for item in rank.items(Libpmix::open().unwrap()) {
                    let item = item?;
                    let Value::Bytes(bytes) = item.value else { unreachable!() };
                    found.push(format!("{} {:?}={}", rank.rank.0, item.key, bytes.escape_ascii()));
                }
            }
        }
        Some(found)
    }

    #[test]
    fn spelled_keys_and_tables_are_read() {
        assert_eq!(read(&two_nodes().concat()).unwrap(), [r#"5 "k"=hi"#, r#"6 "b"="#, r#"300 "a"=x"#]);
    }

    #[test]
    fn data_that_is_cut_short_at_any_depth_is_not_understood() {
        let (table, rank) = (b"\x02\x03\x02\x01\x02\x04a\0", b"\x02\x05\x02\0\x02\x1b\x02hi");
        let node = [table, &object(rank)[..]].concat();
        // A node may have no rank, and a rank no value.
        let cuts = |whole: &[u8], empty| -> Vec<_> {
            (1..whole.len())
                .filter(|&length| length != empty)
                .map(|length| whole[..length].to_vec())
                .collect()
        };
        let in_reply = cuts(&object(&node), 0).into_iter();
        let in_node = cuts(&node, table.len()).into_iter().map(|node| object(&node));
        let in_rank = cuts(rank, 2).into_iter().map(|rank| object(&[table, &object(&rank)[..]].concat()));
        in_reply.chain(in_node).chain(in_rank).for_each(|reply| assert_eq!(read(&reply), None, "{reply:?}"));
        assert_eq!(read(&object(&node)).unwrap(), [r#"5 "a"=hi"#]);
    }

    #[test]
    fn lengths_types_and_keys_that_lead_outside_are_not_understood() {
        let node = |head: &[u8], rank: &[u8]| object(&[head, &object(rank)].concat());
        let (plain, table) = (b"\x02\x01", b"\x02\x03\x02\x01\x02\x04a\0");
        assert_eq!(read(&node(plain, b"\x02\x05\x02\x04k\0\x1b\x03hi")), None);
        assert_eq!(read(&node(plain, b"\x02\x05\x02\x04kk\x1b\x02hi")), None);
        assert_eq!(read(&node(plain, b"\x02\x05\x02\x04k\0\x18\x04k\0\0\x01\x01")), None);
        assert_eq!(read(&node(table, b"\x02\x05\x02\x01\x02\x1b\0")), None);
    }
}
