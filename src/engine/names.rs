//! Publish, lookup and unpublish, at the caller's node. It remembers its own ranks' names, so that
//! the directory can be made again if the head dies.

use super::{Engine, Reply, Ticket, Timer};
use crate::step::{Failure, Proc, Rank, limits};
use crate::wire::{Broadcast, Client, Lookup, Name, NameId, NameRequest, Persistence, Range, Report, Routed};
use bytes::Bytes;
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

struct Pending {
    ticket: Option<Ticket>,
    request: NameRequest,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Names {
    pending: BTreeMap<u64, Pending>,
    published: BTreeMap<NameId, Name>,
}

impl Names {
    pub fn is_idle(&self) -> bool {
        // The step may be over before the requests that no rank waits for.
        self.pending.values().all(|pending| pending.ticket.is_none())
    }

    pub fn forget(&mut self, name: NameId) {
        self.published.remove(&name);
    }

    fn take(&mut self, wanted: impl Fn(&Name) -> bool) -> Vec<NameId> {
        self.published.extract_if(.., |_, name| wanted(name)).map(|(id, _)| id).collect()
    }
}

impl Engine {
    fn client(&self, rank: Rank) -> Client {
        let namespace = self.world.own().namespace.clone();
        Client { proc: Proc { step: self.me.step, rank }, namespace, node: self.world.node(self.me) }
    }

    pub(super) fn publish(
        &mut self,
        ticket: Ticket,
        rank: Rank,
        pairs: Vec<(Bytes, Bytes)>,
        range: Range,
        persistence: Persistence,
    ) {
        let owner = self.client(rank);
        let name = |(key, value)| Name {
            id: NameId(self.me, self.next_number()),
            key,
            value,
            owner: owner.clone(),
            range,
            persistence,
        };
        let names: Vec<_> = pairs.into_iter().map(name).collect();
        if names.iter().map(super::directory::weight).sum::<usize>() > limits::NAME_BYTES {
            return self.refuse_names(ticket);
        }
        self.names.published.extend(names.iter().map(|name| (name.id, name.clone())));
        self.ask_head(Some(ticket), NameRequest::Publish(names));
    }

    fn refuse_names(&mut self, ticket: Ticket) {
        self.say(Report::once(self.world.cause(&Failure::TooManyNames)));
        self.answer(ticket, Err(Failure::TooManyNames));
    }

    pub(super) fn lookup(&mut self, ticket: Ticket, rank: Rank, mut lookup: Lookup) {
        if self.settings.timeout_from_job {
            lookup.timeout =
                Some(lookup.timeout.map_or(self.settings.timeout, |own| own.min(self.settings.timeout)));
        }
        self.ask_head(Some(ticket), NameRequest::Lookup(self.client(rank), lookup));
    }

    /// No keys stand for all of the rank's.
    pub(super) fn unpublish(&mut self, ticket: Ticket, rank: Rank, keys: &[Bytes], range: Option<Range>) {
        let is_meant = |name: &Name| {
            (keys.is_empty() || keys.contains(&name.key)) && range.is_none_or(|range| range == name.range)
        };
        let ids = self.names.take(|name| name.owner.proc.rank == rank && is_meant(name));
        match (ids.is_empty(), keys.is_empty()) {
            (true, true) => self.answer(ticket, Ok(Reply::Done)),
            (true, false) => self.answer(ticket, Err(Failure::NotFound)),
            (false, _) => self.ask_head(Some(ticket), NameRequest::Remove(ids)),
        }
    }

    pub(super) fn retire_names_of_exited(&mut self, rank: Rank) {
        let ids =
            self.names.take(|name| name.owner.proc.rank == rank && name.persistence == Persistence::Process);
        if !ids.is_empty() {
            self.ask_head(None, NameRequest::Remove(ids));
        }
        // A waiting lookup of a dead rank would use up a name that lasts until its first read.
        let is_theirs = |pending: &Pending| matches!(&pending.request, NameRequest::Lookup(asker, _) if asker.proc.rank == rank);
        let waiting: Vec<_> =
            self.names.pending.iter().filter(|(_, pending)| is_theirs(pending)).map(|(&id, _)| id).collect();
        for id in waiting {
            self.tell_head(Routed::Name { id, request: NameRequest::Remove(Vec::new()) });
            self.name_reply(id, Err(Failure::NotFound));
        }
    }

    fn ask_head(&mut self, ticket: Option<Ticket>, request: NameRequest) {
        let id = self.next_number();
        self.tell_head(Routed::Name { id, request: request.clone() });
        self.names.pending.insert(id, Pending { ticket, request, since: self.now });
        self.timers.set(Timer::Name(id), self.now + self.look_interval());
    }

    pub(super) fn name_reply(&mut self, id: u64, result: Result<Vec<Name>, Failure>) {
        let Some(Pending { ticket, request, .. }) = self.names.pending.remove(&id) else { return };
        self.timers.cancel(&Timer::Name(id));
        if let (NameRequest::Publish(names), Err(_)) = (&request, &result) {
            names.iter().for_each(|name| self.names.forget(name.id));
        }
        if let (NameRequest::Lookup(asker, lookup), Err(failure)) = (&request, &result) {
            self.explain_failed_lookup(asker.proc, lookup, failure);
        }
        match (ticket, result) {
            (Some(ticket), Err(Failure::TooManyNames)) => self.refuse_names(ticket),
            (Some(ticket), result) => self.answer(ticket, result.map(Reply::Names)),
            (None, _) => {}
        }
    }

    /// A caller's own timeout is no news to it.
    fn explain_failed_lookup(&mut self, proc: Proc, lookup: &Lookup, failure: &Failure) {
        let timeout = Some(self.settings.timeout).filter(|_| self.settings.timeout_from_job);
        match (failure, timeout, lookup.keys.first()) {
            (Failure::StepGone(step), ..) => {
                let who = self.world.proc(proc);
                self.say(Report::once(format!("{who} cannot connect to its port: step {step} has ended")));
            }
            (Failure::Timeout, Some(timeout), Some(key)) if lookup.timeout == Some(timeout) => {
                self.say(Report::once(self.world.lookup_waits(proc, key, timeout) + "; the lookup fails"));
            }
            _ => {}
        }
    }

    /// A node has died, perhaps with requests in hand, or with the directory.
    pub(super) fn repeat_name_requests(&mut self, head_changed: bool) {
        self.names.pending.values_mut().for_each(|pending| pending.since = self.now);
        let pending = self
            .names
            .pending
            .iter()
            .map(|(&id, pending)| Routed::Name { id, request: pending.request.clone() });
        let pending: Vec<_> = pending.collect();
        if head_changed {
            for name in self.names.published.values().cloned().collect::<Vec<_>>() {
                self.ask_head(None, NameRequest::Publish(vec![name]));
            }
        }
        pending.into_iter().for_each(|errand| self.tell_head(errand));
    }

    /// Each node on a slow request's way watches the next.
    pub(super) fn watch_way_to_head(&mut self, waited: Duration) {
        let (hop, timeout) = (self.routes.next_hop(self.routes.head()), self.settings.timeout);
        if hop == self.me {
            return;
        }
        let (silence, node) = (self.silence_of(hop), self.world.node(hop));
        let silent = format!(
            "a request for a name has waited {} s for {node}, which does not answer",
            waited.as_secs()
        );
        if silence >= timeout && self.settings.recover {
            self.spread(Broadcast::NodeLost { peer: hop, had_finished: false });
        } else if silence >= timeout {
            self.fault(silent);
        } else if self.settings.stall_report.is_some_and(|stall| silence >= stall) {
            self.say(Report::on(self.silence_topic(hop), silent));
        } else {
            self.route(hop, Routed::NameWaits(waited));
        }
    }

    pub(super) fn name_timer(&mut self, id: u64) {
        let Some(Pending { request, since, .. }) = self.names.pending.get(&id) else { return };
        // The first repeat may have met a node that had not yet heard of the death.
        let repeat = self.routes.dead().next().map(|_| Routed::Name { id, request: request.clone() });
        let (waited, timeout, hop) =
            (self.now - *since, self.settings.timeout, self.routes.next_hop(self.routes.head()));
        let awaited = match request {
            NameRequest::Lookup(asker, lookup) if lookup.wait_for > 0 => {
                lookup.keys.first().map(|key| (asker.proc, key.clone()))
            }
            _ => None,
        };
        self.timers.set(Timer::Name(id), self.now + self.look_interval());
        repeat.into_iter().for_each(|errand| self.tell_head(errand));
        if !self.ranks.any_running() {
            return;
        }
        self.watch_way_to_head(waited);
        let is_quiet = |peer| !self.liveness.silence(peer, self.now).is_zero();
        // A silent node on the way gets the whole timeout, and its watcher names it.
        let patience = if awaited.is_some() { timeout } else { 2 * timeout };
        if waited >= patience && !is_quiet(hop) && !self.settings.timeout_from_job {
            // A server may rightly wait long for a client, so this is said once and ends nothing.
            match awaited {
                Some((proc, key)) => self.say(Report::once(self.world.lookup_waits(proc, &key, timeout))),
                None => {
                    self.say(Report::once(format!(
                        "the step's names are kept on {}, which cannot be reached",
                        self.world.node(self.routes.head())
                    )));
                    self.name_reply(id, Err(Failure::Timeout));
                }
            }
        }
    }
}
