//! Lost ranks and nodes: whether they end the step, and which collectives they fail.

use super::{Engine, Output, RankEvent, Timer, key_map::KeyMap};
use crate::collective::{Phase, TreeView};
use crate::step::{Exit, Failure, Loss, Peer, Proc, ProcSet, Rank, RankSet, Signature, StepId};
use crate::wire::{Broadcast, Message, Report};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// A step that does not use PMIx is mostly over by then, and has sent nothing.
const ANNOUNCE_NEVER_CONNECTED_AFTER: Duration = Duration::from_millis(500);
/// The news that a parent's step has ended may overtake the parent's release.
const LAST_VERDICT_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Losses {
    /// Known to all nodes, in a step that goes on without them.
    ranks: BTreeMap<Proc, Loss>,
    /// The first loss that matters only once a rank here connects.
    dormant: Option<Failure>,
    dormant_is_known_to_all: bool,
    finished_nodes: BTreeSet<Peer>,
    /// Ranks whose loss the local ranks have heard of.
    told: BTreeMap<StepId, RankSet>,
    /// The step is ending because libpmix dropped a rank from this. The next exit may tell which.
    incomplete: Option<Signature>,
    /// Failed rounds, and whether this node has yet to enter and be told.
    refusals: KeyMap<Option<Failure>>,
}

impl Losses {
    pub fn forget_refusal(&mut self, signature: &Signature) {
        self.refusals.remove(signature);
    }
}

impl Engine {
    pub(super) fn rank_changed(&mut self, rank: Rank, event: RankEvent) {
        let proc = Proc { step: self.me.step, rank };
        let Some(loss) = self.ranks.apply(rank, event) else {
            match event {
                RankEvent::Connected => self.wake_dormant_loss(),
                RankEvent::Signalled(exit) => self.task_signalled(proc, exit),
                _ => {}
            }
            return;
        };
        match loss {
            Loss::Finished(_) => {
                if let Some(signature) =
                    self.losses.incomplete.take_if(|signature| signature.set.contains(proc))
                {
                    self.lose(Failure::RankLost(proc, loss), Some(&signature));
                }
            }
            Loss::NeverConnected(exit) if !self.ranks.any_connected() && !self.origin.fails_parent(exit) => {
                if self.losses.dormant.is_none() {
                    self.losses.dormant = Some(Failure::RankLost(proc, loss));
                    self.timers.set(Timer::NeverConnected, self.now + ANNOUNCE_NEVER_CONNECTED_AFTER);
                }
            }
            _ => self.lose(Failure::RankLost(proc, loss), None),
        }
        self.reread_for_exited(rank);
        self.retire_names_of_exited(rank);
        self.tell_vigils_of_exit(proc);
    }

    pub(super) fn announce_never_connected(&mut self) {
        if let Some(Failure::RankLost(proc, Loss::NeverConnected(exit))) = self.losses.dormant {
            self.spread(Broadcast::NeverConnected(proc, exit));
        }
    }

    pub(super) fn hear_never_connected(&mut self, proc: Proc, exit: Exit) -> bool {
        if std::mem::replace(&mut self.losses.dormant_is_known_to_all, true) {
            return false;
        }
        self.losses.dormant.get_or_insert(Failure::RankLost(proc, Loss::NeverConnected(exit)));
        self.wake_dormant_loss();
        // A node that ends the step over it spares the others from all calling the launcher.
        !self.ending.is_expected()
    }

    fn wake_dormant_loss(&mut self) {
        if let Some(failure) = self.losses.dormant.take_if(|_| self.ranks.any_connected()) {
            self.lose(failure, None);
        }
    }

    pub(super) fn loss_ends_step(&self) -> bool {
        self.settings.end_on_lost_rank && !self.settings.recover
    }

    /// Acts on a lost rank, node or step as the settings ask.
    pub(super) fn lose(&mut self, failure: Failure, needed_by: Option<&Signature>) {
        let cause = self.world.cause(&failure);
        let report = match needed_by {
            Some(signature) => {
                Report::on(&cause, format!("{cause}; {} needs it", self.world.collective(signature)))
            }
            None => Report::once(cause),
        };
        if self.loss_ends_step() && !self.ending.is_cancelled() {
            return self.end_for_loss(report, &failure);
        }
        if self.settings.recover || needed_by.is_some() {
            self.say(report);
            if let Failure::RankLost(proc, loss) = failure {
                self.spread(self.ending.notice_of_loss(proc, loss));
            }
        }
    }

    pub(super) fn hear_rank_lost(&mut self, proc: Proc, loss: Loss) -> bool {
        if self.world.host_of(proc).is_none() || self.losses.ranks.contains_key(&proc) {
            return false;
        }

        self.losses.ranks.insert(proc, loss);
        if !matches!(loss, Loss::Finished(_)) {
            self.tell_survivors(proc.step, [proc.rank].into_iter().collect());
        }
        for signature in self.open_keys(|signature, _| signature.set.contains(proc)) {
            self.leave(&signature, &Failure::RankLost(proc, loss));
        }
        true
    }

    /// A rank's loss, its node's and its step's may all be heard, in any order.
    pub(super) fn tell_survivors(&mut self, step: StepId, ranks: RankSet) {
        let Some(descriptor) =
            self.world.descriptor(step).filter(|_| self.settings.recover && self.ranks.any_running())
        else {
            return;
        };
        let told = self.losses.told.entry(step).or_default();
        let untold: RankSet = ranks.iter().filter(|&rank| !told.contains(rank)).collect();
        if !untold.is_empty() {
            *told = RankSet::join([std::mem::take(told), ranks]);
            self.outputs.push_back(Output::Lost(descriptor.clone(), untold));
        }
    }

    /// Another step has ended. If it ended well, it may have done its part in a round that others are
    /// still finishing, so the release and the data are awaited from those.
    pub(super) fn fail_rounds_with(&mut self, step: StepId, clean: bool) {
        let includes = |signature: &Signature| signature.set.steps().any(|other| other == step);
        for signature in self.open_keys(|signature, _| includes(signature)) {
            match self.registry.get(&signature).filter(|round| clean && round.phase != Phase::Gathering) {
                Some(round)
                    if round
                        .tree
                        .parent()
                        .is_some_and(|parent| self.cards.ended_well(parent.step).is_none()) => {}
                Some(_) => self.timers.set_by(Timer::Orphan(signature, step), self.now + LAST_VERDICT_TIME),
                None => self.fail_round_with(&signature, step),
            }
        }
        self.break_exchanges(|_, signature, _| {
            (!clean && includes(signature)).then_some(Failure::StepGone(step))
        });
    }

    pub(super) fn fail_round_with(&mut self, signature: &Signature, step: StepId) {
        let call = self.registry.get(signature).and_then(|round| round.calls.front());
        let failure = call.and_then(|call| call.leaving.clone()).unwrap_or(Failure::StepGone(step));
        if call.is_some() {
            self.say(self.world.collective_failed(signature, &failure));
        }
        self.break_round(signature, &failure);
    }

    pub(super) fn peer_gone(&mut self, peer: Peer) {
        if peer.step != self.me.step {
            return self.foreign_peer_gone(peer);
        }
        self.spread(Broadcast::NodeLost { peer, had_finished: self.completion.is_done(peer) });
    }

    pub(super) fn hear_node_lost(&mut self, peer: Peer, had_finished: bool) -> bool {
        if self.world.descriptor(peer.step).is_none() {
            return false;
        } else if peer == self.me {
            self.fault(format!("the other nodes have given up on {}", self.world.node(peer)));
        }
        let (old_head, old_neighbours) =
            (self.routes.head(), self.routes.neighbours().collect::<BTreeSet<_>>());
        if !self.routes.bury(peer) {
            return false;
        }
        self.outputs.push_back(Output::DropLink(peer));
        self.foreign_peer_gone(peer);
        if had_finished {
            self.losses.finished_nodes.insert(peer);
        } else {
            self.tell_survivors(
                peer.step,
                self.not_yet_lost(peer.step, self.world.procs_on(peer).map(|proc| proc.rank)),
            );
            self.losses.dormant.get_or_insert(Failure::NodeLost(peer));
            if self.ranks.any_connected() {
                self.losses.dormant = None;
                self.lose(Failure::NodeLost(peer), None);
            }
        }
        for neighbour in
            self.routes.neighbours().filter(|peer| !old_neighbours.contains(peer)).collect::<Vec<_>>()
        {
            self.greet(neighbour);
        }
        for signature in self.open_keys(|_, tree| tree.includes(peer)) {
            self.lose(Failure::NodeLost(peer), Some(&signature));
            self.break_round(&signature, &Failure::NodeLost(peer));
        }
        self.break_exchanges(|engine, _, tree| engine.dead_member(tree));
        self.repeat_name_requests(self.routes.head() != old_head);
        if self.routes.head() != old_head {
            self.part_from_other_steps();
        }
        self.ask_again_who_is();
        self.reroute_fetches();
        self.report_done();
        !self.ending.is_expected()
    }

    /// A new neighbour may have missed what was spreading through the dead node.
    fn greet(&mut self, neighbour: Peer) {
        self.outputs.push_back(Output::KeepLink(neighbour));
        let node_lost =
            |peer| Broadcast::NodeLost { peer, had_finished: self.losses.finished_nodes.contains(&peer) };
        let ranks = self.losses.ranks.iter().map(|(proc, loss)| Broadcast::RankLost(*proc, *loss));
        let abort = self.ending.is_aborted().then_some(Broadcast::Abort);
        for notice in self.routes.dead().map(node_lost).chain(ranks).chain(abort).collect::<Vec<_>>() {
            self.send(neighbour, Message::Broadcast(notice));
        }
    }

    /// Fails a collective's current round in every step that has a part in it.
    pub(super) fn refuse(&mut self, signature: &Signature, failure: &Failure) {
        let notice = Broadcast::Refused(signature.clone(), failure.clone());
        for host in self.hosts_in_other_steps(signature) {
            self.send(host, Message::Broadcast(notice.clone()));
        }
        self.spread(notice);
    }

    /// One member node of each.
    fn hosts_in_other_steps(&self, signature: &Signature) -> Vec<Peer> {
        let parts = signature.set.parts().iter().filter(|(step, _)| *step != self.me.step);
        let host = |(step, ranks): &(StepId, RankSet)| {
            let hosts = ranks.iter().map_while(|rank| self.world.host_of(Proc { step: *step, rank }));
            hosts.into_iter().find(|&host| !self.routes.is_dead(host))
        };
        parts.filter_map(host).collect()
    }

    pub(super) fn hear_refusal(&mut self, signature: &Signature, failure: &Failure) -> bool {
        if self.losses.refusals.contains_key(signature) || !self.losses.refusals.has_room_for(signature) {
            return false;
        }
        let entered = self.registry.get(signature).is_some_and(|round| !round.calls.is_empty());
        let is_origin = *failure == Failure::Incomplete(self.me);
        let yet_to_enter =
            !entered && !is_origin && !self.world.members_on(self.me, &signature.set).is_empty();
        self.losses.refusals.get_or_insert_with(signature, || yet_to_enter.then(|| failure.clone()));
        let memory = if yet_to_enter { self.settings.timeout } else { super::survey::FIRST_LOOK };
        self.timers.set(Timer::Refusal(signature.clone()), self.now + memory);
        self.leave(signature, failure);
        // Those who sent arrivals may count this step as gone, and will not take them back.
        let is_gathering = self.registry.get(signature).is_some_and(|round| round.phase == Phase::Gathering);
        if is_gathering && matches!(failure, Failure::StepGone(_)) {
            self.break_round(signature, failure);
        }
        true
    }

    /// Why this node's call cannot join the collective, if it cannot.
    pub(super) fn obstacle(&mut self, signature: &Signature, incomplete: bool) -> Option<Failure> {
        // After a death libpmix completes later fences without the dead rank, and says nothing.
        let local = self.ranks.first_gone(&signature.set).map(|(proc, loss)| Failure::RankLost(proc, loss));
        if let Some(failure) = self.known_loss(&signature.set).or(local) {
            self.lose(failure.clone(), Some(signature));
            return Some(failure);
        }
        if incomplete {
            let failure = Failure::Incomplete(self.me);
            self.lose(failure.clone(), Some(signature));
            if self.ending.is_expected() {
                self.losses.incomplete = Some(signature.clone());
            } else {
                self.refuse(signature, &failure);
            }
            return Some(failure);
        }
        let refusal = self.losses.refusals.get_mut(signature)?.take()?;
        self.losses.refusals.remove(signature);
        Some(refusal)
    }

    /// A lost node comes first, since only that also stops data that is on its way.
    fn notice_of_known_loss(&self, signature: &Signature) -> Option<Broadcast> {
        let node = self.lost_node_in(&signature.set);
        node.map(|peer| Broadcast::NodeLost {
            peer,
            had_finished: self.losses.finished_nodes.contains(&peer),
        })
        .or_else(|| {
            self.lost_rank_in(&signature.set).map(|(proc, loss)| self.ending.notice_of_loss(proc, loss))
        })
    }

    /// Notices stay within a step, so a collective's members in other steps hear of its loss this way.
    pub(super) fn share_loss(&mut self, signature: &Signature) {
        if signature.set.parts().len() < 2 {
            return;
        }
        let Some(notice) = self.notice_of_known_loss(signature) else { return };
        let Ok(tree) = self.world.tree(&signature.set) else { return };
        // Neighbours that have finished the round would not pass it on.
        let others = self.hosts_in_other_steps(signature);
        for neighbour in tree.parent().into_iter().chain(tree.children()).chain(others) {
            self.send(neighbour, Message::Broadcast(notice.clone()));
        }
    }

    /// Those that are not known to be lost, or to have finished.
    pub(super) fn not_yet_lost(&self, step: StepId, ranks: impl Iterator<Item = Rank>) -> RankSet {
        let has_finished =
            |proc| self.world.host_of(proc).is_some_and(|host| self.losses.finished_nodes.contains(&host));
        ranks
            .filter(|&rank| {
                !self.losses.ranks.contains_key(&Proc { step, rank }) && !has_finished(Proc { step, rank })
            })
            .collect()
    }

    pub(super) fn known_loss(&self, set: &ProcSet) -> Option<Failure> {
        let rank = self.lost_rank_in(set).map(|(proc, loss)| Failure::RankLost(proc, loss));
        rank.or_else(|| self.lost_node_in(set).map(Failure::NodeLost))
    }

    fn lost_rank_in(&self, set: &ProcSet) -> Option<(Proc, Loss)> {
        self.losses.ranks.iter().map(|(&proc, &loss)| (proc, loss)).find(|&(proc, _)| set.contains(proc))
    }

    fn lost_node_in(&self, set: &ProcSet) -> Option<Peer> {
        self.routes.dead().find(|&peer| !self.world.members_on(peer, set).is_empty())
    }

    pub(super) fn dead_member(&self, tree: &TreeView) -> Option<Failure> {
        self.routes.dead().find(|&peer| tree.includes(peer)).map(Failure::NodeLost)
    }

    fn open_keys(&self, wanted: impl Fn(&Signature, &TreeView) -> bool) -> Vec<Signature> {
        let rounds = self.registry.rounds().into_iter();
        rounds
            .filter(|(signature, round)| wanted(signature, &round.tree))
            .map(|(signature, _)| signature.clone())
            .collect()
    }
}
