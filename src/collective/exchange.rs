use super::{Team, assembly::Assembly, schedule};
use crate::step::{Algorithm, Payload, Peer};
use bytes::Bytes;
use std::{collections::BTreeMap, mem, ops::Range};

/// Pieces of a round's result on their way to a member.
#[derive(Debug, Default)]
pub struct Parcel {
    /// Each piece's offset in the result, and its length.
    pub spans: Vec<(u64, u32)>,
    pub data: Payload,
}

#[derive(Debug)]
struct Debt {
    to: Peer,
    ranges: Vec<Range<u64>>,
    owed: u64,
    eager: bool,
    /// For the next parcel, each with its offset.
    pieces: Vec<(u64, Bytes)>,
    parcel_bytes: usize,
}

/// One member's part in moving a committed round's data. The result is every member's block in tree
/// order; a piece is passed on as soon as it comes, to those whom the schedule says it is owed.
#[derive(Debug)]
pub struct Exchange {
    total: u64,
    parcel_limit: usize,
    /// Where each run of received bytes starts and ends.
    held: BTreeMap<u64, u64>,
    result: Assembly,
    held_bytes: u64,
    debts: Vec<Debt>,
    ready: Vec<(Peer, Parcel)>,
}

impl Exchange {
    /// `offsets` holds where each member's block starts, and then the total. `None` if they do not
    /// fit the team or this member's block.
    pub fn new(
        algorithm: Algorithm,
        team: &Team,
        offsets: &[u64],
        own: Bytes,
        share_pieces: bool,
    ) -> Option<Self> {
        let (peers, me) = (team.members.peers(), team.position());
        let sound = offsets.len() == peers.len() + 1 && offsets[0] == 0 && offsets.is_sorted();
        if !sound || offsets[me + 1] - offsets[me] != own.len() as u64 {
            return None;
        }
        let debt = |transfer: schedule::Transfer| {
            let ranges: Vec<_> =
                transfer.blocks.iter().map(|blocks| offsets[blocks.start]..offsets[blocks.end]).collect();
            let owed = ranges.iter().map(|range| range.end - range.start).sum();
            Debt {
                to: peers[transfer.to],
                ranges,
                owed,
                eager: transfer.eager,
                pieces: Vec::new(),
                parcel_bytes: 0,
            }
        };
        let debts = schedule::transfers(algorithm, team).into_iter().map(debt).collect();
        let total = offsets[peers.len()];
        let parcel_limit = schedule::parcel_bytes(algorithm, total);
        let mut exchange = Self {
            total,
            parcel_limit,
            result: Assembly::new(total, share_pieces),
            held: BTreeMap::new(),
            held_bytes: 0,
            debts,
            ready: Vec::new(),
        };
        for start in (0..own.len()).step_by(parcel_limit) {
            exchange.take(offsets[me] + start as u64, own.slice(start..own.len().min(start + parcel_limit)));
        }
        exchange.flush_eager();
        Some(exchange)
    }

    /// Pieces that are out of bounds, or already held, are dropped.
    pub fn receive(&mut self, parcel: &Parcel) {
        let mut data = parcel.data.joined();
        for &(offset, length) in &parcel.spans {
            if length as usize > data.len() {
                break;
            }
            self.take(offset, data.split_to(length as usize));
        }
        self.flush_eager();
    }

    pub fn drain_parcels(&mut self) -> Vec<(Peer, Parcel)> {
        mem::take(&mut self.ready)
    }

    pub fn is_complete(&self) -> bool {
        self.held_bytes == self.total
    }

    pub fn into_result(self) -> Payload {
        self.result.finish()
    }

    fn take(&mut self, offset: u64, piece: Bytes) {
        let end = offset.saturating_add(piece.len() as u64);
        let before = self.held.range(..end).next_back();
        if piece.is_empty() || end > self.total || before.is_some_and(|(_, &held_end)| held_end > offset) {
            return;
        }
        for debt in &mut self.debts {
            for range in &debt.ranges {
                let (from, until) = (range.start.max(offset), range.end.min(end));
                if from >= until {
                    continue;
                }
                debt.pieces.push((from, piece.slice((from - offset) as usize..(until - offset) as usize)));
                debt.parcel_bytes += (until - from) as usize;
                debt.owed -= until - from;
            }
            if debt.owed == 0 || debt.parcel_bytes >= self.parcel_limit {
                debt.flush(&mut self.ready);
            }
        }
        self.held_bytes += piece.len() as u64;
        self.held.insert(offset, end);
        self.result.place(offset, piece);
    }

    fn flush_eager(&mut self) {
        for debt in self.debts.iter_mut().filter(|debt| debt.eager) {
            debt.flush(&mut self.ready);
        }
    }
}

impl Debt {
    /// Pieces come in any order. Unless neighbours were joined, each step of a schedule would double their number.
    fn flush(&mut self, ready: &mut Vec<(Peer, Parcel)>) {
        if mem::take(&mut self.parcel_bytes) == 0 {
            return;
        }
        self.pieces.sort_unstable_by_key(|piece| piece.0);
        let mut parcel = Parcel::default();
        for (offset, piece) in self.pieces.drain(..) {
            match parcel.spans.last_mut() {
                Some((start, length)) if *start + u64::from(*length) == offset => {
                    *length += piece.len() as u32
                }
                _ => parcel.spans.push((offset, piece.len() as u32)),
            }
            parcel.data.push(piece);
        }
        ready.push((self.to, parcel));
    }
}
