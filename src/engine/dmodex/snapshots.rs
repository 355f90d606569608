//! Answers to gets, kept for a moment for those that follow.

use super::hop_towards;
use crate::durations::SNAPSHOT_LIFE;
use crate::engine::{context::Context, timer::Timer};
use crate::step::{Budget, Peer, Proc, Rank, Reservation, limits};
use crate::wire::{GetRequest, Optional, Snapshot};
use bytes::Bytes;
use fenceline_common::channel::Command;
use rustc_hash::FxHashMap;
use std::time::Duration;

/// Ranks fall into blocks of this many. Whoever asks for one rank is likely to want the others soon.
const BLOCK_RANKS: u32 = 32;
/// The most that is pushed with one answer, since nobody may want it.
const PUSHED_BYTES: usize = 64 << 10;

struct Kept {
    snapshot: Snapshot,
    /// The neighbours that have been sent it. This node stands for its own server.
    sent_to: Vec<Peer>,
    _room: Reservation,
}

#[derive(Default)]
pub struct Snapshots {
    kept: FxHashMap<Proc, Kept>,
    budget: Budget<{ limits::SNAPSHOT_BYTES }>,
}

/// Whether a snapshot that was not taken for this request still answers it.
pub fn suits(snapshot: &Snapshot, request: &GetRequest) -> bool {
    let holds = |key: &Bytes| memchr::memmem::find(&snapshot.data.joined(), key).is_some();
    !request.fresh && snapshot.epoch >= request.epoch && request.packed_key.as_ref().is_some_and(holds)
}

impl Snapshots {
    pub fn find(&self, request: &GetRequest) -> Option<&Snapshot> {
        self.kept.get(&request.proc).map(|kept| &kept.snapshot).filter(|snapshot| suits(snapshot, request))
    }

    pub fn keep(&mut self, cx: &mut Context, proc: Proc, snapshot: Snapshot, life: Duration) {
        if let Some(_room) = self.budget.try_reserve(snapshot.data.len() as u64) {
            self.kept.insert(proc, Kept { snapshot, sent_to: Vec::new(), _room });
            cx.timers.set_by(Timer::Snapshots, cx.now + life);
        }
    }

    /// A neighbour's copy may be older than one of the same epoch that is here already.
    pub fn keep_pushed(&mut self, cx: &mut Context, rank: Rank, snapshot: Snapshot, life: Duration) {
        let proc = cx.proc(rank);
        let is_newer = self.kept.get(&proc).is_none_or(|kept| kept.snapshot.epoch < snapshot.epoch);
        if is_newer && cx.steps.host_of(proc).is_some() {
            self.keep(cx, proc, snapshot, life.min(SNAPSHOT_LIFE));
        }
    }

    pub fn forget(&mut self) {
        self.kept = FxHashMap::default();
    }

    /// Sends `to`, which is about to get the data of `asked`, what is kept of the same block and is no older than
    /// `epoch`. Nothing is fetched for this, so it never waits for a rank, nor fails.
    pub fn push_block(&mut self, cx: &mut Context, to: Peer, asked: Rank, epoch: u64) {
        // A copy must not outlive its original, or gets of other ranks would keep old data alive.
        let expiry = cx.timers.deadline(&Timer::Snapshots);
        let Some(life) = expiry.and_then(|expiry| expiry.checked_duration_since(cx.now)) else { return };
        let (first, mut room) = (asked.0 - asked.0 % BLOCK_RANKS, PUSHED_BYTES);
        for rank in (first..first + BLOCK_RANKS).map(Rank) {
            let proc = cx.proc(rank);
            let Some(Kept { snapshot, sent_to, .. }) = self.kept.get_mut(&proc) else { continue };
            let comes_from_there = || hop_towards(cx, proc).unwrap_or(cx.me) == to;
            if sent_to.contains(&to)
                || snapshot.epoch < epoch
                || snapshot.data.len() > room
                || comes_from_there()
            {
                continue;
            }
            sent_to.push(to);
            // The answer itself carries this one.
            if rank == asked {
                continue;
            }
            room -= snapshot.data.len();
            if to == cx.me {
                cx.command(Command::Pushed { rank, life, data: snapshot.data.clone() });
            } else {
                cx.send(
                    to,
                    Optional::Pushed { rank, epoch: snapshot.epoch, life, data: snapshot.data.joined() }
                        .into(),
                );
            }
        }
    }
}
