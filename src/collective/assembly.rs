use bytes::{Bytes, BytesMut};
use std::collections::BTreeMap;

/// Puts a round's result together from pieces that come in any order.
///
/// It holds the parts of one buffer by their offsets, each filled from its start. A piece is copied to its
/// place while it is still in the CPU's cache, and no byte is touched before that.
#[derive(Debug)]
pub struct Assembly(BTreeMap<u64, BytesMut>);

impl Assembly {
    pub fn new(total: u64) -> Self {
        Self([(0, BytesMut::with_capacity(total as usize))].into())
    }

    /// The piece lies within the result, and overlaps no earlier one.
    pub fn place(&mut self, offset: u64, piece: &[u8]) {
        let (start, part) = self.0.range_mut(..=offset).next_back().expect("a part starts at 0");
        let within = (offset - start) as usize;
        if within == part.len() {
            part.extend_from_slice(piece);
        } else {
            let mut rest = part.split_off(within);
            rest.extend_from_slice(piece);
            self.0.insert(offset, rest);
        }
    }

    /// Every piece has been placed.
    pub fn finish(self) -> Bytes {
        let mut whole = BytesMut::new();
        for part in self.0.into_values() {
            whole.unsplit(part);
        }
        whole.freeze()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_in_any_order_are_joined_without_another_copy() {
        let mut assembly = Assembly::new(10);
        let buffer = assembly.0[&0].as_ptr();
        for (offset, piece) in [(6, "67"), (2, "2"), (8, "89"), (0, "01"), (5, "5"), (3, "34")] {
            assembly.place(offset, piece.as_bytes());
        }
        let result = assembly.finish();
        assert_eq!((&result[..], result.as_ptr()), (&b"0123456789"[..], buffer));
    }
}
