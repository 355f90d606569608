//! A node whose tasks have ended serves on until all have, since peers may need its data or its
//! place in a route.

use super::{Engine, Output, Timer};
use crate::step::{Failure, Peer};
use crate::wire::{Broadcast, Message};
use std::{collections::BTreeSet, time::Duration};

const FIRST_LOOK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Completion {
    tasks_ended: bool,
    done_children: BTreeSet<Peer>,
    told_parent: Option<Peer>,
    step_is_over: bool,
    has_been_alone: bool,
    finished: bool,
    look_interval: Duration,
}

impl Completion {
    pub fn is_done(&self, child: Peer) -> bool {
        self.done_children.contains(&child)
    }

    pub fn has_finished(&self) -> bool {
        self.finished
    }

    pub fn hear_over(&mut self) -> bool {
        !std::mem::replace(&mut self.step_is_over, true)
    }
}

impl Engine {
    pub(super) fn tasks_ended(&mut self) {
        self.completion.tasks_ended = true;
        self.completion.look_interval = FIRST_LOOK;
        self.timers.set(Timer::Linger, self.now + FIRST_LOOK);
        self.report_done();
    }

    pub(super) fn child_done(&mut self, child: Peer) {
        self.completion.done_children.insert(child);
        self.report_done();
    }

    pub(super) fn report_done(&mut self) {
        if !self.completion.tasks_ended || !self.routes.children().all(|child| self.completion.is_done(child))
        {
            return;
        }
        match self.routes.parent() {
            None => self.spread(Broadcast::Over),
            Some(parent) if self.completion.told_parent.replace(parent) != Some(parent) => {
                self.send(parent, Message::Done)
            }
            Some(_) => {}
        }
    }

    /// `scancel` cannot reach a node that waits here, so it checks that the wait still has a point.
    pub(super) fn linger(&mut self) {
        let awaited =
            self.routes.neighbours().filter(|&peer| !self.completion.is_done(peer)).collect::<Vec<_>>();
        let silences: Vec<_> = awaited.into_iter().map(|peer| (peer, self.silence_of(peer))).collect();
        let lost = silences.iter().filter(|(_, silence)| *silence >= self.settings.timeout);
        let lost: Vec<_> = lost.map(|(peer, _)| *peer).collect();
        if !lost.is_empty() {
            self.give_up_on(&lost, lost.len() == silences.len());
        } else if silences.iter().any(|(_, silence)| !silence.is_zero()) {
            self.outputs.push_back(Output::AskIfOver);
        }
        self.timers.set(Timer::Linger, self.now + self.completion.look_interval);
        self.completion.look_interval = (self.completion.look_interval * 2).min(self.settings.timeout / 4);
    }

    /// The tree closes around silent neighbours. If the new ones are all silent too, it is this node
    /// that is cut off: it leaves, and says so, lest it be taken for lost.
    fn give_up_on(&mut self, silent: &[Peer], hears_nobody: bool) {
        for &peer in silent {
            self.spread(Broadcast::NodeLost { peer, had_finished: false });
        }
        if hears_nobody && std::mem::replace(&mut self.completion.has_been_alone, true) {
            for neighbour in self.routes.neighbours().collect::<Vec<_>>() {
                self.send(
                    neighbour,
                    Message::Broadcast(Broadcast::NodeLost { peer: self.me, had_finished: true }),
                );
            }
            self.completion.step_is_over = true;
        }
    }

    pub(super) fn finish_if_due(&mut self) {
        let Completion { tasks_ended, step_is_over, finished, .. } = self.completion;
        let released = self.ending.is_aborted()
            || (step_is_over && !self.ending.has_begun() && !self.steps.is_searching());
        if tasks_ended && released && !finished {
            self.say_farewell();
            self.completion.finished = true;
            while let Some(&ticket) = self.unanswered.first() {
                self.answer(ticket, Err(Failure::Ending));
            }
            self.outputs.push_back(Output::Finished);
        }
    }
}
