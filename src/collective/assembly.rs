//! Puts a round's result together from pieces that come in any order.

use crate::step::Payload;
use bytes::{Bytes, BytesMut};
use std::collections::BTreeMap;

/// Both kinds go by each run's offset in the result.
#[derive(Debug)]
pub enum Assembly {
    /// Parts of one buffer, each filled from its start. A piece is copied to its place while it is still in
    /// the CPU's cache, and no byte is touched before that.
    InPlace(BTreeMap<u64, BytesMut>),
    /// The pieces are kept, so that thousands of simulated nodes can share them.
    Shared(BTreeMap<u64, Bytes>),
}

impl Assembly {
    pub fn new(total: u64, share_pieces: bool) -> Self {
        if share_pieces {
            Self::Shared(BTreeMap::new())
        } else {
            Self::InPlace([(0, BytesMut::with_capacity(total as usize))].into())
        }
    }

    /// The piece lies within the result, and overlaps no earlier one.
    pub fn place(&mut self, offset: u64, piece: Bytes) {
        match self {
            Self::InPlace(parts) => {
                let (start, part) = parts.range_mut(..=offset).next_back().expect("a part starts at 0");
                let within = (offset - start) as usize;
                if within == part.len() {
                    part.extend_from_slice(&piece);
                } else {
                    let mut rest = part.split_off(within);
                    rest.extend_from_slice(&piece);
                    parts.insert(offset, rest);
                }
            }
            Self::Shared(pieces) => _ = pieces.insert(offset, piece),
        }
    }

    /// Every piece has been placed.
    pub fn finish(self) -> Payload {
        match self {
            Self::InPlace(parts) => {
                let mut whole = BytesMut::new();
                parts.into_values().for_each(|part| whole.unsplit(part));
                whole.freeze().into()
            }
            Self::Shared(pieces) => pieces.into_values().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_in_any_order_are_joined_without_another_copy() {
        let mut assembly = Assembly::new(10, false);
        let Assembly::InPlace(parts) = &assembly else { unreachable!() };
        let buffer = parts[&0].as_ptr();
        for (offset, piece) in [(6, "67"), (2, "2"), (8, "89"), (0, "01"), (5, "5"), (3, "34")] {
            assembly.place(offset, piece.into());
        }
        let result = assembly.finish().joined();
        assert_eq!((&result[..], result.as_ptr()), (&b"0123456789"[..], buffer));
    }
}
