//! `PMIx_Notify_event`: a rank's event reaches every node in its range, once.

use super::{context::Context, event::Event};
use crate::step::{Peer, RankSet};
use crate::wire::{Broadcast, EventBody, Notification, Optional, Routed};
use fenceline_common::{Reply, Ticket, channel::Command};
use std::collections::VecDeque;

/// An event comes twice only while the tree closes around a dead node, so a short memory will do.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct Events {
    /// The ids of the latest events, oldest first.
    seen: VecDeque<(Peer, u64)>,
}

impl Events {
    /// For `PMIx_Job_control`. Each node's server signals its own ranks, with the rights of the job's user.
    pub fn signal(&self, cx: &mut Context, from: Peer, ranks: RankSet, signal: i32) {
        let mut tasks = cx.ranks.running_tasks();
        tasks.retain(|&(rank, _)| ranks.contains(rank));
        if tasks.len() < ranks.len() {
            cx.spread(from, &Optional::Signal { ranks, signal });
        }
        if !tasks.is_empty() {
            cx.command(Command::Signal(tasks, signal));
        }
    }

    pub fn notify(&mut self, cx: &mut Context, ticket: Ticket, body: EventBody, whole_job: bool) {
        let notification = Notification { id: (cx.me, cx.next_number()), body };
        if whole_job {
            cx.route_to_head(Routed::NotifyJob(notification.clone()));
        }
        cx.broadcast(Broadcast::Event(notification));
        cx.answer(ticket, Ok(Reply::Done));
    }

    /// Returns whether it is news.
    pub fn hear(&mut self, cx: &mut Context, notification: &Notification) -> bool {
        if self.seen.contains(&notification.id) {
            return false;
        }
        if self.seen.len() == REMEMBERED {
            self.seen.pop_front();
        }
        self.seen.push_back(notification.id);
        // On the node where the event was raised, libpmix has told the ranks itself.
        if notification.id.0 != cx.me && cx.ranks.any_running() {
            cx.command(Command::Raise(notification.body.clone()));
            cx.emit(Event::RanksNotified);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::testing::{context, peer};

    #[test]
    fn ranks_get_another_nodes_event_once_and_their_own_nodes_never() {
        let (mut events, mut cx) = (Events::default(), context(0, &[]));
        let body = EventBody { code: 7, range: 0, source: (String::new(), 0), info: Default::default() };
        let from = |node| Notification { id: (peer(node), 1), body: body.clone() };
        assert_eq!([1, 1, 0].map(|node| events.hear(&mut cx, &from(node))), [true, false, true]);
        assert!(matches!(cx.take_outputs()[..], [crate::engine::Output::Command(Command::Raise(_))]));
    }
}
