//! Rare traffic, passed along the step's tree.

use super::Engine;
use crate::step::Peer;
use crate::wire::{Message, Routed};

/// Routes may loop for a moment, while nodes learn of a death one by one.
const MOST_HOPS: u8 = 64;

impl Engine {
    pub(super) fn route(&mut self, to: Peer, errand: Routed) {
        self.send(self.routes.next_hop(to), Message::Routed { from: self.me, to, hops: 0, message: errand });
    }

    pub(super) fn tell_head(&mut self, errand: Routed) {
        self.route(self.routes.head(), errand);
    }

    pub(super) fn routed(&mut self, from: Peer, to: Peer, hops: u8, errand: Routed) {
        if to != self.me {
            if hops < MOST_HOPS && to.step == self.me.step && !self.routes.is_dead(to) {
                self.send(
                    self.routes.next_hop(to),
                    Message::Routed { from, to, hops: hops + 1, message: errand },
                );
            }
            return;
        }
        match errand {
            Routed::Name { id, request } => self.name_request(from, id, request),
            Routed::NameReply { id, result } => self.name_reply(id, result),
            Routed::NameRead(name) => self.names.forget(name),
            Routed::NameWaits(waited) => self.watch_way_to_head(waited),
            Routed::ProcTable { id } => {
                self.route(from, Routed::ProcTableReply { id, tasks: self.local_tasks() })
            }
            Routed::ProcTableReply { id, tasks } => self.census_reply(from, id, tasks),
            Routed::Introduced(introduction) => self.introduced(introduction),
            Routed::Connection { step, connected } => self.bond(step, connected),
            Routed::NotifyJob(event) => self.export_event(event),
        }
    }
}
