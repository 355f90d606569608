//! Serves PMI-1 and PMI-2, which MPICH and its relatives speak on the socket that `PMI_FD` names. It runs on the
//! server's main thread, and makes the same requests of slurmstepd as libpmix's upcalls do.
//!
//! This file follows the sockets and their clients; `operations.rs` carries out the calls.
#![forbid(unsafe_code)]

mod call;
mod connection;
mod gathering;
mod operations;
mod requests;
mod spawn;
mod store;
mod wire;
#[cfg(test)]
mod wire_tests;

use crate::channel::send;
use crate::{clients::Clients, descriptors, singletons::Singletons};
use bytes::Bytes;
use call::{Caller, Refusal};
use connection::{Connection, Read};
use fenceline_common::channel::{ClientEvent, LocalStep, Notice};
use fenceline_common::step::{Failure, Rank, settings::SpawnPrefix};
use fenceline_common::{Report, Request, Ticket};
use gathering::Gatherings;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::unistd::Pid;
use requests::Pending;
use std::{
    collections::{HashMap, HashSet},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};
use store::Store;
use wire::{BadInput, Message, Version};

/// The epoll token of the socket on which tasks send theirs. Every other token is a rank.
const NEW_SOCKETS: u64 = u64::MAX;
/// A rank's last messages fit in this many reads, and a process that writes without end must not hold the thread.
const READS_TO_DRAIN: usize = 128;

pub struct Config {
    pub step: &'static LocalStep,
    pub clients: Arc<Clients>,
    pub spawn_prefix: Option<SpawnPrefix>,
    /// What the spawning rank has put for this step.
    pub presets: Vec<(Vec<u8>, Vec<u8>)>,
    pub process_map: String,
}

pub struct Pmi {
    step: &'static LocalStep,
    clients: Arc<Clients>,
    spawn_prefix: Option<SpawnPrefix>,
    process_map: String,
    store_name: String,
    epoll: Epoll,
    new_sockets: OwnedFd,
    connections: HashMap<Rank, Connection>,
    closed: HashSet<Rank>,
    store: Store,
    /// A node attribute belongs to one session, so that a task's second program does not read the first one's.
    node_attributes: Store,
    awaited_attributes: HashMap<Vec<u8>, Vec<Caller>>,
    gatherings: Gatherings,
    pending: HashMap<Ticket, Pending>,
    requests_made: u64,
    /// The kinds of refusal that have been reported.
    reported: HashSet<std::mem::Discriminant<Refusal>>,
    pub singletons: Singletons,
}

impl Pmi {
    pub fn new(new_sockets: OwnedFd, config: Config) -> io::Result<Self> {
        let Config { step, clients, spawn_prefix, presets, process_map } = config;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&new_sockets, EpollEvent::new(EpollFlags::EPOLLIN, NEW_SOCKETS))?;
        let mut store = Store::default();
        store.extend(presets.into_iter().map(|(key, value)| (Bytes::from(key), Bytes::from(value))));
        Ok(Self {
            step,
            clients,
            spawn_prefix,
            process_map,
            store_name: operations::store_name(&step.namespace),
            epoll,
            new_sockets,
            connections: HashMap::new(),
            closed: HashSet::new(),
            store,
            node_attributes: Store::default(),
            awaited_attributes: HashMap::new(),
            gatherings: Gatherings::default(),
            pending: HashMap::new(),
            requests_made: 0,
            reported: HashSet::new(),
            singletons: Singletons::new(step),
        })
    }

    /// The variables of a rank, but for `PMI_FD`, which slurmstepd sets.
    pub fn variables(&self, rank: Rank) -> [(String, String); 3] {
        [
            ("PMI_RANK".into(), rank.to_string()),
            ("PMI_SIZE".into(), self.step.layout.size().to_string()),
            ("PMI_JOBID".into(), self.store_name.clone()),
        ]
    }

    /// It is readable when [`Self::read_sockets`] has work.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.gatherings.next_deadline().into_iter().chain(self.singletons.next_deadline()).min()
    }

    /// The ranks that wait for others of this node, each with the age of that wait.
    pub fn calls(&self) -> impl Iterator<Item = (Rank, Duration)> {
        self.gatherings.calls()
    }

    pub fn tick(&mut self, now: Instant) {
        self.singletons.tick(now);
        // Nothing else tells slurmstepd of a barrier that the node's ranks have not all entered.
        if self.gatherings.next_deadline().is_some_and(|at| at <= now) {
            send(Notice::Activity);
        }
        for gathering in self.gatherings.take_mixed(now, |rank| self.clients.uses_pmix(rank)) {
            self.submit(gathering, Some(Failure::MixedProtocols));
        }
    }

    pub fn read_sockets(&mut self) {
        let mut events = [EpollEvent::empty(); 256];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for event in &events[..count] {
            match u32::try_from(event.data()) {
                Ok(rank) => self.serve(Rank(rank), 1),
                Err(_) => self.take_new_sockets(),
            }
        }
    }

    /// Reads the last messages of ranks that have exited.
    pub fn drain(&mut self, ranks: &[Rank]) {
        for &rank in ranks {
            self.serve(rank, READS_TO_DRAIN);
        }
    }

    fn take_new_sockets(&mut self) {
        loop {
            match descriptors::receive_pmi_socket(&self.new_sockets, self.step.local_ranks().len()) {
                Ok(Some((rank, socket))) if self.step.layout.node_of(rank) == Some(self.step.node) => {
                    if let Ok(connection) = Connection::new(socket, rank.0.into(), &self.epoll) {
                        self.singletons.watch(connection.task);
                        self.connections.insert(rank, connection);
                    }
                }
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => {
                    let _ = self.epoll.delete(&self.new_sockets);
                    return;
                }
            }
        }
    }

    fn serve(&mut self, rank: Rank, reads: usize) {
        let Some(connection) = self.connections.get_mut(&rank) else { return };
        connection.flush(&self.epoll);
        // This is asked first, since a client may abort just before it dies.
        let dead_session = connection.has_dead_client().then_some(connection.session);
        for _ in 0..if dead_session.is_some() { READS_TO_DRAIN } else { reads } {
            match self.connection(rank).read() {
                Read::Bytes(sender) => self.take_messages(rank, sender),
                Read::Nothing => break,
                Read::Closed => return self.close(rank),
            }
        }
        if dead_session == Some(self.connection(rank).session) {
            self.end_session(rank, ClientEvent::Disconnected);
        }
    }

    fn take_messages(&mut self, rank: Rank, sender: Pid) {
        while let Some(input) = self.connection(rank).decoder.next_message() {
            let session = self.connection(rank).session;
            match input {
                Ok(message) => {
                    let (mut caller, operation) = Caller::of(rank, session, &message);
                    let operation = operation.ok_or_else(|| Refusal::UnknownCommand(message.command.clone()));
                    match operation
                        .and_then(|operation| self.carry_out(operation, &mut caller, sender, message))
                    {
                        Ok(Some(reply)) => self.write(rank, &reply),
                        Ok(None) => {}
                        Err(refusal) => self.refuse(&caller, &refusal),
                    }
                }
                // After a refused init MPICH 4.0 sends uninitialised bytes, which may hold a line's end. It reads one
                // reply for the whole, and the rank would get the other.
                Err(_) if self.connection(rank).refused == Some(sender) => {}
                Err(bad) => {
                    let version = if let BadInput::Malformed(version) = bad { version } else { Version::One };
                    self.refuse(&Caller::of_bad_input(rank, session, version), &Refusal::BadInput(bad));
                }
            }
        }
    }

    fn connection(&mut self, rank: Rank) -> &mut Connection {
        self.connections.get_mut(&rank).expect("a connection stays while it is read")
    }

    fn write(&mut self, rank: Rank, message: &Message) {
        if let Some(connection) = self.connections.get_mut(&rank) {
            connection.send(message, &self.epoll);
        }
    }

    /// Sends a reply that has had to wait, unless its caller has gone.
    fn reply(&mut self, caller: &Caller, reply: &Message) {
        if let Some(connection) = self.connections.get_mut(&caller.rank)
            && connection.session == caller.session
            && connection.client.is_some()
        {
            connection.send(reply, &self.epoll);
        }
    }

    fn refuse(&mut self, caller: &Caller, refusal: &Refusal) {
        let kind = std::mem::discriminant(refusal);
        let (rank, node) = (caller.rank, self.step.node_name());
        let reply = caller.error(&refusal.to_string());
        if self.reported.insert(kind) {
            // The caller is answered once the line is out, since the error may end the step.
            let text = format!("a PMI call of rank {rank} on {node} was refused: {refusal}");
            let report = Report::on(format!("PMI refusal {kind:?}"), text);
            self.request(Request::Log(vec![report]), Pending::Report(caller.clone(), reply));
        } else {
            self.write(rank, &reply);
        }
    }

    fn begin_session(&mut self, rank: Rank, pid: Pid) -> Result<(), Refusal> {
        let uses_pmix = self.clients.uses_pmix(rank);
        let connection = self.connection(rank);
        let other = connection.client.as_ref().filter(|client| client.pid != pid);
        if uses_pmix || other.is_some_and(connection::Client::exists) {
            connection.refused = Some(pid);
            return Err(Refusal::SecondProcess);
        }
        if other.is_some() {
            self.end_session(rank, ClientEvent::Disconnected);
        }
        self.connections.get_mut(&rank).expect("it is being read").begin_session(pid, &self.epoll);
        self.clients.set_pmi_client(rank, true);
        self.singletons.stop();
        send(Notice::Client(rank, ClientEvent::Connected));
        Ok(())
    }

    fn end_session(&mut self, rank: Rank, event: ClientEvent) {
        let connection = self.connection(rank);
        if connection.client.take().is_none() {
            return;
        }
        connection.has_lost_client = event == ClientEvent::Disconnected;
        self.clients.set_pmi_client(rank, false);
        send(Notice::Client(rank, event));
        send(Notice::SavedAll(rank));
        if event == ClientEvent::Disconnected {
            self.give_up_on(rank);
        }
    }

    fn close(&mut self, rank: Rank) {
        let connection = self.connection(rank);
        if connection.client.is_none() && connection.session > 0 && connection.task_runs_on() {
            send(Notice::WarningOnBrokenPipe(
                "a task's first MPI program shut down the task's PMI socket, as MPICH 4.0 and PMI-2 clients do, so \
                no later one can start there; give each program its own srun"
                    .into(),
            ));
        }
        self.end_session(rank, ClientEvent::Disconnected);
        self.connections.remove(&rank);
        self.closed.insert(rank);
        self.give_up_on(rank);
    }

    fn give_up_on(&mut self, rank: Rank) {
        for gathering in self.gatherings.take_waiting_for(rank) {
            self.submit(gathering, None);
        }
    }
}
