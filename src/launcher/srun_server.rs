//! The event loop in srun, which answers the nodes' requests.

use super::cancel_check::CancelCheck;
use super::cause::Cause;
use super::printer::{Printer, diagnose};
use super::spawner::{ParentChannel, Spawner};
use super::summary::Summary;
use crate::durations::{ABORT_DELAY, LAST_REPORT_WAIT, START_REPORT_WAIT};
use crate::slurm::Slurm;
use crate::step::NodeId;
use crate::threads::{Mailbox, ThreadPool, fresh_token, guarded, lock, wait_for_events};
use crate::transport::connection::{Connection, ConnectionError, Identity};
use crate::transport::{listener::Listener, tcp::TcpCaller};
use crate::wire::{LauncherReply, LauncherRequest, SpawnPlan, Spawned};
use mio::{Events, Poll, Token, Waker};
use std::{
    collections::{HashMap, HashSet},
    io, mem,
    sync::atomic::{AtomicBool, Ordering},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

/// What other threads tell the loop.
pub enum SrunCommand {
    /// Send this reply on the connection that has this token.
    Reply(Token, LauncherReply),
    Stop,
}

pub struct SrunServer {
    pub mailbox: Mailbox<SrunCommand>,
    poll: Poll,
    identity: Identity,
    listener: Listener<TcpCaller>,
    connections: HashMap<Token, Connection>,
    printer: Printer,
    summary: Summary,
    cause: Cause,
    cancel_check: CancelCheck,
    /// Whether a node has been told to have the step killed.
    is_being_killed: bool,
    /// The connections on which a report may come after the last task has ended.
    lingering: HashSet<Token>,
    exit_code: Option<u8>,
    spawner: Arc<Mutex<Spawner>>,
    /// It has one thread, so each spawn sees the slots that the last one took.
    spawns: ThreadPool<SrunCommand>,
    /// Tells a spawn that is waiting for slots to give up.
    has_ended: Arc<AtomicBool>,
    /// In a spawned step, the way to the parent's srun until that has been told whether this step started.
    parent: Option<ParentChannel>,
    started_nodes: HashSet<NodeId>,
}

impl SrunServer {
    pub fn new(
        poll: Poll,
        listener: Listener<TcpCaller>,
        identity: Identity,
        slurm: Arc<dyn Slurm>,
        parent: Option<ParentChannel>,
    ) -> io::Result<Self> {
        let mailbox = Mailbox::new(Arc::new(Waker::new(poll.registry(), fresh_token())?));
        let has_ended = Arc::<AtomicBool>::default();
        Ok(Self {
            poll,
            identity,
            listener,
            connections: HashMap::new(),
            printer: Printer::default(),
            summary: Summary::default(),
            cause: Cause::default(),
            cancel_check: CancelCheck::default(),
            is_being_killed: false,
            lingering: HashSet::new(),
            exit_code: None,
            spawner: Arc::new(Mutex::new(Spawner::new(identity.job, slurm, has_ended.clone()))),
            spawns: ThreadPool::new("fenceline-spawn", 1, &mailbox),
            has_ended,
            parent,
            started_nodes: HashSet::new(),
            mailbox,
        })
    }

    /// Serves until it is told to stop, and waits for spawned steps. Returns srun's exit code, if it is to change.
    pub fn run(mut self) -> Option<u8> {
        if let Err(error) = guarded(|| self.serve()) {
            diagnose(&format!("srun cannot hear the nodes' reports: {error}"));
        }
        self.has_ended.store(true, Ordering::Relaxed);
        drop((self.listener, self.connections));
        for line in self.summary.lines() {
            diagnose(&line);
        }
        self.spawns.wait_until_idle(Duration::MAX);
        let childrens_code = lock(&self.spawner).wait_for_children();
        // A step that ends because a connected step did has only the general code 1. A child may have a better one.
        self.exit_code.filter(|&code| code != 1).or(childrens_code).or(self.exit_code)
    }

    fn serve(&mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        let (mut stopped_at, mut stop_by) = (None, None);
        while stop_by.is_none_or(|deadline| Instant::now() < deadline) {
            let deadlines =
                [self.listener.next_deadline(), stop_by, self.cause.deadline(), self.cancel_check.deadline()];
            wait_for_events(&mut self.poll, &mut events, deadlines.into_iter().flatten().min())?;
            let (now, identity) = (Instant::now(), self.identity);
            for event in &events {
                self.serve_node(event.token());
                for (token, caller, _) in
                    self.listener.ready(event.token(), now, |new| new.authenticate(&identity))
                {
                    self.connections.insert(token, caller.connection);
                    self.serve_node(token);
                }
            }
            while let Some(command) = self.mailbox.take()? {
                let SrunCommand::Reply(token, reply) = command else {
                    stopped_at = Some(now);
                    continue;
                };
                self.reply(token, &reply);
            }
            if self.cancel_check.deadline().is_some_and(|deadline| deadline <= now) {
                self.share_cancel_check(false);
            }
            self.end_step_if_due(Instant::now());
            self.listener.expire(now);
            stop_by = stopped_at.map(|at| at + self.wait_after_last_task());
        }
        self.end_step_if_due(Instant::now() + ABORT_DELAY);
        Ok(())
    }

    fn wait_after_last_task(&self) -> Duration {
        if self.parent.is_some() {
            // A spawned step's tasks may end before their nodes have reported the start, which the parent waits for.
            START_REPORT_WAIT
        } else if self.lingering.is_empty() {
            Duration::ZERO
        } else {
            LAST_REPORT_WAIT
        }
    }

    fn share_cancel_check(&mut self, is_cancelled: bool) {
        for token in self.cancel_check.finish(is_cancelled) {
            self.reply(token, &LauncherReply::Cancelled(is_cancelled));
        }
    }

    fn reply(&mut self, token: Token, reply: &LauncherReply) {
        if let Some(connection) = self.connections.get_mut(&token) {
            connection.queue_value(reply);
            self.serve_node(token);
        }
    }

    fn end_step_if_due(&mut self, now: Instant) {
        let Some((report, code, waiting)) = self.cause.take_due(now) else { return };
        match self.parent.take() {
            // A spawned step that never started is reported by its parent, as a failed spawn.
            Some(parent) => parent.answer(&Err(self.printer.full_text(&report))),
            None => self.printer.print_cause_of_end(&report),
        }
        self.printer.stop_diagnoses();
        self.exit_code.get_or_insert(code);
        for token in waiting {
            self.reply(token, &LauncherReply::Done);
        }
    }

    /// A connection that fails is dropped. Its node calls again when it has something to say.
    fn serve_node(&mut self, token: Token) {
        let Some(mut connection) = self.connections.remove(&token) else { return };
        if self.answer_requests(token, &mut connection).is_ok() {
            self.connections.insert(token, connection);
        } else {
            self.lingering.remove(&token);
        }
    }

    fn answer_requests(&mut self, token: Token, connection: &mut Connection) -> Result<(), ConnectionError> {
        while let Some(request) = connection.receive_value()? {
            if let Some(reply) = self.handle(token, request) {
                connection.queue_value(&reply);
            }
        }
        Ok(connection.flush()?)
    }

    /// `None` if the reply comes later.
    fn handle(&mut self, token: Token, request: LauncherRequest) -> Option<LauncherReply> {
        match request {
            LauncherRequest::Record(record) => self.summary.add(record),
            LauncherRequest::Report(report) => self.printer.print(&report),
            LauncherRequest::End { report, code } => {
                self.cause.offer(token, report, code, Instant::now());
                self.has_ended.store(true, Ordering::Relaxed);
                return None;
            }
            LauncherRequest::Linger(true) => _ = self.lingering.insert(token),
            LauncherRequest::Linger(false) => _ = self.lingering.remove(&token),
            LauncherRequest::AskCancelled => return self.cancel_check.ask(token, Instant::now()),
            LauncherRequest::TellCancelled(is_cancelled) => self.share_cancel_check(is_cancelled),
            LauncherRequest::AskToKill => {
                if !mem::replace(&mut self.is_being_killed, true) {
                    return Some(LauncherReply::CallController);
                }
            }
            LauncherRequest::Started { namespace, node, nodes } => {
                self.started_nodes.insert(node);
                if let Some(parent) = self.parent.take_if(|_| self.started_nodes.len() >= nodes as usize) {
                    parent.answer(&Ok(Spawned { step: self.identity.me.step, namespace }));
                }
            }
            LauncherRequest::Spawn(plan) => {
                let error = self.queue_spawn(token, plan).err()?;
                return Some(LauncherReply::Spawned(Err(error.to_string())));
            }
        }
        Some(LauncherReply::Done)
    }

    fn queue_spawn(&mut self, token: Token, plan: SpawnPlan) -> io::Result<()> {
        self.spawns.reserve_thread()?;
        let (spawner, asked_at) = (self.spawner.clone(), Instant::now());
        self.spawns.run(move |mailbox| {
            let result = guarded(|| lock(&spawner).spawn(&plan, asked_at)).map_err(|error| error.to_string());
            mailbox.post(SrunCommand::Reply(token, LauncherReply::Spawned(result)));
        });
        Ok(())
    }
}
