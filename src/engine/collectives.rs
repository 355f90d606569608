//! A round's way up the tree, the root's verdict, and its way down.

use super::{Collective, Engine, Output, Reply, Ticket, exchanges::Committed, survey};
use crate::collective::{Arrival, Call, Phase, Round, schedule};
use crate::step::{Algorithm, Failure, Key, Kind, Payload, Peer, ProcSet, RoundId, Tally, limits};
use crate::wire::{Errand, Message, Notice, Report, RoundRecord, Verdict};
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
        let key = match self.world.resolve(&request.procs) {
            Ok(set) => Key { kind: request.kind, set },
            Err(failure) => {
                let local = self.world.procs_on(self.me).filter(|&proc| request.procs.names(proc));
                let set = ProcSet::of(self.me.step, local.map(|proc| proc.rank).collect());
                return self.fail_call(&Key { kind: request.kind, set }, ticket, failure);
            }
        };
        let mut round = match self.open_round(&key) {
            Ok(round) => round,
            Err(failure) => return self.fail_call(&key, ticket, failure),
        };
        match request.refusal.or_else(|| self.obstacle(&key, request.incomplete)) {
            Some(failure) => self.fail_call(&key, ticket, failure),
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
        self.advance(key, round);
    }

    pub(super) fn arrive(&mut self, from: Peer, key: Key, serial: u64, tally: Tally) {
        self.share_loss(&key);
        let entered = self.registry.get(&key).is_some_and(|round| !round.calls.is_empty());
        if !entered && !self.registry.has_room_for(key.weight() + tally.weight()) {
            let failure = Failure::TooManyEarlyRounds(self.me);
            self.say(Report::once(self.world.cause(&failure)));
            return self.send(from, Message::Commit { serial, verdict: Verdict::Failed(failure) });
        }
        let mut round = match self.open_round(&key) {
            Ok(round) => round,
            Err(failure) => {
                return self.send(from, Message::Commit { serial, verdict: Verdict::Failed(failure) });
            }
        };
        if let Some(slot) = round.slot_of(from).filter(|_| round.phase == Phase::Gathering) {
            let sound = tally.sizes.is_empty() || tally.sizes.len() == round.team.place.children[slot].len();
            if sound {
                round.arrivals[slot] = Some(Arrival { serial, tally, since: self.now, leaving: false });
            }
        }
        if let Some(dead) = self.dead_member(&round.team) {
            self.close_round(&key, &mut round, Verdict::Failed(dead), None);
        }
        self.advance(key, round);
    }

    pub(super) fn withdraw(&mut self, from: Peer, key: Key, serial: u64) {
        let Some(mut round) = self.registry.take(&key) else { return };
        let arrival = round.slot_of(from).and_then(|slot| round.arrivals[slot].as_mut());
        if let Some(arrival) = arrival.filter(|arrival| arrival.serial == serial) {
            arrival.leaving = true;
        }
        self.advance(key, round);
    }

    pub(super) fn withdrawn(&mut self, from: Peer, serial: u64) {
        if let Some((key, mut round)) = self.round_sent_to(from, serial) {
            round.phase = Phase::Gathering;
            self.advance(key, round);
        }
    }

    pub(super) fn commit(&mut self, from: Peer, serial: u64, verdict: Verdict) {
        if let Some((key, mut round)) = self.round_sent_to(from, serial) {
            // The step's tree may be broken, at a lost node or a late one, and bring this news much later.
            let news = match verdict {
                Verdict::Failed(Failure::RankLost(proc, loss)) => Some(Notice::RankLost(proc, loss)),
                Verdict::Failed(Failure::NodeLost(peer)) if peer != self.me => {
                    Some(Notice::NodeLost { peer, had_finished: false })
                }
                _ => None,
            };
            self.close_round(&key, &mut round, verdict, None);
            self.advance(key, round);
            news.into_iter().for_each(|notice| self.spread(notice));
        }
    }

    /// Takes this node's calls out of a collective, with the root's leave where that is needed.
    pub(super) fn leave(&mut self, key: &Key, failure: &Failure) {
        let Some(mut round) = self.registry.take(key) else { return };
        for call in &mut round.calls {
            call.leaving.get_or_insert_with(|| failure.clone());
        }
        self.advance(key.clone(), round);
    }

    /// Fails a collective at once, which is right only if the root can never be asked.
    pub(super) fn break_round(&mut self, key: &Key, failure: &Failure) {
        let Some(mut round) = self.registry.take(key) else { return };
        while !round.is_idle() {
            self.close_round(key, &mut round, Verdict::Failed(failure.clone()), None);
        }
    }

    pub(super) fn sweep_registry(&mut self) {
        for key in self.registry.due(self.now) {
            let Some(mut round) = self.registry.take(&key) else { continue };
            for call in round.calls.iter_mut().filter(|call| call.deadline.is_some_and(|at| at <= self.now)) {
                call.leaving.get_or_insert(Failure::Timeout);
            }
            if self.watch_time(&round).is_some_and(|at| at <= self.now) {
                round.watched = true;
                self.start_vigil(&key, &round.team);
            }
            self.advance(key, round);
        }
    }

    fn open_round(&mut self, key: &Key) -> Result<Round, Failure> {
        match self.registry.take(key) {
            Some(round) => Ok(round),
            None => self.world.team(&key.set).map(Round::new),
        }
    }

    fn round_sent_to(&mut self, parent: Peer, serial: u64) -> Option<(Key, Round)> {
        let key = self.registry.sent_as(serial)?;
        self.registry.get(&key).filter(|round| round.team.parent() == Some(parent))?;
        self.registry.take(&key).map(|round| (key, round))
    }

    /// Does all that the round's state now allows, and puts it back in the registry.
    fn advance(&mut self, key: Key, mut round: Round) {
        loop {
            self.release_leavers(&key, &mut round);
            if round.phase != Phase::Gathering || !round.is_complete() || self.ending.has_begun() {
                break;
            }
            let tally = round.tally(self.now, schedule::inline_limit(&self.settings));
            if let Some(parent) = round.team.parent() {
                let serial = self.next_number();
                round.phase = Phase::Sent { serial, withdrawal_asked: None };
                self.send(parent, Message::Arrive { key: key.clone(), serial, tally });
            } else {
                let (verdict, timing) = self.decide(&key, &round, tally);
                self.close_round(&key, &mut round, verdict, timing);
            }
        }
        let deadlines =
            round.calls.iter().filter(|call| call.leaving.is_none()).filter_map(|call| call.deadline);
        let ask_again = match round.phase {
            Phase::Sent { withdrawal_asked: Some(asked), .. } => Some(asked + ASK_WITHDRAWAL_AGAIN),
            _ => None,
        };
        let alarm = deadlines.chain(ask_again).chain(self.watch_time(&round)).min();
        self.registry.put(key, round, alarm);
    }

    /// Lets go of those who want out, or asks the parent's leave for them.
    fn release_leavers(&mut self, key: &Key, round: &mut Round) {
        let bound_calls = usize::from(round.phase != Phase::Gathering);
        while let Some(at) = round.calls.iter().skip(bound_calls).position(|call| call.leaving.is_some()) {
            if let Some(Call { ticket, leaving: Some(failure), .. }) = round.calls.remove(at + bound_calls) {
                self.fail_call(key, ticket, failure);
            }
        }
        match (round.phase, round.team.parent()) {
            (Phase::Sent { serial, withdrawal_asked }, Some(parent)) => {
                let may_ask = withdrawal_asked.is_none_or(|asked| asked + ASK_WITHDRAWAL_AGAIN <= self.now);
                if may_ask && round.anyone_leaving() {
                    round.phase = Phase::Sent { serial, withdrawal_asked: Some(self.now) };
                    self.send(parent, Message::Withdraw { key: key.clone(), serial });
                }
            }
            _ => {
                for (child, slot) in round.team.children().zip(&mut round.arrivals) {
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

    fn decide(&mut self, key: &Key, round: &Round, tally: Tally) -> (Verdict, Option<Timing>) {
        let bytes = tally.total();
        let checked = match (tally.collecting, tally.not_collecting) {
            (Some(collecting), Some(not_collecting)) => {
                Err(Failure::CollectMismatch { collecting, not_collecting })
            }
            _ if bytes > limits::COLLECTIVE_BYTES => Err(Failure::TooLarge { bytes }),
            _ => self.groups.decide(key, self.me, round.team.members.peers().len(), self.settings.max_groups),
        };
        let context_id = match checked {
            Ok(context_id) => context_id.filter(|_| tally.wants_context_id),
            Err(failure) => {
                self.say(self.world.collective_failed(key, &failure));
                return (Verdict::Failed(failure), None);
            }
        };
        let (verdict, algorithm) = if tally.carries_all_data() {
            (Verdict::Result { context_id, data: tally.data.joined().into() }, Algorithm::Tree)
        } else {
            let ends = tally.sizes.iter().scan(0, |end, size| {
                *end += size;
                Some(*end)
            });
            let algorithm = schedule::choose(&self.settings, &round.team, bytes);
            let round = RoundId { root: self.me, number: self.next_number() };
            (
                Verdict::Exchange {
                    context_id,
                    round,
                    algorithm,
                    offsets: [0].into_iter().chain(ends).collect(),
                },
                algorithm,
            )
        };
        let Tally { waited, last_to_arrive, .. } = tally;
        (
            verdict,
            self.settings.summary.then_some(Timing {
                algorithm,
                bytes,
                committed: self.now,
                waited,
                last_to_arrive,
            }),
        )
    }

    fn close_round(&mut self, key: &Key, round: &mut Round, verdict: Verdict, timing: Option<Timing>) {
        let (call, children) = round.close();
        // A rank that got the error would exit, and its loss could be printed before the true cause.
        let withheld = matches!(verdict, Verdict::Failed(_)) && self.ending.is_expected();
        for (child, serial) in children.into_iter().filter(|_| !withheld) {
            self.send(child, Message::Commit { serial, verdict: verdict.clone() });
        }
        self.drop_vigil(key);
        let Some(call) = call else { return };
        match verdict {
            Verdict::Failed(failure) => self.fail_call(key, call.ticket, failure),
            Verdict::Result { context_id, data } => {
                self.complete_call(key, (call.ticket, call.since), data, context_id, timing)
            }
            Verdict::Exchange { context_id, round: id, algorithm, offsets } => {
                let team = round.team.clone();
                let committed = Committed {
                    key: key.clone(),
                    team,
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
        key: &Key,
        (ticket, entered): (Ticket, Instant),
        data: Payload,
        context_id: Option<u64>,
        timing: Option<Timing>,
    ) {
        if key.kind == Kind::Fence && key.set == *self.world.everyone() {
            self.modex.passed_whole_step_fence(entered);
        } else {
            self.modex.passed_other_collective(self.now);
        }
        if matches!(key.kind, Kind::Connect | Kind::Disconnect) && self.world.leads_own_part(&key.set) {
            for step in key.set.steps().filter(|&step| step != self.me.step).collect::<Vec<_>>() {
                self.tell_head(Errand::Bond { step, bonded: key.kind == Kind::Connect });
            }
        }
        if let Some(Timing { algorithm, bytes, committed, waited, last_to_arrive }) = timing {
            let (collective, last_node) = (self.world.collective(key), self.world.node(last_to_arrive));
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
    pub(super) fn fail_call(&mut self, key: &Key, ticket: Ticket, failure: Failure) {
        if self.is_doomed() {
            return;
        }
        self.share_loss(key);
        let is_callers_mistake = matches!(
            failure,
            Failure::NoSuchRank(_) | Failure::NotAMember | Failure::ForeignNamespace | Failure::Unsupported
        );
        let would_mislead = key.kind == Kind::Fence
            && !self.fence_errors_reach_all
            && self.world.members_on(self.me, &key.set).len() > 1;
        if would_mislead {
            let mut report = self.world.collective_failed(key, &failure);
            report.text += "; this libpmix cannot tell that to several ranks of a node, so the step ends";
            // Under recovery the loss has had its line, which promised that the step goes on.
            report.topic = report.topic.filter(|_| !self.settings.recover);
            self.end_or_withhold(report);
        } else {
            if is_callers_mistake {
                self.say(self.world.collective_failed(key, &failure));
            }
            self.answer(ticket, Err(failure));
        }
    }
}
