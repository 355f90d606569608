//! A round's way up the tree, the root's release, and its way down.

use super::{Collective, Engine, Output, Reply, Ticket, exchanges::Committed, survey};
use crate::collective::{Arrival, Call, Phase, Round, schedule};
use crate::step::{
    Algorithm, Contribution, Failure, Kind, Payload, Peer, ProcSet, RoundId, Signature, limits,
};
use crate::wire::{Broadcast, Message, Release, Report, RoundRecord, Routed};
use std::time::{Duration, Instant};

/// A request to withdraw may overtake the arrival, and is then not understood.
const ASK_WITHDRAWAL_AGAIN: Duration = Duration::from_secs(1);

/// What the summary needs from a round that this node led.
pub(super) struct Timing {
    algorithm: Algorithm,
    bytes: u64,
    committed: Instant,
    waited: Duration,
    last_to_arrive: Peer,
}

impl Engine {
    pub(super) fn enter(&mut self, ticket: Ticket, request: Collective) {
        let signature = match self.world.resolve(&request.procs) {
            Ok(set) => Signature { kind: request.kind, set },
            Err(failure) => {
                let local = self.world.procs_on(self.me).filter(|&proc| request.procs.names(proc));
                let set = ProcSet::of(self.me.step, local.map(|proc| proc.rank).collect());
                return self.fail_call(&Signature { kind: request.kind, set }, ticket, failure);
            }
        };
        let mut round = match self.open_round(&signature) {
            Ok(round) => round,
            Err(failure) => return self.fail_call(&signature, ticket, failure),
        };
        match request.refusal.or_else(|| self.obstacle(&signature, request.incomplete)) {
            Some(failure) => self.fail_call(&signature, ticket, failure),
            None => round.calls.push_back(Call {
                ticket,
                data: request.data,
                collect: request.collect,
                wants_context_id: request.wants_context_id,
                since: self.now,
                deadline: request.timeout.and_then(|timeout| self.now.checked_add(timeout)),
                leaving: None,
            }),
        }
        self.advance(signature, round);
    }

    pub(super) fn arrive(
        &mut self,
        from: Peer,
        signature: Signature,
        serial: u64,
        contribution: Contribution,
    ) {
        self.share_loss(&signature);
        let entered = self.registry.get(&signature).is_some_and(|round| !round.calls.is_empty());
        if !entered && !self.registry.has_room_for(signature.weight() + contribution.weight()) {
            let failure = Failure::TooManyEarlyRounds(self.me);
            self.say(Report::once(self.world.cause(&failure)));
            return self.send(from, Message::Release { serial, release: Release::Failed(failure) });
        }
        let mut round = match self.open_round(&signature) {
            Ok(round) => round,
            Err(failure) => {
                return self.send(from, Message::Release { serial, release: Release::Failed(failure) });
            }
        };
        if let Some(slot) = round.slot_of(from).filter(|_| round.phase == Phase::Gathering) {
            let sound = contribution.sizes.is_empty()
                || contribution.sizes.len() == round.tree.place.children[slot].len();
            if sound {
                round.arrivals[slot] =
                    Some(Arrival { serial, contribution, since: self.now, leaving: false });
            }
        }
        if let Some(dead) = self.dead_member(&round.tree) {
            self.close_round(&signature, &mut round, Release::Failed(dead), None);
        }
        self.advance(signature, round);
    }

    pub(super) fn withdraw(&mut self, from: Peer, signature: Signature, serial: u64) {
        let Some(mut round) = self.registry.take(&signature) else { return };
        let arrival = round.slot_of(from).and_then(|slot| round.arrivals[slot].as_mut());
        if let Some(arrival) = arrival.filter(|arrival| arrival.serial == serial) {
            arrival.leaving = true;
        }
        self.advance(signature, round);
    }

    pub(super) fn withdrawn(&mut self, from: Peer, serial: u64) {
        if let Some((signature, mut round)) = self.round_sent_to(from, serial) {
            round.phase = Phase::Gathering;
            self.advance(signature, round);
        }
    }

    pub(super) fn commit(&mut self, from: Peer, serial: u64, release: Release) {
        if let Some((signature, mut round)) = self.round_sent_to(from, serial) {
            // The step's tree may be broken, at a lost node or a late one, and bring this news much later.
            let news = match release {
                Release::Failed(Failure::RankLost(proc, loss)) => Some(Broadcast::RankLost(proc, loss)),
                Release::Failed(Failure::NodeLost(peer)) if peer != self.me => {
                    Some(Broadcast::NodeLost { peer, had_finished: false })
                }
                _ => None,
            };
            self.close_round(&signature, &mut round, release, None);
            self.advance(signature, round);
            news.into_iter().for_each(|notice| self.spread(notice));
        }
    }

    /// Takes this node's calls out of a collective, with the root's leave where that is needed.
    pub(super) fn leave(&mut self, signature: &Signature, failure: &Failure) {
        let Some(mut round) = self.registry.take(signature) else { return };
        for call in &mut round.calls {
            call.leaving.get_or_insert_with(|| failure.clone());
        }
        self.advance(signature.clone(), round);
    }

    /// Fails a collective at once, which is right only if the root can never be asked.
    pub(super) fn break_round(&mut self, signature: &Signature, failure: &Failure) {
        let Some(mut round) = self.registry.take(signature) else { return };
        while !round.is_idle() {
            self.close_round(signature, &mut round, Release::Failed(failure.clone()), None);
        }
    }

    pub(super) fn sweep_registry(&mut self) {
        for signature in self.registry.due(self.now) {
            let Some(mut round) = self.registry.take(&signature) else { continue };
            for call in round.calls.iter_mut().filter(|call| call.deadline.is_some_and(|at| at <= self.now)) {
                call.leaving.get_or_insert(Failure::Timeout);
            }
            if self.watch_time(&round).is_some_and(|at| at <= self.now) {
                round.watched = true;
                self.start_vigil(&signature, &round.tree);
            }
            self.advance(signature, round);
        }
    }

    fn open_round(&mut self, signature: &Signature) -> Result<Round, Failure> {
        match self.registry.take(signature) {
            Some(round) => Ok(round),
            None => self.world.tree(&signature.set).map(Round::new),
        }
    }

    fn round_sent_to(&mut self, parent: Peer, serial: u64) -> Option<(Signature, Round)> {
        let signature = self.registry.sent_as(serial)?;
        self.registry.get(&signature).filter(|round| round.tree.parent() == Some(parent))?;
        self.registry.take(&signature).map(|round| (signature, round))
    }

    /// Does all that the round's state now allows, and puts it back in the registry.
    fn advance(&mut self, signature: Signature, mut round: Round) {
        loop {
            self.release_leavers(&signature, &mut round);
            if round.phase != Phase::Gathering || !round.is_complete() || self.ending.has_begun() {
                break;
            }
            let contribution = round.contribution(self.now, schedule::inline_limit(&self.settings));
            if let Some(parent) = round.tree.parent() {
                let serial = self.next_number();
                round.phase = Phase::Sent { serial, withdrawal_asked: None };
                self.send(parent, Message::Arrive { signature: signature.clone(), serial, contribution });
            } else {
                let (release, timing) = self.decide(&signature, &round, contribution);
                self.close_round(&signature, &mut round, release, timing);
            }
        }
        let deadlines =
            round.calls.iter().filter(|call| call.leaving.is_none()).filter_map(|call| call.deadline);
        let ask_again = match round.phase {
            Phase::Sent { withdrawal_asked: Some(asked), .. } => Some(asked + ASK_WITHDRAWAL_AGAIN),
            _ => None,
        };
        let alarm = deadlines.chain(ask_again).chain(self.watch_time(&round)).min();
        self.registry.put(signature, round, alarm);
    }

    /// Lets go of those who want out, or asks the parent's leave for them.
    fn release_leavers(&mut self, signature: &Signature, round: &mut Round) {
        let bound_calls = usize::from(round.phase != Phase::Gathering);
        while let Some(at) = round.calls.iter().skip(bound_calls).position(|call| call.leaving.is_some()) {
            if let Some(Call { ticket, leaving: Some(failure), .. }) = round.calls.remove(at + bound_calls) {
                self.fail_call(signature, ticket, failure);
            }
        }
        match (round.phase, round.tree.parent()) {
            (Phase::Sent { serial, withdrawal_asked }, Some(parent)) => {
                let may_ask = withdrawal_asked.is_none_or(|asked| asked + ASK_WITHDRAWAL_AGAIN <= self.now);
                if may_ask && round.anyone_leaving() {
                    round.phase = Phase::Sent { serial, withdrawal_asked: Some(self.now) };
                    self.send(parent, Message::Withdraw { signature: signature.clone(), serial });
                }
            }
            _ => {
                for (child, slot) in round.tree.children().zip(&mut round.arrivals) {
                    if let Some(Arrival { serial, .. }) = slot.take_if(|arrival| arrival.leaving) {
                        self.send(child, Message::Withdrawn { serial });
                    }
                }
            }
        }
    }

    /// When to look into the round's wait. Once the arrival has gone up, the parent does that, and
    /// only the parent's own health is left to watch.
    fn watch_time(&self, round: &Round) -> Option<Instant> {
        let patience =
            if round.phase == Phase::Gathering { survey::FIRST_LOOK } else { self.look_interval() };
        round.since().filter(|_| !round.watched).map(|since| since + patience)
    }

    fn decide(
        &mut self,
        signature: &Signature,
        round: &Round,
        contribution: Contribution,
    ) -> (Release, Option<Timing>) {
        let bytes = contribution.total();
        let checked = match (contribution.collecting, contribution.not_collecting) {
            (Some(collecting), Some(not_collecting)) => {
                Err(Failure::CollectMismatch { collecting, not_collecting })
            }
            _ if bytes > limits::COLLECTIVE_BYTES => Err(Failure::TooLarge { bytes }),
            _ => self.groups.decide(
                signature,
                self.me,
                round.tree.members.peers().len(),
                self.settings.max_groups,
            ),
        };
        let context_id = match checked {
            Ok(context_id) => context_id.filter(|_| contribution.wants_context_id),
            Err(failure) => {
                self.say(self.world.collective_failed(signature, &failure));
                return (Release::Failed(failure), None);
            }
        };
        let (release, algorithm) = if contribution.carries_all_data() {
            (Release::Result { context_id, data: contribution.data.joined().into() }, Algorithm::Tree)
        } else {
            let ends = contribution.sizes.iter().scan(0, |end, size| {
                *end += size;
                Some(*end)
            });
            let algorithm = schedule::choose(&self.settings, &round.tree, bytes);
            let round = RoundId { root: self.me, number: self.next_number() };
            (
                Release::Exchange {
                    context_id,
                    round,
                    algorithm,
                    offsets: [0].into_iter().chain(ends).collect(),
                },
                algorithm,
            )
        };
        let Contribution { waited, last_to_arrive, .. } = contribution;
        (
            release,
            self.settings.summary.then_some(Timing {
                algorithm,
                bytes,
                committed: self.now,
                waited,
                last_to_arrive,
            }),
        )
    }

    fn close_round(
        &mut self,
        signature: &Signature,
        round: &mut Round,
        release: Release,
        timing: Option<Timing>,
    ) {
        let (call, children) = round.close();
        // A rank that got the error would exit, and its loss could be printed before the true cause.
        let withheld = matches!(release, Release::Failed(_)) && self.ending.is_expected();
        for (child, serial) in children.into_iter().filter(|_| !withheld) {
            self.send(child, Message::Release { serial, release: release.clone() });
        }
        self.drop_vigil(signature);
        let Some(call) = call else { return };
        match release {
            Release::Failed(failure) => self.fail_call(signature, call.ticket, failure),
            Release::Result { context_id, data } => {
                self.complete_call(signature, (call.ticket, call.since), data, context_id, timing)
            }
            Release::Exchange { context_id, round: id, algorithm, offsets } => {
                let tree = round.tree.clone();
                let committed = Committed {
                    signature: signature.clone(),
                    tree,
                    algorithm,
                    ticket: call.ticket,
                    context_id,
                    timing,
                    entered: call.since,
                    is_forsaken: false,
                };
                self.start_exchange(id, committed, &offsets, call.data);
            }
        }
    }

    pub(super) fn complete_call(
        &mut self,
        signature: &Signature,
        (ticket, entered): (Ticket, Instant),
        data: Payload,
        context_id: Option<u64>,
        timing: Option<Timing>,
    ) {
        if signature.kind == Kind::Fence && signature.set == *self.world.everyone() {
            self.modex.passed_whole_step_fence(entered);
        } else {
            self.modex.passed_other_collective(self.now);
        }
        if matches!(signature.kind, Kind::Connect | Kind::Disconnect)
            && self.world.leads_own_part(&signature.set)
        {
            for step in signature.set.steps().filter(|&step| step != self.me.step).collect::<Vec<_>>() {
                self.tell_head(Routed::Connection { step, connected: signature.kind == Kind::Connect });
            }
        }
        if let Some(Timing { algorithm, bytes, committed, waited, last_to_arrive }) = timing {
            let (collective, last_node) = (self.world.collective(signature), self.world.node(last_to_arrive));
            let time = waited.saturating_add(self.now - committed);
            self.outputs.push_back(Output::Record(RoundRecord {
                collective,
                algorithm,
                bytes,
                time,
                last_node,
            }));
        }
        self.answer(ticket, Ok(Reply::Collective { data, context_id }));
    }

    /// Gives the error to every local member, or ends the step if libpmix would not.
    pub(super) fn fail_call(&mut self, signature: &Signature, ticket: Ticket, failure: Failure) {
        if self.is_doomed() {
            return;
        }
        self.share_loss(signature);
        let is_callers_mistake = matches!(
            failure,
            Failure::NoSuchRank(_) | Failure::NotAMember | Failure::ForeignNamespace | Failure::Unsupported
        );
        let would_mislead = signature.kind == Kind::Fence
            && !self.fence_errors_reach_all
            && self.world.members_on(self.me, &signature.set).len() > 1;
        if would_mislead {
            let mut report = self.world.collective_failed(signature, &failure);
            report.text += "; this libpmix cannot tell that to several ranks of a node, so the step ends";
            // Under recovery the loss has had its line, which promised that the step goes on.
            report.topic = report.topic.filter(|_| !self.settings.recover);
            self.end_or_withhold(report);
        } else {
            if is_callers_mistake {
                self.say(self.world.collective_failed(signature, &failure));
            }
            self.answer(ticket, Err(failure));
        }
    }
}
