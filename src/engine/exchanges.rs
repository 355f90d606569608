//! Committed rounds whose data is still moving.

use super::{Engine, Ticket, Timer, collectives::Timing};
use crate::collective::{Chunk, Exchange, TreeView, schedule};
use crate::step::{Algorithm, Failure, RoundId, Signature, limits};
use crate::wire::Message;
use bytes::Bytes;
use std::{collections::BTreeMap, sync::Arc, time::Instant};

pub(super) struct Committed {
    pub signature: Signature,
    pub tree: Arc<TreeView>,
    pub algorithm: Algorithm,
    pub ticket: Ticket,
    pub context_id: Option<u64>,
    pub timing: Option<Timing>,
    pub entered: Instant,
    /// At the last look, a step that owes data had ended. Its last chunks get one more.
    pub is_forsaken: bool,
}

#[derive(Default)]
pub(super) struct Exchanges {
    running: BTreeMap<RoundId, (Committed, Exchange)>,
    /// Chunks that came sideways before the release came down.
    early: BTreeMap<RoundId, Vec<Chunk>>,
    early_bytes: u64,
    share_pieces: bool,
}

impl Exchanges {
    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.early.is_empty()
    }

    fn take_early(&mut self, round: RoundId) -> Vec<Chunk> {
        let chunks = self.early.remove(&round).unwrap_or_default();
        self.early_bytes -= chunks.iter().map(weight).sum::<u64>();
        chunks
    }
}

fn weight(chunk: &Chunk) -> u64 {
    (size_of::<Chunk>() + size_of_val(&chunk.spans[..]) + chunk.data.len()) as u64
}

impl Engine {
    /// For simulations of many nodes in one process: results refer to the pieces that came, and copy nothing.
    pub fn sharing_pieces(mut self) -> Self {
        self.exchanges.share_pieces = true;
        self
    }

    pub(super) fn start_exchange(
        &mut self,
        round: RoundId,
        committed: Committed,
        offsets: &[u64],
        own: Bytes,
    ) {
        let within_limit = offsets.last().is_some_and(|&total| total <= limits::COLLECTIVE_BYTES);
        let Some(mut exchange) = within_limit
            .then(|| {
                Exchange::new(committed.algorithm, &committed.tree, offsets, own, self.exchanges.share_pieces)
            })
            .flatten()
        else {
            return self
                .fault(format!("{} sent an impossible plan for a round", self.world.node(round.root)));
        };
        for chunk in self.exchanges.take_early(round) {
            exchange.receive(&chunk);
        }
        self.timers.set(Timer::Exchange(round), self.now + self.look_interval());
        self.run_exchange(round, committed, exchange);
    }

    pub(super) fn chunk(&mut self, round: RoundId, chunk: Chunk) {
        if let Some((committed, mut exchange)) = self.exchanges.running.remove(&round) {
            exchange.receive(&chunk);
            return self.run_exchange(round, committed, exchange);
        }
        let bytes = self.exchanges.early_bytes + weight(&chunk);
        if bytes > limits::EARLY_BYTES || self.exchanges.early.len() >= limits::EARLY_ROUNDS {
            return self.fault(self.world.cause(&Failure::TooManyEarlyRounds(self.me)));
        }
        self.exchanges.early_bytes = bytes;
        self.exchanges.early.entry(round).or_default().push(chunk);
        self.timers.set_by(Timer::Exchange(round), self.now + self.look_interval());
    }

    fn run_exchange(&mut self, round: RoundId, committed: Committed, mut exchange: Exchange) {
        for (to, Chunk { spans, data }) in exchange.drain_chunks() {
            self.send(to, Message::Chunk { round, spans, data });
        }
        if exchange.is_complete() {
            self.timers.cancel(&Timer::Exchange(round));
            let Committed { signature, ticket, entered, context_id, timing, .. } = committed;
            self.complete_call(&signature, (ticket, entered), exchange.into_result(), context_id, timing);
        } else {
            self.exchanges.running.insert(round, (committed, exchange));
        }
    }

    pub(super) fn exchange_timer(&mut self, round: RoundId) {
        if let Some((Committed { signature, tree, algorithm, entered, is_forsaken, .. }, _)) =
            self.exchanges.running.get_mut(&round)
        {
            let signature = signature.clone();
            let sources: Vec<_> = schedule::sources(*algorithm, tree)
                .into_iter()
                .map(|source| tree.members.peers()[source])
                .collect();
            // A step that left early may have owed the data that the sources are still waiting for.
            let is_overdue = self.now - *entered >= self.settings.timeout;
            let is_awaited = |step| is_overdue || sources.iter().any(|source| source.step == step);
            let gone =
                signature.set.steps().find(|&step| self.cards.ended_well(step).is_some() && is_awaited(step));
            let was_forsaken = std::mem::replace(is_forsaken, gone.is_some());
            match gone.map(Failure::StepGone) {
                Some(_) if !was_forsaken => {}
                Some(failure) => {
                    self.say(self.world.collective_failed(&signature, &failure));
                    self.break_exchanges(|_, other, _| (*other == signature).then(|| failure.clone()));
                }
                None => sources.into_iter().for_each(|source| self.mind(source, &signature)),
            }
        } else if !self.registry.awaits_verdict_from(round.root) {
            // The round has failed here, so nothing will claim its chunks.
            self.exchanges.take_early(round);
            return;
        }
        self.timers.set(Timer::Exchange(round), self.now + self.look_interval());
    }

    /// Fails the exchanges for which `cause` gives one.
    pub(super) fn break_exchanges(
        &mut self,
        cause: impl Fn(&Self, &Signature, &TreeView) -> Option<Failure>,
    ) {
        let running = self.exchanges.running.iter();
        let broken: Vec<_> = running
            .filter_map(|(round, (committed, _))| {
                Some((*round, cause(self, &committed.signature, &committed.tree)?))
            })
            .collect();
        for (round, failure) in broken {
            if let Some((committed, _)) = self.exchanges.running.remove(&round) {
                self.fail_call(&committed.signature, committed.ticket, failure);
            }
        }
    }
}
