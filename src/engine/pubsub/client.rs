//! Requests for names, at the caller's node. It remembers its own ranks' names, so that the directory can
//! be made again if the head dies.

use crate::engine::context::Context;
use crate::engine::event::{Event, Reason};
use crate::engine::timer::Timer;
use crate::step::{Failure, Rank, limits, size_in_bytes};
use crate::wire::{Client, Lookup, Name, NameId, NameRequest, Persistence, Range, Report, Routed};
use bytes::Bytes;
use fenceline_common::{Reply, Ticket};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

struct Unanswered {
    /// `None` if no rank waits for it.
    ticket: Option<Ticket>,
    request: NameRequest,
    since: Instant,
}

#[derive(Default)]
pub struct NameClient {
    unanswered: BTreeMap<u64, Unanswered>,
    published: BTreeMap<NameId, Name>,
    /// The same names, by their publisher and key. The last part is the node's number for the name.
    by_rank: BTreeSet<(Rank, Bytes, u64)>,
}

fn client(cx: &Context, rank: Rank) -> Client {
    Client { proc: cx.proc(rank), namespace: cx.steps.own().namespace.clone(), node: cx.words().node(cx.me) }
}

/// A lookup may rightly wait for ever, so only a timeout that the job has lowered bounds it.
fn jobs_timeout(cx: &Context) -> Option<Duration> {
    cx.settings.timeout_is_strict.then_some(cx.settings.timeout)
}

fn answer(cx: &mut Context, ticket: Ticket, result: Result<Vec<Name>, Failure>) {
    if result == Err(Failure::TooManyNames) {
        cx.report(Report::once(cx.words().cause(&Failure::TooManyNames)));
    }
    cx.answer(ticket, result.map(Reply::Names));
}

impl NameClient {
    /// The step may be over before the requests that no rank waits for.
    pub fn is_idle(&self) -> bool {
        self.unanswered.values().all(|unanswered| unanswered.ticket.is_none())
    }

    pub fn publish(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        rank: Rank,
        pairs: Vec<(Bytes, Bytes)>,
        range: Range,
        persistence: Persistence,
    ) {
        let owner = client(cx, rank);
        let name = |(key, value)| Name {
            id: NameId(cx.me, cx.next_number()),
            key,
            value,
            owner: owner.clone(),
            range,
            persistence,
        };
        let names: Vec<_> = pairs.into_iter().map(name).collect();
        if size_in_bytes(&names) > limits::NAME_BYTES {
            return answer(cx, ticket, Err(Failure::TooManyNames));
        }
        self.by_rank.extend(names.iter().map(|name| (rank, name.key.clone(), name.id.1)));
        self.published.extend(names.iter().map(|name| (name.id, name.clone())));
        self.ask_head(cx, Some(ticket), NameRequest::Publish(names));
    }

    pub fn lookup(&mut self, cx: &mut Context, ticket: Ticket, rank: Rank, mut lookup: Lookup) {
        lookup.timeout = lookup.timeout.into_iter().chain(jobs_timeout(cx)).min();
        self.ask_head(cx, Some(ticket), NameRequest::Lookup(client(cx, rank), lookup));
    }

    /// No keys stand for all of the rank's.
    pub fn unpublish(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        rank: Rank,
        keys: &[Bytes],
        range: Option<Range>,
    ) {
        let ids = self.take_names(cx, rank, keys, |name| range.is_none_or(|range| range == name.range));
        match (ids.is_empty(), keys.is_empty()) {
            (true, true) => cx.answer(ticket, Ok(Reply::Done)),
            (true, false) => cx.answer(ticket, Err(Failure::NotFound)),
            (false, _) => self.ask_head(cx, Some(ticket), NameRequest::Remove(ids)),
        }
    }

    pub fn forget(&mut self, id: NameId) {
        if let Some(name) = self.published.remove(&id) {
            self.by_rank.remove(&(name.owner.proc.rank, name.key, id.1));
        }
    }

    /// No keys stand for all of the rank's.
    fn take_names(
        &mut self,
        cx: &Context,
        rank: Rank,
        keys: &[Bytes],
        is_meant: impl Fn(&Name) -> bool,
    ) -> Vec<NameId> {
        let entries: Vec<_> = if keys.is_empty() {
            self.by_rank.range((rank, Bytes::new(), 0)..).take_while(|entry| entry.0 == rank).collect()
        } else {
            keys.iter()
                .flat_map(|key| self.by_rank.range((rank, key.clone(), 0)..=(rank, key.clone(), u64::MAX)))
                .collect()
        };
        let ids = entries.into_iter().map(|entry| NameId(cx.me, entry.2));
        let ids: BTreeSet<_> = ids.filter(|id| is_meant(&self.published[id])).collect();
        for &id in &ids {
            self.forget(id);
        }
        ids.into_iter().collect()
    }

    pub fn rank_exited(&mut self, cx: &mut Context, rank: Rank) {
        let ids = self.take_names(cx, rank, &[], |name| name.persistence == Persistence::Process);
        if !ids.is_empty() {
            self.ask_head(cx, None, NameRequest::Remove(ids));
        }
        // Its waiting lookups would use up a name that lasts until its first read. Another request of the
        // same number takes such a lookup's place at the head.
        let is_its_lookup = |request: &NameRequest| matches!(request, NameRequest::Lookup(caller, _) if caller.proc.rank == rank);
        let lookups = self.unanswered.iter().filter(|(_, unanswered)| is_its_lookup(&unanswered.request));
        for id in lookups.map(|(&id, _)| id).collect::<Vec<_>>() {
            cx.route_to_head(Routed::Name { id, request: NameRequest::Remove(Vec::new()) });
            self.reply(cx, id, Err(Failure::NotFound));
        }
    }

    fn ask_head(&mut self, cx: &mut Context, ticket: Option<Ticket>, request: NameRequest) {
        let id = cx.next_number();
        cx.route_to_head(Routed::Name { id, request: request.clone() });
        self.unanswered.insert(id, Unanswered { ticket, request, since: cx.now });
        cx.timers.set(Timer::NameRequest(id), cx.next_check());
    }

    pub fn reply(&mut self, cx: &mut Context, id: u64, result: Result<Vec<Name>, Failure>) {
        let Some(Unanswered { ticket, request, .. }) = self.unanswered.remove(&id) else { return };
        cx.timers.cancel(&Timer::NameRequest(id));
        match (request, &result) {
            (NameRequest::Publish(names), Err(_)) => names.iter().for_each(|name| self.forget(name.id)),
            (NameRequest::Lookup(caller, _), Err(Failure::StepGone(step))) => {
                let who = cx.words().proc(caller.proc);
                cx.report(Report::once(format!("{who} cannot connect to its port: step {step} has ended")));
            }
            // A caller's own timeout is no news to the user.
            (NameRequest::Lookup(caller, lookup), Err(Failure::Timeout))
                if lookup.timeout == jobs_timeout(cx) =>
            {
                if let Some((key, timeout)) = lookup.keys.first().zip(lookup.timeout) {
                    cx.report(Report::once(
                        cx.words().lookup_waits(caller.proc, key, timeout) + "; the lookup fails",
                    ));
                }
            }
            _ => {}
        }
        if let Some(ticket) = ticket {
            answer(cx, ticket, result);
        }
    }

    /// The lost node may have had requests in hand, or the directory itself.
    pub fn node_lost(&mut self, cx: &mut Context, head_changed: bool) {
        let mut repeats = Vec::new();
        for (&id, unanswered) in &mut self.unanswered {
            unanswered.since = cx.now;
            repeats.push(Routed::Name { id, request: unanswered.request.clone() });
        }
        if head_changed {
            for name in self.published.values().cloned().collect::<Vec<_>>() {
                self.ask_head(cx, None, NameRequest::Publish(vec![name]));
            }
        }
        for repeat in repeats {
            cx.route_to_head(repeat);
        }
    }

    /// Each node on a slow request's way to the head watches the next.
    pub fn watch_route(&mut self, cx: &mut Context, waited: Duration) {
        let hop = cx.tree.next_hop(cx.tree.head());
        if hop != cx.me {
            cx.emit(Event::Awaiting(hop, Reason::Name(waited)));
            if cx.silence(hop) < cx.patience() {
                cx.route(hop, Routed::NameWaits(waited));
            }
        }
    }

    pub fn check_request(&mut self, cx: &mut Context, id: u64) {
        let Some(Unanswered { request, since, .. }) = self.unanswered.get(&id) else { return };
        let (request, waited, timeout) = (request.clone(), cx.now - *since, cx.settings.timeout);
        cx.timers.set(Timer::NameRequest(id), cx.next_check());
        // The repeat after a node's loss may have met a node that had not yet heard of it.
        if cx.tree.dead().next().is_some() {
            cx.route_to_head(Routed::Name { id, request: request.clone() });
        }
        if !cx.ranks.any_running() {
            return;
        }
        self.watch_route(cx, waited);
        if cx.settings.timeout_is_strict || !cx.silence(cx.tree.next_hop(cx.tree.head())).is_zero() {
            return;
        }
        if let NameRequest::Lookup(caller, Lookup { keys, wait_for: 1.., .. }) = &request
            && let Some(key) = keys.first()
        {
            // A server may rightly wait long for a client, so this is said once and ends nothing.
            if waited >= timeout {
                cx.report(Report::once(cx.words().lookup_waits(caller.proc, key, timeout)));
            }
        } else if waited >= 2 * timeout {
            // A silent node further up has had the whole timeout by now, and its own watcher has named it.
            let head = cx.words().node(cx.tree.head());
            cx.report(Report::once(format!("the step's names are kept on {head}, which cannot be reached")));
            self.reply(cx, id, Err(Failure::Timeout));
        }
    }
}
