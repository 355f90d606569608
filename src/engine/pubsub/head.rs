//! Serves requests for names, at the step's head.

use super::directory::Directory;
use crate::engine::context::Context;
use crate::engine::event::Event;
use crate::engine::timer::Timer;
use crate::step::{
    Budget, Failure, Peer, Reservation, StepDescriptor, StepId, limits, open_mpi, size_in_bytes,
};
use crate::wire::{Client, HeadMessage, Lookup, Name, NameId, NameRequest, Persistence, Range, Routed};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
};

/// A node, and its number for a request.
type RequestId = (Peer, u64);
type Outcome = Result<Vec<Name>, Failure>;

/// The latest replies. A repeated request gets the same one, and does not take effect twice.
#[derive(Default)]
struct Replies {
    by_request: BTreeMap<RequestId, Outcome>,
    oldest_first: VecDeque<(RequestId, Reservation)>,
    budget: Budget<{ limits::NAME_BYTES }>,
}

impl Replies {
    fn remember(&mut self, id: RequestId, outcome: &Outcome) {
        if self.by_request.insert(id, outcome.clone()).is_none() {
            let bytes = size_of::<Name>() as u64 + size_in_bytes(outcome);
            self.oldest_first.push_back((id, self.budget.reserve(bytes)));
        }
        while !self.budget.has_room(0)
            && let Some((oldest, _)) = self.oldest_first.pop_front()
        {
            self.by_request.remove(&oldest);
        }
    }
}

/// Requests that cannot be answered yet, oldest first.
#[derive(Default)]
struct Waiting {
    requests: Vec<(RequestId, NameRequest, Reservation)>,
    budget: Budget<{ limits::WAITING_NAME_BYTES }, { limits::WAITING_REQUESTS }>,
}

impl Waiting {
    fn push(&mut self, id: RequestId, request: NameRequest) {
        let room = self.budget.reserve(size_in_bytes(&request));
        self.requests.push((id, request, room));
    }

    fn take(&mut self, is_wanted: impl Fn(RequestId, &NameRequest) -> bool) -> Vec<(RequestId, NameRequest)> {
        let taken = self.requests.extract_if(.., |(id, request, _)| is_wanted(*id, request));
        taken.map(|(id, request, _)| (id, request)).collect()
    }
}

#[derive(Default)]
pub struct NameServer {
    directory: Directory,
    replies: Replies,
    /// Lookups wait for their names. Until the first search for other steps has ended, so does every request
    /// that reaches beyond this step.
    waiting: Waiting,
    knows_other_steps: bool,
    /// Steps that have ended, by Open MPI's numbers for them.
    closed_ports: BTreeMap<u32, StepId>,
}

fn crosses_steps(request: &NameRequest) -> bool {
    let range = match request {
        NameRequest::Publish(names) => names.first().map(|name| name.range),
        NameRequest::Lookup(_, lookup) => Some(lookup.range),
        NameRequest::Remove(_) => None,
    };
    range.is_some_and(Range::crosses_steps)
}

/// The Open MPI job whose `MPI_Comm_accept` this lookup waits for.
fn awaited_job(lookup: &Lookup) -> Option<u32> {
    lookup.keys.first().filter(|_| lookup.keys.len() == 1).and_then(|key| open_mpi::job_that_accepts(key))
}

impl NameServer {
    pub fn is_idle(&self) -> bool {
        self.waiting.requests.is_empty()
    }

    pub fn shared_names(&self, own: StepId) -> Vec<Name> {
        self.directory.shared_by(own)
    }

    pub fn serve(&mut self, cx: &mut Context, id: RequestId, request: NameRequest) {
        if let Some(result) = self.replies.by_request.get(&id).cloned() {
            return cx.route(id.0, Routed::NameReply { id: id.1, result });
        }
        // A request that comes again takes the place of the first.
        self.waiting.take(|other, _| other == id);
        if !self.waiting.budget.has_room(size_in_bytes(&request)) {
            return self.reply(cx, id, Err(Failure::TooManyRequests(cx.me)));
        }
        if let NameRequest::Lookup(_, Lookup { timeout: Some(timeout), .. }) = request
            && let Some(deadline) = cx.now.checked_add(timeout)
        {
            cx.timers.set_by(Timer::Lookup(id.0, id.1), deadline);
        }
        if crosses_steps(&request) && !self.knows_other_steps {
            cx.emit(Event::SearchNeeded);
            return self.waiting.push(id, request);
        }
        match request {
            NameRequest::Publish(names) => {
                let result = self.publish(cx, names);
                self.reply(cx, id, result.map(|()| Vec::new()));
                self.retry_lookups(cx);
            }
            NameRequest::Remove(names) => {
                self.remove(cx, &names);
                self.reply(cx, id, Ok(Vec::new()));
            }
            NameRequest::Lookup(caller, lookup) => {
                // A step that has only opened a port has introduced itself to nobody, and its end must be seen.
                let is_known =
                    |job| cx.steps.namespaces().iter().any(|name| open_mpi::job_numbers(name).contains(&job));
                if awaited_job(&lookup).is_some_and(|job| !is_known(job)) {
                    cx.emit(Event::SearchNeeded);
                }
                self.look_up(cx, id, caller, lookup)
            }
        }
    }

    pub fn search_ended(&mut self, cx: &mut Context) {
        if !mem::replace(&mut self.knows_other_steps, true) {
            for (id, request) in self.waiting.take(|_, request| crosses_steps(request)) {
                self.serve(cx, id, request);
            }
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, id: RequestId) {
        self.waiting.take(|other, _| other == id);
        self.reply(cx, id, Err(Failure::Timeout));
    }

    fn reply(&mut self, cx: &mut Context, (node, id): RequestId, result: Outcome) {
        self.replies.remember((node, id), &result);
        cx.timers.cancel(&Timer::Lookup(node, id));
        cx.route(node, Routed::NameReply { id, result });
    }

    fn publish(&mut self, cx: &mut Context, mut names: Vec<Name>) -> Result<(), Failure> {
        names.retain(|name| name.id.0.step == cx.me.step && !self.directory.contains(name.id));
        let distinct_keys = names.iter().map(|name| &name.key).collect::<BTreeSet<_>>().len();
        if distinct_keys < names.len() || names.iter().any(|name| self.directory.is_duplicate(name)) {
            return Err(Failure::DuplicateName);
        } else if !self.directory.insert(cx.me.step, &names) {
            return Err(Failure::TooManyNames);
        }
        names.retain(|name| name.range.crosses_steps() && self.directory.contains(name.id));
        if !names.is_empty() {
            cx.send_to_other_steps(&HeadMessage::Published(names));
        }
        Ok(())
    }

    fn remove(&mut self, cx: &mut Context, ids: &[NameId]) {
        let removed = ids.iter().filter_map(|&id| self.directory.remove(id));
        let shared: Vec<_> = removed.filter(|name| name.range.crosses_steps()).map(|name| name.id).collect();
        if !shared.is_empty() {
            cx.send_to_other_steps(&HeadMessage::Removed(shared));
        }
    }

    fn look_up(&mut self, cx: &mut Context, id: RequestId, caller: Client, lookup: Lookup) {
        let found = self.directory.find(&caller, &lookup);
        if cx.tree.is_dead(id.0) {
            return;
        } else if found.iter().map(size_in_bytes).sum::<u64>() > limits::NAME_BYTES {
            // A lookup may name one key many times.
            return self.reply(cx, id, Err(Failure::TooManyNames));
        } else if found.len() < lookup.wait_for.min(lookup.keys.len()) {
            return match awaited_job(&lookup).and_then(|job| self.closed_ports.get(&job)) {
                Some(&step) => self.reply(cx, id, Err(Failure::StepGone(step))),
                None => self.waiting.push(id, NameRequest::Lookup(caller, lookup)),
            };
        }
        for name in found.iter().filter(|name| name.persistence == Persistence::FirstRead) {
            let step = name.id.0.step;
            if step == cx.me.step {
                self.own_name_read(cx, name.id);
            } else {
                self.directory.mark_copy_read(name.id);
                cx.send_to_step(step, HeadMessage::NameRead(name.id));
            }
        }
        self.reply(cx, id, if found.is_empty() { Err(Failure::NotFound) } else { Ok(found) });
    }

    fn retry_lookups(&mut self, cx: &mut Context) {
        let knows_other_steps = self.knows_other_steps;
        for (id, request) in self.waiting.take(|_, request| knows_other_steps || !crosses_steps(request)) {
            if let NameRequest::Lookup(caller, lookup) = request {
                self.look_up(cx, id, caller, lookup);
            }
        }
    }

    /// A name that lasts until its first read has been read, here or in another step.
    pub fn own_name_read(&mut self, cx: &mut Context, id: NameId) {
        if id.0.step == cx.me.step && self.directory.contains(id) {
            self.remove(cx, &[id]);
            cx.route(id.0, Routed::NameRead(id));
        }
    }

    pub fn add_copies(&mut self, cx: &mut Context, step: StepId, mut names: Vec<Name>) {
        names.retain(|name| name.id.0.step == step && !self.directory.contains(name.id));
        if self.directory.insert(step, &names) {
            self.retry_lookups(cx);
        }
    }

    pub fn remove_copies(&mut self, step: StepId, ids: Vec<NameId>) {
        for id in ids.into_iter().filter(|id| id.0.step == step) {
            self.directory.remove(id);
        }
    }

    pub fn drop_copies(&mut self, step: StepId) {
        self.directory.drop_step(step);
    }

    /// A lookup that waits for the step to accept a connection would wait for ever.
    pub fn step_ended(&mut self, cx: &mut Context, step: &StepDescriptor) {
        if cx.is_head() {
            self.closed_ports.extend(open_mpi::job_numbers(&step.namespace).map(|job| (job, step.id)));
            self.retry_lookups(cx);
        }
    }
}
