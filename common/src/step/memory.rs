//! Counts the memory that a job or a peer makes a node hold.

use postcard::ser_flavors::Flavor;
use serde::Serialize;
use std::{cell::Cell, rc::Rc};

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
pub struct Budget<const BYTES: u64, const ENTRIES: usize = { usize::MAX }>(Rc<Cell<(usize, u64)>>);

/// An entry's part of a [`Budget`]. It is kept with the entry, and dropping it makes room again.
#[derive(Debug)]
pub struct Reservation {
    used: Rc<Cell<(usize, u64)>>,
    bytes: u64,
}

impl<const BYTES: u64, const ENTRIES: usize> Budget<BYTES, ENTRIES> {
    pub fn has_room(&self, bytes: u64) -> bool {
        let (entries, used) = self.0.get();
        entries < ENTRIES && used + bytes <= BYTES
    }

    pub fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        self.has_room(bytes).then(|| self.reserve(bytes))
    }

    /// For an entry that cannot be refused.
    pub fn reserve(&self, bytes: u64) -> Reservation {
        self.0.update(|(entries, used)| (entries + 1, used + bytes));
        Reservation { used: self.0.clone(), bytes }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.used.update(|(entries, used)| (entries - 1, used - self.bytes));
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
        let budget = Budget::<10, 2>::default();
        let mut reservations = [8, 3, 1, 1].map(|bytes| budget.try_reserve(bytes));
        assert_eq!(reservations.each_ref().map(Option::is_some), [true, false, true, false]);
        reservations[0] = None;
        assert!(budget.has_room(9) && !budget.has_room(10));
    }
}
