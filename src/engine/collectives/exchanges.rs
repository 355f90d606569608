//! Rounds that the root has released, up to the moment when the local call is answered.

use crate::collective::{Call, Chunk, Exchange, Registry, TreeView, schedule};
use crate::engine::event::{Event, Reason};
use crate::engine::timer::Timer;
use crate::engine::{context::Context, io::Output};
use crate::step::{Algorithm, Failure, Payload, Peer, Reservation, RoundId, Signature, size_in_bytes};
use crate::wire::{Message, RoundRecord};
use fenceline_common::{Reply, channel::Command, parts::Part};
use std::{
    collections::BTreeMap,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

/// What the root knew when it released a round, for the trace and the summary.
pub struct Decision {
    pub algorithm: Algorithm,
    pub at: Instant,
    /// From the first arrival to the last.
    pub waited: Duration,
    pub last_to_arrive: Peer,
}

/// This node's call in a released round.
pub struct Released {
    pub signature: Signature,
    pub tree: Arc<TreeView>,
    pub call: Call,
    /// Only at the root.
    pub decision: Option<Decision>,
}

impl Released {
    /// The result has that many `bytes`. It is `data`, unless it has gone to the server in parts.
    pub fn complete(self, cx: &mut Context, bytes: u64, data: Payload, context_id: Option<u64>) {
        let Call { ticket, number, since, .. } = self.call;
        let last = self.decision.as_ref().map(|decision| (decision.last_to_arrive, decision.waited));
        if let Some(Decision { algorithm, at, waited, last_to_arrive }) = self.decision {
            let last_node = || cx.words().node(last_to_arrive);
            log::debug!(
                "round {number} waited {waited:.3?} for its last node, {}, and used the {algorithm}",
                last_node()
            );
            if cx.settings.summary {
                let collective = cx.words().collective(&self.signature);
                let time = waited.saturating_add(cx.now - at);
                let record = RoundRecord { collective, algorithm, bytes, time, last_node: last_node() };
                cx.output(Output::Record(record));
            }
        }
        log::debug!("round {number} ends with {bytes} bytes after {:.3?}", cx.now - since);
        cx.emit(Event::CollectiveDone { signature: self.signature, entered: since, last });
        cx.answer(ticket, Ok(Reply::Collective { data, context_id }));
    }
}

pub fn fail_call(cx: &mut Context, signature: Signature, call: &Call, failure: Failure) {
    log::debug!(target: "loss", "round {} fails after {:.3?}", call.number, cx.now - call.since);
    cx.emit(Event::CallFailed { signature, ticket: call.ticket, failure });
}

/// A released round whose data is moving by a schedule.
struct Moving {
    released: Released,
    algorithm: Algorithm,
    context_id: Option<u64>,
    exchange: Exchange,
    /// A step that owes data had ended at the last check. Its chunks may be on their way, so the round fails
    /// only at the next one.
    lacks_a_step: bool,
}

#[derive(Default)]
pub struct Exchanges {
    moving: BTreeMap<RoundId, Moving>,
    /// Chunks from members that got the release sooner than this node.
    early: BTreeMap<RoundId, Vec<(Chunk, Reservation)>>,
}

impl Exchanges {
    pub fn is_empty(&self) -> bool {
        self.moving.is_empty() && self.early.is_empty()
    }

    pub fn start(
        &mut self,
        cx: &mut Context,
        round: RoundId,
        mut released: Released,
        algorithm: Algorithm,
        offsets: &[u64],
        context_id: Option<u64>,
    ) {
        let own = mem::take(&mut released.call.data);
        let Some(mut exchange) = Exchange::new(algorithm, &released.tree, offsets, own) else {
            let root = cx.words().node(round.root);
            return cx.emit(Event::Fault(format!("{root} sent an impossible plan for a round")));
        };
        log::debug!(
            "round {} has all its nodes, and its data moves by the {algorithm}",
            released.call.number
        );
        for (chunk, _) in self.early.remove(&round).unwrap_or_default() {
            exchange.receive(&chunk);
        }
        cx.timers.set(Timer::Exchange(round), cx.next_check());
        self.advance(cx, round, Moving { released, algorithm, context_id, exchange, lacks_a_step: false });
    }

    pub fn receive(&mut self, cx: &mut Context, round: RoundId, chunk: Chunk, registry: &Registry) {
        if let Some(mut moving) = self.moving.remove(&round) {
            moving.exchange.receive(&chunk);
            return self.advance(cx, round, moving);
        }
        // No member sends data before this node has arrived, so this is for a round that is over here.
        if !registry.awaits_release_from(round.root) {
            return;
        }
        let bytes = (size_of::<Chunk>() + chunk.data.len()) as u64 + size_in_bytes(&chunk.spans);
        let Some(room) = cx.early.try_reserve(bytes) else {
            return cx.emit(Event::Fault(cx.words().cause(&Failure::TooManyEarlyRounds(cx.me))));
        };
        self.early.entry(round).or_default().push((chunk, room));
        cx.timers.set_by(Timer::Exchange(round), cx.next_check());
    }

    fn advance(&mut self, cx: &mut Context, round: RoundId, mut moving: Moving) {
        let (ticket, total) = (moving.released.call.ticket, moving.exchange.total());
        for (to, Chunk { spans, data }) in moving.exchange.drain_chunks() {
            if to != cx.me {
                cx.send(to, Message::Chunk { round, spans, data });
            } else if cx.unanswered.contains(&ticket) {
                // The server keeps parts until their answer, so none may follow that.
                cx.command(Command::Part(Part { ticket, total, spans, data }));
            }
        }
        if moving.exchange.is_complete() {
            cx.timers.cancel(&Timer::Exchange(round));
            moving.released.complete(cx, total, Payload::default(), moving.context_id);
        } else {
            self.moving.insert(round, moving);
        }
    }

    /// The root has done its part, so each member watches those that owe it data.
    pub fn check(&mut self, cx: &mut Context, round: RoundId, registry: &Registry) {
        if !self.moving.contains_key(&round) && !registry.awaits_release_from(round.root) {
            // The round has failed here, so nothing will claim its chunks.
            self.early.remove(&round);
            return;
        }
        cx.timers.set(Timer::Exchange(round), cx.next_check());
        let Some(moving) = self.moving.get_mut(&round) else { return };
        let signature = moving.released.signature.clone();
        let sources = schedule::sources(moving.algorithm, &moving.released.tree);
        // After the timeout any ended step is blamed: it may have owed the data that the sources still lack.
        let is_overdue = cx.now - moving.released.call.since >= cx.settings.timeout;
        let owes_data = |step| is_overdue || sources.iter().any(|source| source.step == step);
        let gone = signature.set.steps().find(|&step| cx.steps.is_gone(step) && owes_data(step));
        let lacked_a_step = mem::replace(&mut moving.lacks_a_step, gone.is_some());
        match gone.map(Failure::StepGone) {
            Some(failure) if lacked_a_step => {
                cx.report(cx.words().collective_failed(&signature, &failure));
                self.fail(cx, |_, other| (other.signature == signature).then(|| failure.clone()));
            }
            Some(_) => {}
            None => {
                for source in sources {
                    cx.emit(Event::Awaiting(source, Reason::Collective(signature.clone())));
                }
            }
        }
    }

    /// Fails the exchanges for which `cause` gives one.
    pub fn fail(&mut self, cx: &mut Context, cause: impl Fn(&Context, &Released) -> Option<Failure>) {
        let failures =
            self.moving.iter().filter_map(|(&round, moving)| Some((round, cause(cx, &moving.released)?)));
        for (round, failure) in failures.collect::<Vec<_>>() {
            let Some(Moving { released, .. }) = self.moving.remove(&round) else { continue };
            // A step that has not noticed the other's end would wait for ever for the data that this node owes.
            if matches!(failure, Failure::StepGone(_)) {
                cx.emit(Event::RoundRefused(released.signature.clone(), failure.clone()));
            }
            fail_call(cx, released.signature, &released.call, failure);
        }
    }
}
