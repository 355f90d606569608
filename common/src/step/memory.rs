//! Counts the memory that a job or a peer makes a node hold.

use postcard::ser_flavors::Flavor;
use serde::Serialize;

/// About how much memory a value holds: its encoded bytes, and a word for each number and buffer in it.
/// Rank data is not encoded with its message, so the caller adds that.
pub fn size_in_bytes(value: &impl Serialize) -> u64 {
    postcard::serialize_with_flavor(value, Counter(0)).expect("plain values can be encoded")
}

struct Counter(u64);

impl Flavor for Counter {
    type Output = u64;

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn try_extend(&mut self, field: &[u8]) -> postcard::Result<()> {
        self.0 += (size_of::<u64>() + field.len()) as u64;
        Ok(())
    }

    fn finalize(self) -> postcard::Result<u64> {
        Ok(self.0)
    }
}

/// A limit on the bytes in some table, and perhaps on the number of its entries.
#[derive(Debug, Default)]
pub struct Budget<const BYTES: u64, const ENTRIES: usize = { usize::MAX }> {
    entries: usize,
    bytes: u64,
}

impl<const BYTES: u64, const ENTRIES: usize> Budget<BYTES, ENTRIES> {
    pub fn has_room(&self, bytes: u64) -> bool {
        self.entries < ENTRIES && self.bytes + bytes <= BYTES
    }

    /// Counts the entry, if there is room for it.
    pub fn try_add(&mut self, bytes: u64) -> bool {
        let has_room = self.has_room(bytes);
        if has_room {
            self.add(bytes);
        }
        has_room
    }

    /// Counts an entry that cannot be refused.
    pub fn add(&mut self, bytes: u64) {
        self.entries += 1;
        self.bytes += bytes;
    }

    pub fn remove(&mut self, bytes: u64) {
        self.entries -= 1;
        self.bytes -= bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytes::Bytes;

    #[test]
    fn values_that_encode_small_are_counted_at_half_their_memory_or_more() {
        assert!(size_in_bytes(&vec![0u64; 1000]) >= 8000);
        assert!(size_in_bytes(&vec![Bytes::new(); 1000]) >= 500 * size_of::<Bytes>() as u64);
        assert!((1000..1100).contains(&size_in_bytes(&Bytes::from(vec![0; 1000]))));
    }

    #[test]
    fn a_budget_ends_at_either_limit() {
        let mut budget = Budget::<10, 2>::default();
        assert_eq!([8, 3, 1, 1].map(|bytes| budget.try_add(bytes)), [true, false, true, false]);
        budget.remove(8);
        assert!(budget.has_room(9) && !budget.has_room(10));
    }
}
