//! Carries out the calls of PMI clients.

use super::call::{
    self, Caller, LONGEST_KEY, LONGEST_NAME, LONGEST_STORE_NAME, LONGEST_VALUE, Operation, Refusal,
};
use super::gathering::Group;
use super::requests::Pending;
use super::store::Entry;
use super::wire::{Message, Version};
use super::{Pmi, spawn};
use crate::channel::note_protocol;
use bytes::Bytes;
use fenceline_common::channel::{ClientEvent, Protocol};
use fenceline_common::step::{Kind, Rank, open_mpi};
use fenceline_common::{Lookup, Persistence, Range, Request};
use nix::unistd::Pid;
use std::{fs, mem};

/// From subversion 2 on, a barrier of version 1 may name a group.
const NEWEST_SUBVERSION: u32 = 2;
/// A reply with a longer map would not fit in a line of MPICH 4.0. Without a map, MPICH compares host names.
const LONGEST_PROCESS_MAP: usize = 990;
/// libpmix reserves such keys, so no PMIx client publishes a packed value under one.
const NAME_PREFIX: &[u8] = b"pmix.pmi.";

/// MPICH derives the names of its shared memory from this, so it differs between steps and between clusters.
pub fn store_name(namespace: &str) -> String {
    let job_and_step: Vec<_> = namespace.split('.').skip(2).take(2).collect();
    format!("kvs_{}_{:x}", job_and_step.join("_"), open_mpi::job_numbers(namespace)[0])
}

fn digits(number: impl ToString) -> Vec<u8> {
    number.to_string().into()
}

impl Pmi {
    /// Returns the reply, unless that must wait.
    pub(super) fn carry_out(
        &mut self,
        operation: Operation,
        caller: &mut Caller,
        sender: Pid,
        message: Message,
    ) -> Result<Option<Message>, Refusal> {
        let (step, rank) = (self.step, caller.rank);
        let key = || call::text(&message, "key", LONGEST_KEY);
        let value = || call::text(&message, "value", LONGEST_VALUE);
        let connection = self.connection(rank);
        let reply = match operation {
            Operation::Init => self.init(caller, sender, &message)?,
            // A process that was refused aborts, which must not end the step of the real rank.
            Operation::Abort if connection.refused == Some(sender) => {
                return Ok(message.get("message").is_none().then(|| caller.success(&[])));
            }
            Operation::Abort => return self.abort(caller, &message).map(|()| None),
            _ if connection.refused == Some(sender) => return Err(Refusal::SecondProcess),
            _ if connection.client.is_none() => return Err(Refusal::BeforeInit),
            Operation::FullInit => self.full_init(caller),
            Operation::Finalize => {
                self.end_session(rank, ClientEvent::Finalized);
                caller.success(&[])
            }
            Operation::Limits => caller.success(&[
                ("kvsname_max", &digits(LONGEST_STORE_NAME)),
                ("keylen_max", &digits(LONGEST_KEY)),
                ("vallen_max", &digits(LONGEST_VALUE)),
            ]),
            Operation::UniverseSize => caller.success(&[("size", &digits(step.universe))]),
            Operation::AppNumber => caller.success(&[("appnum", &digits(self.app_of(rank)))]),
            Operation::StoreName => {
                let key = if caller.version() == Version::One { "kvsname" } else { "jobid" };
                caller.success(&[(key, self.store_name.as_bytes())])
            }
            Operation::Put => {
                self.store.put(key()?, value()?)?;
                caller.success(&[])
            }
            Operation::Get => {
                let name = message.get("kvsname").or(message.get("jobid")).unwrap_or_default();
                let is_own = name.is_empty() || name == self.store_name.as_bytes();
                let attribute = self.job_attribute(key()?);
                caller.value(self.store.get(key()?).or(attribute.as_deref()).filter(|_| is_own))
            }
            Operation::GetJobAttribute => caller.value(self.job_attribute(key()?).as_deref()),
            Operation::PutNodeAttribute => self.put_node_attribute(caller, key()?, value()?)?,
            Operation::GetNodeAttribute => {
                let waits = message.get("wait").is_some_and(|wait| wait.eq_ignore_ascii_case(b"true"));
                return Ok(self.get_node_attribute(caller, key()?, waits));
            }
            Operation::Barrier => return self.barrier(caller, &message).map(|()| None),
            Operation::Ring => {
                let side = |key| call::text(&message, key, LONGEST_VALUE).map(Bytes::copy_from_slice);
                let values = (side("ring-left")?, side("ring-right")?);
                return self.gather(Group::whole_step(Kind::Ring, step), caller, values).map(|()| None);
            }
            Operation::Publish | Operation::Unpublish | Operation::Lookup => {
                return self.name_service(operation, caller, &message).map(|()| None);
            }
            Operation::Spawn => return self.spawn(caller, sender, message).map(|()| None),
        };
        Ok(Some(reply))
    }

    fn init(&mut self, caller: &mut Caller, sender: Pid, message: &Message) -> Result<Message, Refusal> {
        let version = call::text(message, "pmi_version", LONGEST_KEY)?;
        let wanted: u32 =
            message.get("pmi_subversion").map_or(Ok(0), |text| call::number("subversion", text))?;
        let (offered, subversion) =
            if version == b"1" { (b"1", wanted.min(NEWEST_SUBVERSION)) } else { (b"2", 0) };
        caller.echo("pmi_version", offered);
        caller.echo("pmi_subversion", &digits(subversion));
        if version != offered {
            return Err(Refusal::Invalid("version of PMI", version.into()));
        }
        self.begin_session(caller.rank, sender)?;
        note_protocol(if version == b"1" { Protocol::Pmi1 } else { Protocol::Pmi2 });
        Ok(caller.success(&[]))
    }

    fn full_init(&self, caller: &Caller) -> Message {
        let mut reply = caller.success(&[
            ("pmi-version", b"2"),
            ("pmi-subversion", b"0"),
            ("rank", &digits(caller.rank)),
            ("size", &digits(self.step.layout.size())),
            ("appnum", &digits(self.app_of(caller.rank))),
            ("debugged", b"FALSE"),
            ("pmiverbose", b"FALSE"),
        ]);
        if let Some((parent, _)) = &self.step.parent {
            reply.fields.push(("spawner-jobid".into(), store_name(parent).into()));
        }
        reply
    }

    fn app_of(&self, rank: Rank) -> usize {
        self.step.layout.apps().iter().position(|app| app.ranks.contains(rank)).unwrap_or(0)
    }

    fn job_attribute(&self, key: &[u8]) -> Option<Vec<u8>> {
        match key {
            b"PMI_process_mapping" if self.process_map.len() <= LONGEST_PROCESS_MAP => {
                Some(self.process_map.clone().into())
            }
            b"universeSize" => Some(digits(self.step.universe)),
            _ => None,
        }
    }

    fn put_node_attribute(&mut self, caller: &Caller, key: &[u8], value: &[u8]) -> Result<Message, Refusal> {
        let key = [&caller.session.to_be_bytes(), key].concat();
        self.node_attributes.put(&key, value)?;
        for waiter in self.awaited_attributes.remove(&key).unwrap_or_default() {
            self.reply(&waiter, &waiter.value(Some(value)));
        }
        Ok(caller.success(&[]))
    }

    fn get_node_attribute(&mut self, caller: &Caller, key: &[u8], waits: bool) -> Option<Message> {
        let local = self.step.local_ranks();
        let given = match key {
            b"localRanksCount" => Some(digits(local.len())),
            b"localRanks" => Some(Vec::from_iter(local.iter().map(digits)).join(&b',')),
            _ => None,
        };
        let key = [&caller.session.to_be_bytes(), key].concat();
        let value = self.node_attributes.get(&key).or(given.as_deref());
        if value.is_none() && waits {
            self.awaited_attributes.entry(key).or_default().push(caller.clone());
            return None;
        }
        Some(caller.value(value))
    }

    fn barrier(&mut self, caller: &mut Caller, message: &Message) -> Result<(), Refusal> {
        let mut group = Group::whole_step(Kind::Barrier(0), self.step);
        if let Some(text) = message.get("group") {
            group = Group::parse(text, caller.rank, self.step)?;
            if let Kind::Barrier(tag) = group.kind {
                caller.echo("tag", &digits(tag));
            }
        }
        self.gather(group, caller, Entry::default())
    }

    fn gather(&mut self, group: Group, caller: &Caller, values: Entry) -> Result<(), Refusal> {
        let is_gone = |rank| {
            self.closed.contains(&rank)
                || self.connections.get(&rank).is_some_and(|other| other.has_lost_client)
        };
        let call = (caller.clone(), values);
        if let Some(gathering) = self.gatherings.enter(group, call, self.step.local_ranks(), is_gone)? {
            self.submit(gathering, None);
        }
        Ok(())
    }

    fn name_service(
        &mut self,
        operation: Operation,
        caller: &Caller,
        message: &Message,
    ) -> Result<(), Refusal> {
        let name = call::text(
            message,
            if caller.version() == Version::One { "service" } else { "name" },
            LONGEST_NAME,
        )?;
        let (rank, key, range) = (caller.rank, Bytes::from([NAME_PREFIX, name].concat()), Range::Job);
        let request = match operation {
            Operation::Publish => {
                let port = Bytes::copy_from_slice(call::text(message, "port", LONGEST_NAME)?);
                Request::Publish { rank, pairs: vec![(key, port)], range, persistence: Persistence::Step }
            }
            Operation::Unpublish => Request::Unpublish { rank, keys: vec![key], range: None },
            _ => Request::Lookup {
                rank,
                lookup: Lookup { keys: vec![key], range, wait_for: 0, timeout: None },
            },
        };
        let pending = if operation == Operation::Lookup { Pending::Lookup } else { Pending::Call };
        self.request(request, pending(caller.clone()));
        Ok(())
    }

    fn spawn(&mut self, caller: &Caller, sender: Pid, message: Message) -> Result<(), Refusal> {
        let is_last = spawn::is_last(&message);
        let messages = &mut self.connection(caller.rank).spawn;
        messages.push(message);
        if !is_last {
            return Ok(());
        }
        let messages = mem::take(messages);
        let directory = fs::read_link(format!("/proc/{sender}/cwd"));
        let directory = directory.unwrap_or_else(|_| self.step.working_directory.clone().into());
        let mut programs = spawn::programs(&messages, &directory)?;
        for program in &mut programs {
            program.hosts = spawn::with_own_node(&program.hosts, self.step.node_name());
            program.add_prefix(self.spawn_prefix.as_ref());
        }
        // MPICH's own launcher starts a spawn's processes however full the nodes are.
        let request = Request::Spawn { rank: caller.rank, programs, oversubscribe: true };
        self.request(request, Pending::Call(caller.clone()));
        Ok(())
    }

    fn abort(&mut self, caller: &Caller, message: &Message) -> Result<(), Refusal> {
        let status = message.get("exitcode").map_or(Ok(1), |code| call::number("exit code", code))?;
        // Version 1 cannot carry any text, so MPICH sends this word in place of its message.
        let text = message.get("message").or(message.get("msg")).filter(|&text| text != b"abort");
        let text = String::from_utf8_lossy(text.unwrap_or_default()).chars().take(LONGEST_NAME).collect();
        // Only the clients that send no message wait for a reply. Another's would be read by the next program.
        let waits = message.get("message").or(message.get("msg")).is_none();
        let pending = if waits { Pending::Call(caller.clone()) } else { Pending::Nobody };
        self.request(Request::Abort { rank: caller.rank, status, message: text }, pending);
        Ok(())
    }
}
