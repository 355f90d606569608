//! Fences, connects and groups: a round's way up the tree, the root's decision, and the release's way down.

mod exchanges;
mod groups;
#[cfg(test)]
mod tests;

use super::context::Context;
use super::event::Event;
use super::timer::Timer;
use crate::collective::{Arrival, Call, Chunk, Phase, Registry, Round, TreeView, cost};
use crate::durations::{LAST_RELEASE_TIME, STALL_DELAY, WITHDRAWAL_RETRY};
use crate::step::{
    Algorithm, Contribution, Failure, Kind, Loss, Peer, Proc, ProcSet, Reservation, RoundId, Signature,
    StepId, limits, size_in_bytes,
};
use crate::wire::{Broadcast, Message, Release, Report};
use exchanges::{Decision, Exchanges, Released, fail_call};
use fenceline_common::{Collective, Ticket};
use groups::Groups;
use std::{collections::BTreeMap, time::Duration, time::Instant};

#[derive(Default)]
pub struct Collectives {
    registry: Registry,
    exchanges: Exchanges,
    groups: Groups,
    /// Rounds that have failed at every member. The failure is kept if the local call is still to come.
    refusals: BTreeMap<Signature, (Option<Failure>, Reservation)>,
    calls_made: u64,
}

impl Collectives {
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub fn is_idle(&self) -> bool {
        self.registry.is_empty() && self.exchanges.is_empty()
    }

    pub fn leads_no_group(&self) -> bool {
        self.groups.is_empty()
    }

    /// All of this node's members have called.
    pub fn enter(&mut self, cx: &mut Context, ticket: Ticket, request: Collective) {
        let signature = match cx.steps.resolve(&request.procs) {
            Ok(set) => Signature { kind: request.kind, set },
            Err(failure) => {
                let local = cx.steps.procs_on(cx.me).filter(|&proc| request.procs.names(proc));
                let set = ProcSet::of(cx.me.step, local.map(|proc| proc.rank).collect());
                let signature = Signature { kind: request.kind, set };
                return cx.emit(Event::CallFailed { signature, ticket, failure });
            }
        };
        let mut round = match self.open_round(cx, &signature) {
            Ok(round) => round,
            Err(failure) => return cx.emit(Event::CallFailed { signature, ticket, failure }),
        };
        self.calls_made += 1;
        let (number, bytes) = (self.calls_made, request.data.len());
        log::debug!("round {number} starts with {bytes} bytes: {}", cx.words().collective(&signature));
        match request.refusal.or_else(|| self.obstacle(cx, &signature, request.incomplete)) {
            Some(failure) => cx.emit(Event::CallFailed { signature: signature.clone(), ticket, failure }),
            None => round.calls.push_back(Call {
                ticket,
                number,
                data: request.data.joined(),
                collect: request.collect,
                wants_context_id: request.wants_context_id,
                since: cx.now,
                deadline: request.timeout.and_then(|timeout| cx.now.checked_add(timeout)),
                leaving: None,
            }),
        }
        self.advance(cx, signature, round);
    }

    /// Why this node's call cannot join the collective, if it cannot.
    fn obstacle(&mut self, cx: &mut Context, signature: &Signature, incomplete: bool) -> Option<Failure> {
        // After a death libpmix completes later fences without the dead rank, and says nothing.
        let local = cx.ranks.first_gone(&signature.set).map(|(proc, loss)| Failure::RankLost(proc, loss));
        let dropped = incomplete.then_some(Failure::Incomplete(cx.me));
        if let Some(failure) = cx.known_loss(&signature.set).or(local).or(dropped) {
            cx.emit(Event::Loss { failure: failure.clone(), needed_by: Some(signature.clone()) });
            return Some(failure);
        }
        let refusal = self.refusals.get_mut(signature)?.0.take()?;
        self.refusals.remove(signature);
        Some(refusal)
    }

    /// A child's whole subtree has entered.
    pub fn arrive(
        &mut self,
        cx: &mut Context,
        child: Peer,
        signature: Signature,
        serial: u64,
        contribution: Contribution,
    ) {
        cx.emit(Event::CollectiveAwaited(signature.clone()));
        let bytes = size_in_bytes(&(&signature, &contribution)) + contribution.data.len() as u64;
        let round = if self.registry.has_entered(&signature) || cx.early.has_room(bytes) {
            self.open_round(cx, &signature)
        } else {
            let failure = Failure::TooManyEarlyRounds(cx.me);
            cx.report(Report::once(cx.words().cause(&failure)));
            Err(failure)
        };
        let mut round = match round {
            Ok(round) => round,
            Err(failure) => {
                return cx.send(child, Message::Release { serial, release: Release::Failed(failure) });
            }
        };
        round.add_arrival(child, Arrival { serial, contribution, bytes, since: cx.now, leaving: false });
        if let Some(dead) = cx.tree.first_dead_in(&round.tree) {
            self.close_round(cx, &signature, &mut round, Release::Failed(Failure::NodeLost(dead)), None);
        }
        self.advance(cx, signature, round);
    }

    pub fn withdraw(&mut self, cx: &mut Context, child: Peer, signature: Signature, serial: u64) {
        let Some(mut round) = self.registry.take(&signature) else { return };
        round.mark_leaving(child, serial);
        self.advance(cx, signature, round);
    }

    pub fn withdrawn(&mut self, cx: &mut Context, parent: Peer, serial: u64) {
        let Some((signature, mut round)) = self.registry.take_sent(parent, serial) else { return };
        round.phase = Phase::Gathering;
        self.advance(cx, signature, round);
    }

    pub fn release(&mut self, cx: &mut Context, parent: Peer, serial: u64, release: Release) {
        let Some((signature, mut round)) = self.registry.take_sent(parent, serial) else { return };
        // The broadcast of this loss may be held up for long, at a lost node or a late one.
        let loss = match release {
            Release::Failed(Failure::RankLost(proc, loss)) => Some(Broadcast::RankLost(proc, loss)),
            Release::Failed(Failure::NodeLost(peer)) if peer != cx.me => {
                Some(Broadcast::NodeLost { peer, had_finished: false })
            }
            _ => None,
        };
        self.close_round(cx, &signature, &mut round, release, None);
        self.advance(cx, signature, round);
        if let Some(loss) = loss {
            cx.broadcast(loss);
        }
    }

    pub fn chunk(&mut self, cx: &mut Context, round: RoundId, chunk: Chunk) {
        self.exchanges.receive(cx, round, chunk, &self.registry);
    }

    pub fn check_exchange(&mut self, cx: &mut Context, round: RoundId) {
        self.exchanges.check(cx, round, &self.registry);
    }

    /// Withdraws the calls whose own timeout has passed, and has a long wait looked into.
    pub fn check_round(&mut self, cx: &mut Context, signature: Signature) {
        let Some(mut round) = self.registry.take(&signature) else { return };
        for call in round.calls.iter_mut().filter(|call| call.deadline.is_some_and(|at| at <= cx.now)) {
            call.leaving.get_or_insert(Failure::Timeout);
        }
        if stall_time(cx, &round).is_some_and(|at| at <= cx.now) {
            round.is_stalled = true;
            if self.has_other_protocol(&signature) {
                cx.emit(Event::Fault(
                    cx.words().collective_failed(&signature, &Failure::MixedProtocols).text,
                ));
            }
            cx.emit(Event::RoundStalled(signature.clone(), round.tree.clone()));
        }
        self.advance(cx, signature, round);
    }

    /// Whether the same ranks are awaited both in a fence and in PMI's barrier, of which `signature` is one.
    fn has_other_protocol(&self, signature: &Signature) -> bool {
        let kind = match signature.kind {
            Kind::Fence => Kind::Barrier(0),
            Kind::Barrier(_) => Kind::Fence,
            _ => return false,
        };
        self.registry.get(&Signature { kind, set: signature.set.clone() }).is_some()
    }

    /// libpmix has timers of its own for all but fences. They run on while the job is suspended, and a call that
    /// they fail must not stay in its round.
    pub fn count_suspended_time(&mut self, cx: &mut Context, time: Duration) {
        for signature in self.registry.select(|signature, _| signature.kind != Kind::Fence) {
            let Some(mut round) = self.registry.take(&signature) else { continue };
            for deadline in round.calls.iter_mut().filter_map(|call| call.deadline.as_mut()) {
                *deadline -= time;
            }
            self.advance(cx, signature, round);
        }
    }

    fn open_round(&mut self, cx: &Context, signature: &Signature) -> Result<Round, Failure> {
        match self.registry.take(signature) {
            Some(round) => Ok(round),
            None => cx.steps.tree_of(&signature.set).map(Round::new),
        }
    }

    /// Does all that the round's state now allows, and puts it back in the registry.
    fn advance(&mut self, cx: &mut Context, signature: Signature, mut round: Round) {
        loop {
            let_leavers_go(cx, &signature, &mut round);
            if round.phase != Phase::Gathering || !round.is_complete() || !cx.status.serves_ranks() {
                break;
            }
            let may_ride = |bytes| cost::rides_with_arrival(&cx.settings, &round.tree, bytes);
            let contribution = round.contribution(cx.now, may_ride);
            if let Some(parent) = round.tree.parent() {
                let serial = cx.next_number();
                round.phase = Phase::Sent { serial, withdrawal_asked: None };
                cx.send(parent, Message::Arrive { signature: signature.clone(), serial, contribution });
            } else {
                let (release, decision) = self.decide(cx, &signature, &round.tree, contribution);
                self.close_round(cx, &signature, &mut round, release, decision);
            }
        }
        let timeouts =
            round.calls.iter().filter(|call| call.leaving.is_none()).filter_map(|call| call.deadline);
        let retry = match round.phase {
            Phase::Sent { withdrawal_asked: Some(asked), .. } => Some(asked + WITHDRAWAL_RETRY),
            _ => None,
        };
        match timeouts.chain(retry).chain(stall_time(cx, &round)).min() {
            Some(at) => cx.timers.set(Timer::Round(signature.clone()), at),
            None => cx.timers.cancel(&Timer::Round(signature.clone())),
        }
        round.early = round.calls.is_empty().then(|| cx.early.reserve(round.arrived_bytes()));
        self.registry.put(signature, round);
    }

    /// The root's part. Only it sees all contributions, so the members cannot come to disagree.
    fn decide(
        &mut self,
        cx: &mut Context,
        signature: &Signature,
        tree: &TreeView,
        all: Contribution,
    ) -> (Release, Option<Decision>) {
        let bytes = all.total();
        let checked = match (all.collecting, all.not_collecting) {
            (Some(collecting), Some(not_collecting)) => {
                Err(Failure::CollectMismatch { collecting, not_collecting })
            }
            _ if bytes > limits::COLLECTIVE_BYTES => Err(Failure::TooLarge { bytes }),
            _ => self.groups.decide(signature, cx.me, cx.settings.max_groups),
        };
        let context_id = match checked {
            Ok(context_id) => context_id.filter(|_| all.wants_context_id),
            Err(failure) => {
                cx.report(cx.words().collective_failed(signature, &failure));
                return (Release::Failed(failure), None);
            }
        };
        let (release, algorithm) = if all.carries_all_data() {
            (Release::Result { context_id, data: all.data.joined().into() }, Algorithm::Tree)
        } else {
            let algorithm = cost::choose(&cx.settings, &tree.members, bytes);
            let round = RoundId { root: cx.me, number: cx.next_number() };
            (Release::Exchange { context_id, round, algorithm, offsets: all.offsets() }, algorithm)
        };
        let Contribution { waited, last_to_arrive, .. } = all;
        (release, Some(Decision { algorithm, at: cx.now, waited, last_to_arrive }))
    }

    /// Passes the release on to the children, and applies it to this node's call.
    fn close_round(
        &mut self,
        cx: &mut Context,
        signature: &Signature,
        round: &mut Round,
        release: Release,
        decision: Option<Decision>,
    ) {
        let (call, children) = round.close();
        // A rank that got the error would exit, and its loss could be printed before the true cause.
        let is_withheld = matches!(release, Release::Failed(_)) && cx.status.is_failing();
        if !is_withheld {
            for (child, serial) in children {
                cx.send(child, Message::Release { serial, release: release.clone() });
            }
        }
        cx.emit(Event::RoundClosed(signature.clone()));
        let Some(call) = call else { return };
        let released = Released { signature: signature.clone(), tree: round.tree.clone(), call, decision };
        match release {
            Release::Failed(failure) => fail_call(cx, released.signature, &released.call, failure),
            Release::Result { context_id, data } => {
                released.complete(cx, data.len() as u64, data, context_id)
            }
            Release::Exchange { context_id, round, algorithm, offsets } => {
                self.exchanges.start(cx, round, released, algorithm, &offsets, context_id)
            }
        }
    }

    /// Takes this node's calls out of a collective, with the root's leave where that is needed.
    fn leave(&mut self, cx: &mut Context, signature: &Signature, failure: &Failure) {
        let Some(mut round) = self.registry.take(signature) else { return };
        for call in &mut round.calls {
            call.leaving.get_or_insert_with(|| failure.clone());
        }
        self.advance(cx, signature.clone(), round);
    }

    /// Fails a collective at once, which is right only if the root can never release it.
    pub fn break_round(&mut self, cx: &mut Context, signature: &Signature, failure: &Failure) {
        let Some(mut round) = self.registry.take(signature) else { return };
        cx.timers.cancel(&Timer::Round(signature.clone()));
        while !round.is_idle() {
            self.close_round(cx, signature, &mut round, Release::Failed(failure.clone()), None);
        }
    }

    pub fn rank_lost(&mut self, cx: &mut Context, proc: Proc, loss: Loss) {
        for signature in self.registry.select(|signature, _| signature.set.contains(proc)) {
            self.leave(cx, &signature, &Failure::RankLost(proc, loss));
        }
    }

    pub fn node_lost(&mut self, cx: &mut Context, peer: Peer) {
        for signature in self.registry.select(|_, round| round.tree.includes(peer)) {
            // The loss comes first: if it ends the step, no member is given the error.
            cx.emit(Event::Loss { failure: Failure::NodeLost(peer), needed_by: Some(signature.clone()) });
            cx.emit(Event::RoundBroken(signature, Failure::NodeLost(peer)));
        }
        self.exchanges.fail(cx, |cx, released| cx.tree.first_dead_in(&released.tree).map(Failure::NodeLost));
    }

    /// A step that ended well may have done its part in a round that others are still finishing, so the
    /// release and the data are awaited from those.
    pub fn step_ended(&mut self, cx: &mut Context, step: StepId, clean: bool) {
        let includes_it = |signature: &Signature| signature.set.steps().any(|other| other == step);
        for signature in self.registry.select(|signature, _| includes_it(signature)) {
            let sent = self.registry.get(&signature).filter(|round| clean && round.phase != Phase::Gathering);
            match sent.and_then(|round| round.tree.parent()) {
                Some(parent) if !cx.steps.is_gone(parent.step) => {}
                Some(_) => cx.timers.set_by(Timer::LastRelease(signature, step), cx.now + LAST_RELEASE_TIME),
                None => self.fail_for_step(cx, &signature, step),
            }
        }
        if !clean {
            self.exchanges
                .fail(cx, |_, released| includes_it(&released.signature).then_some(Failure::StepGone(step)));
        }
    }

    pub fn fail_for_step(&mut self, cx: &mut Context, signature: &Signature, step: StepId) {
        let call = self.registry.get(signature).and_then(|round| round.calls.front());
        let failure = call.and_then(|call| call.leaving.clone()).unwrap_or(Failure::StepGone(step));
        if call.is_some() {
            cx.report(cx.words().collective_failed(signature, &failure));
        }
        self.break_round(cx, signature, &failure);
    }

    /// Fails a collective's current round in every step that has a part in it.
    pub fn refuse(&mut self, cx: &mut Context, signature: Signature, failure: Failure) {
        for host in cx.hosts_in_other_steps(&signature.set) {
            cx.send(host, Message::Broadcast(Broadcast::Refused(signature.clone(), failure.clone())));
        }
        cx.broadcast(Broadcast::Refused(signature, failure));
    }

    /// Returns whether it is news.
    pub fn hear_refusal(&mut self, cx: &mut Context, signature: &Signature, failure: &Failure) -> bool {
        let room = cx.early.try_reserve(size_in_bytes(signature));
        let Some(room) = room.filter(|_| !self.refusals.contains_key(signature)) else { return false };
        let has_called = self.registry.has_entered(signature) || *failure == Failure::Incomplete(cx.me);
        let will_call = !has_called && !cx.steps.members_on(cx.me, &signature.set).is_empty();
        self.refusals.insert(signature.clone(), (will_call.then(|| failure.clone()), room));
        let memory = if will_call { cx.settings.timeout } else { STALL_DELAY };
        cx.timers.set(Timer::Refusal(signature.clone()), cx.now + memory);
        self.leave(cx, signature, failure);
        if matches!(failure, Failure::StepGone(_)) {
            self.exchanges
                .fail(cx, |_, released| (released.signature == *signature).then(|| failure.clone()));
            // A child in another step sends nothing more to a step that it believes to have ended, so its arrival
            // would never be withdrawn.
            if self.registry.is_gathering(signature) {
                cx.emit(Event::RoundBroken(signature.clone(), failure.clone()));
            }
        }
        true
    }

    pub fn forget_refusal(&mut self, signature: &Signature) {
        self.refusals.remove(signature);
    }
}

/// Calls and children that want out of the round may go while its arrival has not gone up. After that the
/// parent must be asked, since the root may have released the round already.
fn let_leavers_go(cx: &mut Context, signature: &Signature, round: &mut Round) {
    for (call, failure) in round.take_leaving_calls() {
        fail_call(cx, signature.clone(), &call, failure);
    }
    if let (Phase::Sent { serial, withdrawal_asked }, Some(parent)) = (round.phase, round.tree.parent()) {
        if round.anyone_leaving() && withdrawal_asked.is_none_or(|asked| asked + WITHDRAWAL_RETRY <= cx.now) {
            round.phase = Phase::Sent { serial, withdrawal_asked: Some(cx.now) };
            cx.send(parent, Message::Withdraw { signature: signature.clone(), serial });
        }
    } else {
        for (child, serial) in round.take_arrivals(|arrival| arrival.leaving) {
            cx.send(child, Message::Withdrawn { serial });
        }
    }
}

/// When the round's wait is to be looked into. Once the arrival has gone up the parent does that, and only
/// the parent's own health is left to watch.
fn stall_time(cx: &Context, round: &Round) -> Option<Instant> {
    let delay = if round.phase == Phase::Gathering { STALL_DELAY } else { cx.check_interval() };
    round.since().filter(|_| !round.is_stalled).map(|since| since + delay)
}
