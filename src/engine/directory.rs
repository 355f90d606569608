//! The published names, at the step's head. It also holds a copy of those that the job's other steps
//! have published for all.

use super::{Engine, Timer};
use crate::step::{Failure, Peer, StepDescriptor, StepId, limits, open_mpi};
use crate::wire::{Client, HeadMessage, Lookup, Name, NameId, NameRequest, Persistence, Range, Routed};
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// A node, and its number for a request.
pub(super) type Asker = (Peer, u64);

type Outcome = Result<Vec<Name>, Failure>;

/// The latest answers. A repeated request gets the same one, and does not take effect twice.
#[derive(Default)]
struct Answers {
    by_asker: BTreeMap<Asker, Outcome>,
    oldest_first: VecDeque<(Asker, usize)>,
    bytes: usize,
}

impl Answers {
    fn remember(&mut self, asker: Asker, outcome: &Outcome) {
        if self.by_asker.insert(asker, outcome.clone()).is_none() {
            let bytes = size_of::<Name>() + outcome.iter().flatten().map(weight).sum::<usize>();
            self.oldest_first.push_back((asker, bytes));
            self.bytes += bytes;
        }
        while self.bytes > limits::NAME_BYTES
            && let Some((oldest, bytes)) = self.oldest_first.pop_front()
        {
            self.by_asker.remove(&oldest);
            self.bytes -= bytes;
        }
    }
}

#[derive(Default)]
pub(super) struct Directory {
    answers: Answers,
    names: BTreeMap<NameId, Name>,
    by_key: BTreeSet<(Bytes, NameId)>,
    bytes: BTreeMap<StepId, usize>,
    /// Ends that overtook their names.
    retired_early: BTreeSet<NameId>,
    /// Other steps' names that were read here, until their own head confirms the end.
    read: BTreeSet<NameId>,
    waiting: Vec<(Asker, Client, Lookup)>,
    /// Requests that must not be answered before the job's other steps are known.
    undiscovered: Vec<(Asker, NameRequest)>,
    /// Steps that have ended, by Open MPI's numbers for them.
    closed_ports: BTreeMap<u32, StepId>,
}

pub(super) fn weight(name: &Name) -> usize {
    size_of::<Name>() + name.key.len() + name.value.len() + name.owner.namespace.len() + name.owner.node.len()
}

fn lookup_weight(client: &Client, lookup: &Lookup) -> usize {
    let keys: usize = lookup.keys.iter().map(|key| size_of::<Bytes>() + key.len()).sum();
    keys + client.namespace.len() + client.node.len()
}

fn awaited_job(lookup: &Lookup) -> Option<u32> {
    lookup.keys.first().filter(|_| lookup.keys.len() == 1).and_then(|key| open_mpi::job_that_accepts(key))
}

fn request_weight(request: &NameRequest) -> usize {
    match request {
        NameRequest::Publish(names) => names.iter().map(weight).sum(),
        NameRequest::Lookup(client, lookup) => lookup_weight(client, lookup),
        NameRequest::Remove(_) => 0,
    }
}

impl Directory {
    fn drop_request(&mut self, asker: Asker) {
        self.waiting.retain(|waiting| waiting.0 != asker);
        self.undiscovered.retain(|waiting| waiting.0 != asker);
    }

    fn has_room_to_wait(&self, request: &NameRequest) -> bool {
        let lookups = self.waiting.iter().map(|(_, client, lookup)| lookup_weight(client, lookup));
        let others =
            self.undiscovered.iter().map(|(_, request)| request).chain([request]).map(request_weight);
        self.waiting.len() + self.undiscovered.len() < limits::WAITING_REQUESTS
            && lookups.chain(others).sum::<usize>() <= limits::WAITING_NAME_BYTES
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.undiscovered.is_empty()
    }

    /// What other steps may see of `step`'s names.
    pub fn shared_by(&self, step: StepId) -> Vec<Name> {
        self.names
            .values()
            .filter(|name| name.id.0.step == step && name.range.crosses_steps())
            .cloned()
            .collect()
    }

    pub fn drop_step(&mut self, step: StepId) {
        for id in self.names.keys().filter(|id| id.0.step == step).copied().collect::<Vec<_>>() {
            self.remove(id);
        }
        self.bytes.remove(&step);
        self.read.retain(|id| id.0.step != step);
        self.retired_early.retain(|id| id.0.step != step);
    }

    fn named(&self, key: &Bytes) -> impl Iterator<Item = &Name> {
        let least = NameId(Peer { step: StepId(0), node: crate::step::NodeId(0) }, 0);
        let same_key = self.by_key.range((key.clone(), least)..).take_while(move |(other, _)| other == key);
        same_key.map(|(_, id)| &self.names[id])
    }

    fn has_room(&self, names: &[Name]) -> bool {
        let held = names.first().and_then(|name| self.bytes.get(&name.id.0.step)).copied().unwrap_or(0);
        held + names.iter().map(weight).sum::<usize>() <= limits::NAME_BYTES
    }

    fn is_duplicate(&self, name: &Name) -> bool {
        self.named(&name.key).any(|other| {
            other.id != name.id && other.range == name.range && name.range.joins(&name.owner, &other.owner)
        })
    }

    fn insert(&mut self, name: Name) {
        if !self.retired_early.remove(&name.id)
            && !self.read.contains(&name.id)
            && !self.names.contains_key(&name.id)
        {
            *self.bytes.entry(name.id.0.step).or_default() += weight(&name);
            self.by_key.insert((name.key.clone(), name.id));
            self.names.insert(name.id, name);
        }
    }

    fn remove(&mut self, id: NameId) -> Option<Name> {
        let name = self.names.remove(&id)?;
        self.by_key.remove(&(name.key.clone(), id));
        self.bytes.entry(id.0.step).and_modify(|bytes| *bytes -= weight(&name));
        Some(name)
    }

    fn retire(&mut self, id: NameId) -> Option<Name> {
        let name = self.remove(id);
        if name.is_none() && !self.read.remove(&id) {
            // Most of these are repeats, which nothing will ever claim.
            if self.retired_early.len() >= limits::EARLY_ROUNDS {
                self.retired_early.pop_first();
            }
            self.retired_early.insert(id);
        }
        name
    }

    /// For each key, the name with the narrowest range that both sides allow.
    fn find(&self, asker: &Client, lookup: &Lookup) -> Vec<Name> {
        let is_visible =
            |name: &&Name| name.range.joins(&name.owner, asker) && lookup.range.joins(&name.owner, asker);
        lookup
            .keys
            .iter()
            .filter_map(|key| self.named(key).filter(is_visible).min_by_key(|name| name.range as u8))
            .cloned()
            .collect()
    }
}

impl Engine {
    pub(super) fn name_request(&mut self, from: Peer, id: u64, request: NameRequest) {
        let asker = (from, id);
        if let Some(result) = self.directory.answers.by_asker.get(&asker).cloned() {
            return self.route(from, Routed::NameReply { id, result });
        }
        // A request that comes again takes the place of the first.
        self.directory.drop_request(asker);
        let range = match &request {
            NameRequest::Publish(names) => names.first().map_or(Range::Step, |name| name.range),
            NameRequest::Lookup(_, lookup) => lookup.range,
            NameRequest::Remove(_) => Range::Step,
        };
        if !self.directory.has_room_to_wait(&request) {
            return self.reply_to(asker, Err(Failure::TooManyRequests(self.me)));
        }
        if let NameRequest::Lookup(_, Lookup { timeout: Some(timeout), .. }) = request
            && let Some(deadline) = self.now.checked_add(timeout)
        {
            self.timers.set_by(Timer::Lookup(asker), deadline);
        }
        if range.crosses_steps() && !self.has_met_other_steps() {
            return self.directory.undiscovered.push((asker, request));
        }
        match request {
            NameRequest::Publish(names) => {
                let result = self.add_names(names);
                self.reply_to(asker, result.map(|()| Vec::new()));
                self.serve_waiting_lookups();
            }
            NameRequest::Remove(ids) => {
                self.retire_own(&ids);
                self.reply_to(asker, Ok(Vec::new()));
            }
            NameRequest::Lookup(client, lookup) => {
                // A step that has only opened a port has introduced itself to nobody, and its end must be seen.
                if awaited_job(&lookup).is_some_and(|job| !self.world.knows_open_mpi_job(job)) {
                    self.look_for_new_steps();
                }
                self.try_lookup(asker, client, lookup)
            }
        }
    }

    pub(super) fn serve_undiscovered_requests(&mut self) {
        for ((from, id), request) in std::mem::take(&mut self.directory.undiscovered) {
            self.name_request(from, id, request);
        }
    }

    fn reply_to(&mut self, (to, id): Asker, result: Outcome) {
        self.directory.answers.remember((to, id), &result);
        self.timers.cancel(&Timer::Lookup((to, id)));
        self.route(to, Routed::NameReply { id, result });
    }

    fn add_names(&mut self, mut names: Vec<Name>) -> Result<(), Failure> {
        names.retain(|name| name.id.0.step == self.me.step && !self.directory.names.contains_key(&name.id));
        let distinct_keys = names.iter().map(|name| &name.key).collect::<BTreeSet<_>>().len();
        if distinct_keys < names.len() || names.iter().any(|name| self.directory.is_duplicate(name)) {
            return Err(Failure::DuplicateName);
        } else if !self.directory.has_room(&names) {
            return Err(Failure::TooManyNames);
        }
        names.iter().for_each(|name| self.directory.insert(name.clone()));
        names.retain(|name| name.range.crosses_steps() && self.directory.names.contains_key(&name.id));
        if !names.is_empty() {
            self.tell_other_steps(&HeadMessage::Published(names));
        }
        Ok(())
    }

    fn retire_own(&mut self, ids: &[NameId]) {
        let retired = ids.iter().filter_map(|&id| self.directory.retire(id));
        let shared: Vec<_> = retired.filter(|name| name.range.crosses_steps()).map(|name| name.id).collect();
        if !shared.is_empty() {
            self.tell_other_steps(&HeadMessage::Removed(shared));
        }
    }

    fn try_lookup(&mut self, asker: Asker, client: Client, lookup: Lookup) {
        let found = self.directory.find(&client, &lookup);
        if self.routes.is_dead(asker.0) {
            return;
        } else if found.iter().map(weight).sum::<usize>() > limits::NAME_BYTES {
            // A lookup may name one key many times.
            return self.reply_to(asker, Err(Failure::TooManyNames));
        } else if found.len() < lookup.wait_for.min(lookup.keys.len()) {
            return match awaited_job(&lookup).and_then(|job| self.directory.closed_ports.get(&job)) {
                Some(&step) => self.reply_to(asker, Err(Failure::StepGone(step))),
                None => self.directory.waiting.push((asker, client, lookup)),
            };
        }
        for name in found.iter().filter(|name| name.persistence == Persistence::FirstRead) {
            self.name_read(name.id);
        }
        self.reply_to(asker, if found.is_empty() { Err(Failure::NotFound) } else { Ok(found) });
    }

    pub(super) fn name_read(&mut self, id: NameId) {
        let NameId(publisher, _) = id;
        if publisher.step != self.me.step {
            self.directory.remove(id);
            self.directory.read.insert(id);
            self.tell_step(publisher.step, HeadMessage::NameRead(id));
        } else if self.directory.names.contains_key(&id) {
            self.retire_own(&[id]);
            self.route(publisher, Routed::NameRead(id));
        }
    }

    pub(super) fn close_ports_of(&mut self, descriptor: &StepDescriptor) {
        if self.routes.head() == self.me {
            self.directory
                .closed_ports
                .extend(open_mpi::job_numbers(&descriptor.namespace).map(|job| (job, descriptor.id)));
            self.serve_waiting_lookups();
        }
    }

    fn serve_waiting_lookups(&mut self) {
        for (asker, client, lookup) in std::mem::take(&mut self.directory.waiting) {
            self.try_lookup(asker, client, lookup);
        }
    }

    pub(super) fn lookup_timer(&mut self, asker: Asker) {
        self.directory.drop_request(asker);
        self.reply_to(asker, Err(Failure::Timeout));
    }

    pub(super) fn copy_names(&mut self, step: StepId, mut names: Vec<Name>) {
        names.retain(|name| name.id.0.step == step && !self.directory.names.contains_key(&name.id));
        if self.directory.has_room(&names) {
            names.into_iter().for_each(|name| self.directory.insert(name));
            self.serve_waiting_lookups();
        }
    }

    pub(super) fn retire_copies(&mut self, step: StepId, ids: Vec<NameId>) {
        for id in ids.into_iter().filter(|id| id.0.step == step) {
            self.directory.retire(id);
        }
    }
}
