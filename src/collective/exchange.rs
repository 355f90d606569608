use super::{members::TreeView, schedule};
use crate::step::{Algorithm, Payload, Peer, limits};
use bytes::Bytes;
use std::{collections::BTreeMap, mem, ops::Range};

/// Pieces of a round's result on their way to a member.
#[derive(Debug, Default)]
pub struct Chunk {
    /// Each piece's offset in the result, and its length.
    pub spans: Vec<(u64, u32)>,
    pub data: Payload,
}

/// The parts of the result that this member is to send to one member.
#[derive(Debug)]
struct PendingSend {
    to: Peer,
    ranges: Vec<Range<u64>>,
    /// How many of their bytes have yet to come.
    owed: u64,
    eager: bool,
    /// For the next chunk, each with its offset.
    pieces: Vec<(u64, Bytes)>,
    chunk_bytes: usize,
}

/// One member's part in moving a released round's data. The result is every member's block in tree
/// order; a piece is passed on as soon as it comes, to those whom the schedule says it is owed.
/// The member itself is owed all of it, in chunks like the others.
#[derive(Debug)]
pub struct Exchange {
    total: u64,
    chunk_limit: usize,
    /// Where each run of received bytes starts and ends.
    held: BTreeMap<u64, u64>,
    held_bytes: u64,
    sends: Vec<PendingSend>,
    ready: Vec<(Peer, Chunk)>,
}

impl Exchange {
    /// `offsets` holds where each member's block starts, and then the total. `None` if they do not
    /// fit the tree, this member's block or the limit.
    pub fn new(algorithm: Algorithm, tree: &TreeView, offsets: &[u64], own: Bytes) -> Option<Self> {
        let (peers, me) = (tree.members.peers(), tree.position());
        let sound = offsets.len() == peers.len() + 1 && offsets[0] == 0 && offsets.is_sorted();
        if !sound
            || offsets[peers.len()] > limits::COLLECTIVE_BYTES
            || offsets[me + 1] - offsets[me] != own.len() as u64
        {
            return None;
        }
        let send = |transfer: schedule::Transfer| {
            let ranges: Vec<_> =
                transfer.blocks.iter().map(|blocks| offsets[blocks.start]..offsets[blocks.end]).collect();
            let owed = ranges.iter().map(|range| range.end - range.start).sum();
            PendingSend {
                to: peers[transfer.to],
                ranges,
                owed,
                eager: transfer.eager,
                pieces: Vec::new(),
                chunk_bytes: 0,
            }
        };
        let everyone = 0..peers.len();
        let to_itself = schedule::Transfer { to: me, blocks: vec![everyone], eager: false };
        let sends = schedule::transfers(algorithm, tree).into_iter().chain([to_itself]).map(send).collect();
        let total = offsets[peers.len()];
        let chunk_limit = schedule::chunk_bytes(algorithm, total);
        let mut exchange =
            Self { total, chunk_limit, held: BTreeMap::new(), held_bytes: 0, sends, ready: Vec::new() };
        for start in (0..own.len()).step_by(chunk_limit) {
            exchange.take(offsets[me] + start as u64, own.slice(start..own.len().min(start + chunk_limit)));
        }
        exchange.flush_eager();
        Some(exchange)
    }

    /// Pieces that are out of bounds, or already held, are dropped.
    pub fn receive(&mut self, chunk: &Chunk) {
        let mut data = chunk.data.joined();
        for &(offset, length) in &chunk.spans {
            if length as usize > data.len() {
                break;
            }
            self.take(offset, data.split_to(length as usize));
        }
        self.flush_eager();
    }

    pub fn drain_chunks(&mut self) -> Vec<(Peer, Chunk)> {
        mem::take(&mut self.ready)
    }

    pub fn is_complete(&self) -> bool {
        self.held_bytes == self.total
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    fn take(&mut self, offset: u64, piece: Bytes) {
        let end = offset.saturating_add(piece.len() as u64);
        let before = self.held.range(..end).next_back();
        if piece.is_empty() || end > self.total || before.is_some_and(|(_, &held_end)| held_end > offset) {
            return;
        }
        for send in &mut self.sends {
            for range in &send.ranges {
                let (from, until) = (range.start.max(offset), range.end.min(end));
                if from >= until {
                    continue;
                }
                send.pieces.push((from, piece.slice((from - offset) as usize..(until - offset) as usize)));
                send.chunk_bytes += (until - from) as usize;
                send.owed -= until - from;
            }
            if send.owed == 0 || send.chunk_bytes >= self.chunk_limit {
                send.flush(&mut self.ready);
            }
        }
        self.held_bytes += piece.len() as u64;
        self.held.insert(offset, end);
    }

    fn flush_eager(&mut self) {
        for send in self.sends.iter_mut().filter(|send| send.eager) {
            send.flush(&mut self.ready);
        }
    }
}

impl PendingSend {
    /// Pieces come in any order. Unless neighbours were joined, each step of a schedule would double their number.
    fn flush(&mut self, ready: &mut Vec<(Peer, Chunk)>) {
        if mem::take(&mut self.chunk_bytes) == 0 {
            return;
        }
        self.pieces.sort_unstable_by_key(|piece| piece.0);
        let mut chunk = Chunk::default();
        for (offset, piece) in self.pieces.drain(..) {
            match chunk.spans.last_mut() {
                Some((start, length)) if *start + u64::from(*length) == offset => {
                    *length += piece.len() as u32
                }
                _ => chunk.spans.push((offset, piece.len() as u32)),
            }
            chunk.data.push(piece);
        }
        ready.push((self.to, chunk));
    }
}
