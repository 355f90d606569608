//! The PMI calls that slurmstepd serves, and its answers to them.

use super::call::Caller;
use super::gathering::Gathering;
use super::wire::{Message, Version};
use super::{Pmi, operations::store_name, store};
use crate::channel::{fail, send};
use bytes::Bytes;
use fenceline_common::channel::Notice;
use fenceline_common::step::{Failure, Kind, ProcList};
use fenceline_common::{Collective, Name, Reply, Request, Ticket};

/// libpmix's upcalls number their tickets from 0.
const FIRST_TICKET: u64 = 1 << 63;

/// Who waits for an answer.
pub enum Pending {
    Nobody,
    Call(Caller),
    Lookup(Caller),
    /// The caller gets this error once the user has been told of it.
    Report(Caller, Message),
    Collective(Gathering),
}

impl Pmi {
    pub(super) fn request(&mut self, request: Request, pending: Pending) {
        let ticket = Ticket(FIRST_TICKET + self.requests_made);
        self.requests_made += 1;
        self.pending.insert(ticket, pending);
        send(Notice::Request(ticket, request));
    }

    pub(super) fn submit(&mut self, gathering: Gathering, refusal: Option<Failure>) {
        let (step, group) = (self.step, &gathering.group);
        let is_whole_step = group.ranks.len() == step.layout.size() as usize;
        let is_local = group.ranks.iter().all(|rank| step.layout.node_of(rank) == Some(step.node));
        let entries = match group.kind {
            Kind::Ring => gathering.ends_of_ring(),
            _ if is_local && !is_whole_step => Vec::new(),
            _ => self.store.take_news(&group.ranks, is_whole_step),
        };
        let listed = || ProcList(group.ranks.iter().map(|rank| (step.id, Some(rank))).collect());
        let collective = Collective {
            kind: group.kind.clone(),
            procs: if is_whole_step { ProcList::all(step.id) } else { listed() },
            data: store::pack(step.node, &entries).into(),
            collect: true,
            wants_context_id: false,
            timeout: None,
            incomplete: refusal.is_none() && !gathering.missing.is_empty(),
            refusal,
        };
        self.request(Request::Collective(collective), Pending::Collective(gathering));
    }

    pub fn owns(ticket: Ticket) -> bool {
        ticket.0 >= FIRST_TICKET
    }

    pub fn answer(&mut self, ticket: Ticket, result: Result<Reply, Failure>) {
        match (self.pending.remove(&ticket), result) {
            (None | Some(Pending::Nobody), _) | (_, Err(Failure::Ending)) => {}
            (Some(Pending::Report(caller, reply)), _) => self.write(caller.rank, &reply),
            (Some(Pending::Lookup(caller)), Ok(Reply::Names(names))) => {
                self.reply(&caller, &port_among(&caller, &names))
            }
            (Some(Pending::Call(caller) | Pending::Lookup(caller)), result) => {
                self.reply(&caller, &reply_to(&caller, result))
            }
            (Some(Pending::Collective(gathering)), Ok(Reply::Collective { data, .. })) => {
                if self.release(&gathering, data.joined()).is_none() {
                    fail("another node has sent PMI data that cannot be read".into());
                }
            }
            (Some(Pending::Collective(gathering)), _) => {
                for (caller, _) in gathering.callers.values() {
                    self.reply(caller, &caller.error("the barrier failed"));
                }
            }
        }
    }

    fn release(&mut self, gathering: &Gathering, data: Bytes) -> Option<()> {
        let blocks = store::unpack(data)?;
        let callers = gathering.callers.values().map(|(caller, _)| caller);
        if gathering.group.kind == Kind::Ring {
            for (caller, (place, (left, right))) in callers.zip(gathering.places_in_ring(self.step, &blocks)?)
            {
                let place = place.to_string();
                let fields = [("ring-count", place.as_bytes()), ("ring-left", &left), ("ring-right", &right)];
                self.reply(caller, &caller.success(&fields));
            }
            return Some(());
        }
        // This node's own puts are stored already, and may have been replaced since.
        let from_others = blocks.into_iter().filter(|(node, _)| *node != self.step.node);
        self.store.extend(from_others.flat_map(|(_, entries)| entries));
        for caller in callers {
            self.reply(caller, &caller.success(&[]));
        }
        Some(())
    }
}

fn port_among(caller: &Caller, names: &[Name]) -> Message {
    match (names.first(), caller.version()) {
        (None, _) => reply_to(caller, Err(Failure::NotFound)),
        (Some(name), Version::One) => caller.success(&[("port", &name.value)]),
        // Slurm's client reads the first of these keys, and MPICH's the second.
        (Some(name), Version::Two) => {
            caller.success(&[("found", b"TRUE"), ("value", &name.value), ("port", &name.value)])
        }
    }
}

fn reply_to(caller: &Caller, result: Result<Reply, Failure>) -> Message {
    match result {
        Ok(Reply::Spawned(namespace)) => caller.success(&[("jobid", store_name(&namespace).as_bytes())]),
        Ok(_) => caller.success(&[]),
        Err(Failure::NotFound) => caller.error("the name is not published"),
        Err(Failure::DuplicateName) => caller.error("the name is published already"),
        Err(Failure::TooManyNames) => caller.error("the step has published too much"),
        Err(Failure::SpawnFailed) => caller.error("the spawn failed"),
        Err(_) => caller.error("the call failed"),
    }
}
