//! Rare traffic, passed along the step's tree.

use super::Engine;
use crate::step::Peer;
use crate::wire::{Errand, Message};

/// Routes may loop for a moment, while nodes learn of a death one by one.
const MOST_HOPS: u8 = 64;

impl Engine {
    pub(super) fn route(&mut self, to: Peer, errand: Errand) {
        self.send(self.routes.next_hop(to), Message::Routed { from: self.me, to, hops: 0, errand });
    }

    pub(super) fn tell_head(&mut self, errand: Errand) {
        self.route(self.routes.head(), errand);
    }

    pub(super) fn routed(&mut self, from: Peer, to: Peer, hops: u8, errand: Errand) {
        if to != self.me {
            if hops < MOST_HOPS && to.step == self.me.step && !self.routes.is_dead(to) {
                self.send(self.routes.next_hop(to), Message::Routed { from, to, hops: hops + 1, errand });
            }
            return;
        }
        match errand {
            Errand::Name { id, request } => self.name_request(from, id, request),
            Errand::NameReply { id, result } => self.name_reply(id, result),
            Errand::NameRead(name) => self.names.forget(name),
            Errand::NameWaits(waited) => self.watch_way_to_head(waited),
            Errand::Census { id } => self.route(from, Errand::CensusReply { id, tasks: self.local_tasks() }),
            Errand::CensusReply { id, tasks } => self.census_reply(from, id, tasks),
            Errand::Introduced(introduction) => self.introduced(introduction),
            Errand::Bond { step, bonded } => self.bond(step, bonded),
            Errand::Export(event) => self.export_event(event),
        }
    }
}
