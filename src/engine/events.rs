//! Ranks' events reach every node in their range, once.

use super::{Engine, Output, Reply, Ticket};
use crate::step::{Peer, StepId};
use crate::wire::{Broadcast, EventBody, HeadMessage, Notification, Routed};
use std::collections::{BTreeSet, VecDeque};

/// An event comes twice only while the tree closes around a dead node, so a short memory will do.
const REMEMBERED: usize = 1024;
const MOST_UNEXPORTED: usize = 4096;

#[derive(Default)]
pub(super) struct Events {
    seen: BTreeSet<(Peer, u64)>,
    recent: VecDeque<(Peer, u64)>,
    /// At the head: for the job's steps that are being looked for, each with those that have had it.
    unexported: Vec<(Notification, Vec<StepId>)>,
}

impl Engine {
    pub(super) fn notify(&mut self, ticket: Ticket, body: EventBody, whole_job: bool) {
        let event = Notification { id: (self.me, self.next_number()), body };
        if whole_job {
            self.tell_head(Routed::NotifyJob(event.clone()));
        }
        self.spread(Broadcast::Event(event));
        self.answer(ticket, Ok(Reply::Done));
    }

    pub(super) fn hear_event(&mut self, event: &Notification) -> bool {
        if !self.events.seen.insert(event.id) {
            return false;
        }
        self.events.recent.push_back(event.id);
        if self.events.recent.len() > REMEMBERED {
            self.events.recent.pop_front().map(|oldest| self.events.seen.remove(&oldest));
        }
        // libpmix has told the ranks of the node where it was raised.
        if event.id.0 != self.me && self.ranks.any_running() {
            self.outputs.push_back(Output::Raise(event.body.clone()));
        }
        true
    }

    pub(super) fn export_event(&mut self, event: Notification) {
        self.tell_other_steps(&HeadMessage::Event(event.clone()));
        if self.look_for_new_steps() && self.events.unexported.len() < MOST_UNEXPORTED {
            self.events.unexported.push((event, self.steps.met()));
        }
    }

    pub(super) fn export_waiting_events(&mut self) {
        for (event, told) in std::mem::take(&mut self.events.unexported) {
            for step in self.steps.met().into_iter().filter(|step| !told.contains(step)) {
                self.tell_step(step, HeadMessage::Event(event.clone()));
            }
        }
    }
}
