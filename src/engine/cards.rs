//! Learns of another step when a request or a message first names it, and forgets it when it ends.
//! A node asks its parent, so only those that need a step ever hear of it.

use super::{Engine, Output, Request, Ticket, Timer};
use crate::step::{Failure, Peer, Rank, StepDescriptor, StepId, limits};
use crate::wire::{Broadcast, Message};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub(super) enum Parked {
    Request(Ticket, Request),
    Message(Peer, Message),
}

impl Parked {
    /// What a peer has made this node hold.
    fn weight(&self) -> u64 {
        match self {
            Self::Message(_, Message::Arrive { signature, contribution, .. }) => {
                (signature.weight() + contribution.weight()) as u64
            }
            Self::Message(
                _,
                Message::StallNotice { signature, .. } | Message::StallProbe { signature, .. },
            ) => signature.weight() as u64,
            _ => 0,
        }
    }
}

#[derive(Default)]
pub(super) struct Cards {
    parked: BTreeMap<StepId, Vec<Parked>>,
    parked_count: usize,
    parked_bytes: u64,
    /// Steps that have ended or never were, and whether they ended well.
    gone: BTreeMap<StepId, bool>,
    /// Those of them that were known. Calls have failed over their end, so they never come back.
    parted: BTreeSet<StepId>,
}

impl Cards {
    pub fn is_idle(&self) -> bool {
        self.parked.is_empty()
    }

    pub fn wanted(&self) -> impl Iterator<Item = StepId> + '_ {
        self.parked.keys().copied()
    }

    fn has_too_many_gone(&self) -> bool {
        self.gone.len() > limits::ENDED_STEPS
    }

    pub fn has_parted(&self, step: StepId) -> bool {
        self.parted.contains(&step)
    }

    /// A step that could not be found has turned up after all. Returns whether it may.
    pub fn revive(&mut self, step: StepId) -> bool {
        let may = !self.has_parted(step);
        if may {
            self.gone.remove(&step);
        }
        may
    }

    /// `None` unless the step is gone.
    pub fn ended_well(&self, step: StepId) -> Option<bool> {
        self.gone.get(&step).copied()
    }
}

impl Engine {
    /// The first of the steps that is neither known nor known to be gone.
    pub(super) fn first_unknown(&self, steps: impl IntoIterator<Item = StepId>) -> Option<StepId> {
        steps
            .into_iter()
            .find(|&step| self.world.descriptor(step).is_none() && !self.cards.gone.contains_key(&step))
    }

    pub(super) fn park(&mut self, step: StepId, parked: Parked) {
        let bytes = self.cards.parked_bytes + parked.weight();
        if self.cards.parked_count >= limits::EARLY_ROUNDS || bytes > limits::EARLY_BYTES {
            return self.fault(self.world.cause(&Failure::TooManyEarlyRounds(self.me)));
        }
        (self.cards.parked_count, self.cards.parked_bytes) = (self.cards.parked_count + 1, bytes);
        // This node waits for its parent, and must not be taken for the silent one.
        if let (Parked::Message(from, Message::StallProbe { signature, probe, .. }), true) =
            (&parked, self.cards.parked.contains_key(&step))
        {
            self.blame_nobody(*from, signature.clone(), *probe);
        }
        let waiting = self.cards.parked.entry(step).or_default();
        waiting.push(parked);
        if waiting.len() == 1 {
            self.ask_who_is(step);
            self.timers.set_by(Timer::FindStep, self.now + self.look_interval());
        }
    }

    /// Nothing else watches the parent while a call waits for its answer.
    pub(super) fn who_is_timer(&mut self) {
        let Some((parent, step)) = self.routes.parent().zip(self.cards.wanted().next()) else { return };
        self.timers.set(Timer::FindStep, self.now + self.look_interval());
        let silence = self.silence_of(parent);
        if silence >= self.settings.timeout && self.settings.recover {
            self.spread(Broadcast::NodeLost { peer: parent, had_finished: false });
        } else if silence >= self.settings.timeout {
            let (seconds, node) = (silence.as_secs(), self.world.node(parent));
            self.fault(format!(
                "a call that names step {step} has waited {seconds} s for {node}, which does not answer"
            ));
        }
    }

    fn ask_who_is(&mut self, step: StepId) {
        match self.routes.parent() {
            Some(parent) => self.send(parent, Message::FindStep(step)),
            None => self.look_for_steps(),
        }
    }

    pub(super) fn ask_again_who_is(&mut self) {
        self.cards.wanted().collect::<Vec<_>>().into_iter().for_each(|step| self.ask_who_is(step));
    }

    pub(super) fn who_is(&mut self, from: Peer, step: StepId) {
        self.send(from, Message::StepFound(step, self.world.descriptor(step).cloned()));
    }

    pub(super) fn step_is(&mut self, step: StepId, descriptor: Option<Arc<StepDescriptor>>) {
        if self.first_unknown([step]).is_some() && !self.cards.has_too_many_gone() {
            match descriptor.filter(|descriptor| descriptor.id == step) {
                Some(descriptor) if !self.world.has_room_for(&descriptor) => {
                    let (node, limit) = (self.world.node(self.me), limits::OTHER_STEPS_BYTES);
                    return self.fault(format!(
                        "{node} is past its limit of {limit} bytes for the descriptions of other steps"
                    ));
                }
                Some(descriptor) => {
                    self.outputs.push_back(Output::Describe(descriptor.clone()));
                    self.world.learn(descriptor);
                }
                None => _ = self.cards.gone.insert(step, false),
            }
        }
        self.unpark(step);
    }

    fn unpark(&mut self, step: StepId) {
        if self.cards.has_too_many_gone() {
            let (node, limit) = (self.world.node(self.me), limits::ENDED_STEPS);
            return self.fault(format!("{node} is past its limit of {limit} other steps that have ended"));
        }
        let waiting = self.cards.parked.remove(&step).unwrap_or_default();
        self.cards.parked_count -= waiting.len();
        self.cards.parked_bytes -= waiting.iter().map(Parked::weight).sum::<u64>();
        for parked in waiting {
            match parked {
                Parked::Request(ticket, request) => self.serve(ticket, request),
                Parked::Message(from, message) => self.receive(from, message),
            }
        }
    }

    /// Steps are joined by their heads, so the others take a step that has lost its head to have ended.
    pub(super) fn part_from_other_steps(&mut self) {
        for step in self.world.other_steps() {
            self.hear_step_ended(step, false);
        }
    }

    /// Returns whether nodes below may know the step.
    pub(super) fn hear_step_ended(&mut self, step: StepId, clean: bool) -> bool {
        if step == self.me.step
            || self.cards.has_too_many_gone()
            || self.cards.gone.insert(step, clean).is_some()
        {
            return false;
        }
        let descriptor = self.world.descriptor(step).cloned();
        if let Some(descriptor) = &descriptor {
            self.cards.parted.insert(step);
            self.drop_dealings(step, clean);
            self.fail_rounds_with(step, clean);
            self.fail_fetches_from(step);
            self.close_ports_of(descriptor);
            if !clean {
                self.tell_survivors(step, self.not_yet_lost(step, (0..descriptor.layout.size()).map(Rank)));
            }
            self.outputs.extend(descriptor.layout.nodes().map(|node| Output::DropLink(Peer { step, node })));
            self.outputs.push_back(Output::Undescribe(descriptor.clone()));
            self.world.forget(step);
            self.liveness.forget_step(step);
        }
        self.unpark(step);
        descriptor.is_some()
    }
}
