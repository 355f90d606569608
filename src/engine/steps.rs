//! The head's dealings with the job's other steps. It looks for them when a rank first needs that,
//! and introduces itself to each; of any two steps that both do so, the later finds the earlier.

use super::{Engine, Output, Timer};
use crate::step::{Peer, StepDescriptor, StepId};
use crate::wire::{Broadcast, HeadMessage, Introduction, Message, Report, Routed};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

const WELCOME_TIME: Duration = Duration::from_secs(20);
/// A step that is just ending may take an introduction and never read it.
const INTRODUCE_AGAIN: Duration = Duration::from_secs(1);
/// For this long a search is taken to have found all steps.
const SEARCH_LIFE: Duration = Duration::from_secs(1);
/// A parent that waits for its child looks for it too.
const PARENT_TIME: Duration = Duration::from_secs(5);
/// A step's farewell may overtake the last data from its other nodes.
const FAREWELL_DELAY: Duration = Duration::from_millis(500);

struct Search {
    /// Unknown steps that were asked for before the search began. If it does not find them, they are gone.
    sought: Vec<StepId>,
    /// Steps that took the introduction and have not answered; `None` until Slurm has been asked.
    awaited: Option<BTreeSet<StepId>>,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Steps {
    heads: BTreeMap<StepId, Peer>,
    /// Steps whose names are here.
    welcomed: BTreeSet<StepId>,
    connected: BTreeSet<StepId>,
    search: Option<Search>,
    searched_at: Option<Instant>,
    said_farewell: bool,
}

impl Steps {
    pub fn met(&self) -> Vec<StepId> {
        self.heads.keys().copied().collect()
    }

    pub fn is_searching(&self) -> bool {
        self.search.is_some()
    }
}

impl Engine {
    /// If not, the search begins.
    pub(super) fn has_met_other_steps(&mut self) -> bool {
        if self.steps.searched_at.is_none() {
            self.look_for_steps();
        }
        self.steps.searched_at.is_some()
    }

    /// A step that only listens introduces itself to nobody. Returns whether a search is under way.
    pub(super) fn look_for_new_steps(&mut self) -> bool {
        if self.steps.searched_at.is_none_or(|at| at + SEARCH_LIFE <= self.now) {
            self.look_for_steps();
        }
        self.steps.is_searching()
    }

    pub(super) fn look_for_steps(&mut self) {
        if self.steps.search.is_none() {
            self.steps.search =
                Some(Search { sought: self.cards.wanted().collect(), awaited: None, since: self.now });
            self.introduce();
        }
    }

    fn introduce(&mut self) {
        let known = self.steps.welcomed.iter().copied().chain([self.me.step]).collect();
        self.outputs.push_back(Output::Introduce { descriptor: self.world.own().clone(), known });
    }

    pub(super) fn search_timer(&mut self) {
        match &mut self.steps.search {
            Some(search) if self.now < search.since + WELCOME_TIME => {
                search.awaited = None;
                self.introduce();
            }
            _ => self.end_search(),
        }
    }

    pub(super) fn introductions_sent(&mut self, reached: Vec<StepId>) {
        let Some(search) = &mut self.steps.search else { return };
        let is_due =
            |step: &StepId| !self.steps.welcomed.contains(step) && self.cards.ended_well(*step).is_none();
        search.awaited = Some(reached.into_iter().filter(is_due).collect());
        self.timers.set(Timer::Search, self.now + INTRODUCE_AGAIN);
        self.no_longer_await(self.me.step);
    }

    fn no_longer_await(&mut self, step: StepId) {
        let Some(awaited) = self.steps.search.as_mut().and_then(|search| search.awaited.as_mut()) else {
            return;
        };
        awaited.remove(&step);
        if awaited.is_empty() {
            self.end_search();
        }
    }

    fn end_search(&mut self) {
        let Some(search) = self.steps.search.take() else { return };
        self.timers.cancel(&Timer::Search);
        if self.steps.searched_at.replace(self.now).is_none() && self.origin.is_awaited() {
            // So far only the parent is connected. If it has not been met, it died during the spawn.
            for &parent in self.steps.connected.iter().filter(|&&step| self.world.descriptor(step).is_none())
            {
                self.timers.set_by(Timer::StepExit(parent, false), self.now + PARENT_TIME);
            }
        }
        for step in search.awaited.into_iter().flatten() {
            self.say(Report::once(format!(
                "step {step} of this job does not answer, so its names are not seen"
            )));
        }
        search.sought.into_iter().for_each(|step| self.step_is(step, None));
        self.serve_undiscovered_requests();
        self.export_waiting_events();
        if !self.cards.is_idle() {
            self.look_for_steps();
        }
    }

    pub(super) fn introduced(&mut self, introduction: Introduction) {
        if self.routes.head() != self.me {
            return self.tell_head(Routed::Introduced(introduction));
        }
        let Introduction { head, descriptor, .. } = introduction;
        let step = descriptor.id;
        self.meet(head, descriptor);
        self.welcome(step);
    }

    /// Returns whether the step is new.
    fn meet(&mut self, head: Peer, descriptor: Arc<StepDescriptor>) -> bool {
        let step = descriptor.id;
        if step == self.me.step || head.step != step {
            return false;
        }
        if let Some(&known) = self.steps.heads.get(&step) {
            if known != head {
                self.foreign_peer_gone(known);
            }
            return false;
        }
        if !self.cards.revive(step) {
            return false;
        }
        self.timers.cancel(&Timer::StepExit(step, false));
        self.steps.heads.insert(step, head);
        self.outputs.push_back(Output::KeepLink(head));
        self.step_is(step, Some(descriptor));
        true
    }

    fn welcome(&mut self, step: StepId) {
        self.tell_step(
            step,
            HeadMessage::Welcome {
                descriptor: self.world.own().clone(),
                names: self.directory.shared_by(self.me.step),
            },
        );
        if self.steps.said_farewell {
            self.tell_step(step, HeadMessage::StepExit { clean: self.is_ending_well() });
        }
    }

    pub(super) fn tell_step(&mut self, step: StepId, dispatch: HeadMessage) {
        if let Some(&head) = self.steps.heads.get(&step) {
            self.send(head, Message::HeadMessage(dispatch));
        }
    }

    pub(super) fn tell_other_steps(&mut self, dispatch: &HeadMessage) {
        for step in self.steps.met() {
            self.tell_step(step, dispatch.clone());
        }
    }

    pub(super) fn dispatch(&mut self, from: Peer, dispatch: HeadMessage) {
        match dispatch {
            HeadMessage::Welcome { .. } if self.has_given_up_on(from.step) => self.turn_away(from),
            HeadMessage::Welcome { descriptor, names } => {
                if self.meet(from, descriptor) {
                    self.welcome(from.step);
                }
                // A repeated welcome may hold names that have been retired since.
                if self.steps.welcomed.insert(from.step) {
                    self.copy_names(from.step, names);
                }
                self.no_longer_await(from.step);
            }
            HeadMessage::Published(names) => self.copy_names(from.step, names),
            HeadMessage::Removed(ids) => self.retire_copies(from.step, ids),
            HeadMessage::NameRead(id) if id.0.step == self.me.step => self.name_read(id),
            HeadMessage::NameRead(_) => {}
            HeadMessage::Event(event) => self.spread(Broadcast::Event(event)),
            HeadMessage::StepExit { clean } => self.step_left(from.step, clean),
        }
    }

    /// Only a head's going says that its step is gone.
    pub(super) fn foreign_peer_gone(&mut self, peer: Peer) {
        if self.steps.heads.get(&peer.step) == Some(&peer) {
            self.step_left(peer.step, false);
        }
    }

    pub(super) fn has_given_up_on(&self, step: StepId) -> bool {
        self.cards.has_parted(step) && self.cards.ended_well(step) == Some(false)
    }

    /// When a head is lost, one step may part from another that lives on and still waits for it.
    pub(super) fn turn_away(&mut self, peer: Peer) {
        self.send(peer, Message::HeadMessage(HeadMessage::StepExit { clean: false }));
    }

    fn step_left(&mut self, step: StepId, clean: bool) {
        self.steps.heads.remove(&step);
        self.directory.drop_step(step);
        self.timers.set_by(
            Timer::StepExit(step, clean),
            self.now + if clean { FAREWELL_DELAY } else { Duration::ZERO },
        );
    }

    pub(super) fn farewell_timer(&mut self, step: StepId, clean: bool) {
        self.drop_dealings(step, clean);
        self.spread(Broadcast::StepEnded { step, clean });
        self.no_longer_await(step);
    }

    pub(super) fn drop_dealings(&mut self, step: StepId, clean: bool) {
        self.steps.welcomed.remove(&step);
        self.steps.heads.remove(&step);
        self.directory.drop_step(step);
        if self.steps.connected.remove(&step) && !clean {
            self.end_with(step);
        }
    }

    pub(super) fn bond(&mut self, step: StepId, connected: bool) {
        match (connected, self.cards.ended_well(step)) {
            (true, None) => _ = self.steps.connected.insert(step),
            // A child that ends at once may have left Slurm's list, and still be about to introduce itself.
            (true, Some(false)) if !self.cards.has_parted(step) => {
                self.steps.connected.insert(step);
                self.timers.set_by(Timer::StepExit(step, false), self.now + WELCOME_TIME);
            }
            (true, Some(false)) => self.end_with(step),
            _ => _ = self.steps.connected.remove(&step),
        }
    }

    fn end_with(&mut self, step: StepId) {
        let report = Report::once(format!(
            "step {step}, which step {} is connected to, was aborted or killed",
            self.me.step
        ));
        if self.settings.recover { self.say(report) } else { self.end_unless_cancelled(report) }
    }

    pub(super) fn say_farewell(&mut self) {
        if !std::mem::replace(&mut self.steps.said_farewell, true) {
            self.tell_other_steps(&HeadMessage::StepExit { clean: self.is_ending_well() });
        }
    }

    fn is_ending_well(&self) -> bool {
        !self.ending.is_expected() && !self.ending.is_cancelled()
    }
}
