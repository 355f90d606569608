//! Serves requests for names, at the step's head.

use super::directory::Directory;
use super::waiting::{RequestId, Waiting};
use crate::engine::context::Context;
use crate::engine::event::Event;
use crate::engine::timer::Timer;
use crate::step::{Budget, Failure, Reservation, StepDescriptor, StepId, limits, open_mpi, size_in_bytes};
use crate::wire::{Client, HeadMessage, Lookup, Name, NameId, NameRequest, Persistence, Range, Routed};
use bytes::Bytes;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
};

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

fn keys_of(names: &[Name]) -> Vec<Bytes> {
    names.iter().map(|name| name.key.clone()).collect()
}

/// The Open MPI job whose `MPI_Comm_accept` this lookup waits for.
fn awaited_job(lookup: &Lookup) -> Option<u32> {
    lookup.keys.first().filter(|_| lookup.keys.len() == 1).and_then(|key| open_mpi::job_that_accepts(key))
}

impl NameServer {
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn shared_names(&self, own: StepId) -> Vec<Name> {
        self.directory.shared_by(own)
    }

    pub fn serve(&mut self, cx: &mut Context, id: RequestId, request: NameRequest) {
        if let Some(result) = self.replies.by_request.get(&id).cloned() {
            return cx.route(id.0, Routed::NameReply { id: id.1, result });
        }
        // A request that comes again takes the place of the first.
        self.waiting.remove(id);
        if !self.waiting.has_room_for(&request) {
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
                let keys = keys_of(&names);
                let result = self.publish(cx, names);
                self.reply(cx, id, result.map(|()| Vec::new()));
                self.retry_lookups(cx, &keys);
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
                match self.look_up(&caller, &lookup) {
                    _ if cx.tree.is_dead(id.0) => {}
                    Some(outcome) => self.answer_lookup(cx, id, outcome),
                    None => self.waiting.push(id, NameRequest::Lookup(caller, lookup)),
                }
            }
        }
    }

    pub fn search_ended(&mut self, cx: &mut Context) {
        if !mem::replace(&mut self.knows_other_steps, true) {
            let held = self.waiting.all().filter(|(_, request)| crosses_steps(request)).map(|(id, _)| id);
            let held: Vec<_> = held.collect();
            // All are taken out first, or a publish among them would let a later lookup overtake an earlier request.
            let held: Vec<_> =
                held.into_iter().filter_map(|id| Some((id, self.waiting.remove(id)?))).collect();
            for (id, request) in held {
                self.serve(cx, id, request);
            }
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, id: RequestId) {
        self.waiting.remove(id);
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

    /// `None` if the lookup is to wait.
    fn look_up(&self, caller: &Client, lookup: &Lookup) -> Option<Outcome> {
        let found = self.directory.find(caller, lookup);
        // A lookup may name one key many times.
        if found.iter().map(size_in_bytes).sum::<u64>() > limits::NAME_BYTES {
            Some(Err(Failure::TooManyNames))
        } else if found.len() < lookup.wait_for.min(lookup.keys.len()) {
            self.closed_ports.get(&awaited_job(lookup)?).map(|&step| Err(Failure::StepGone(step)))
        } else if found.is_empty() {
            Some(Err(Failure::NotFound))
        } else {
            Some(Ok(found))
        }
    }

    fn answer_lookup(&mut self, cx: &mut Context, id: RequestId, outcome: Outcome) {
        for name in outcome.iter().flatten().filter(|name| name.persistence == Persistence::FirstRead) {
            let step = name.id.0.step;
            if step == cx.me.step {
                self.own_name_read(cx, name.id);
            } else {
                self.directory.mark_copy_read(name.id);
                cx.send_to_step(step, HeadMessage::NameRead(name.id));
            }
        }
        self.reply(cx, id, outcome);
    }

    /// Names of these keys have come. Only their own lookups are looked at, and only while the name is there.
    fn retry_lookups(&mut self, cx: &mut Context, keys: &[Bytes]) {
        for key in keys {
            let mut from = 0;
            while self.directory.has_key(key)
                && let Some((place, id, request)) = self.waiting.next_lookup(key, from)
            {
                from = place + 1;
                self.finish_waiting(cx, id, self.retry(request));
            }
        }
    }

    fn retry(&self, request: &NameRequest) -> Option<Outcome> {
        match request {
            NameRequest::Lookup(caller, lookup) if self.knows_other_steps || !crosses_steps(request) => {
                self.look_up(caller, lookup)
            }
            _ => None,
        }
    }

    fn finish_waiting(&mut self, cx: &mut Context, id: RequestId, outcome: Option<Outcome>) {
        let Some(outcome) = outcome else { return };
        self.waiting.remove(id);
        // A dead node's lookup must not use up a name.
        if !cx.tree.is_dead(id.0) {
            self.answer_lookup(cx, id, outcome);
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
            self.retry_lookups(cx, &keys_of(&names));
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
            let refused =
                self.waiting.all().filter_map(|(id, request)| Some((id, self.retry(request)?.err()?)));
            for (id, failure) in refused.collect::<Vec<_>>() {
                self.finish_waiting(cx, id, Some(Err(failure)));
            }
        }
    }
}
