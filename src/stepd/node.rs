//! One node of a step. In each turn of the event loop, what has happened goes to the engine, and the engine's
//! outputs are carried out.

use super::pmi_sockets::PmiSockets;
use super::programs::Programs;
use super::rpc::RpcWorkers;
use super::server::process::ServerProcess;
use super::server::{Admission, Server};
use super::step_log::StepLog;
use super::supervisor::Supervisor;
use super::tasks::{Gate, Tasks};
use crate::durations::{SERVER_START_LEAST, SHUTDOWN_TIMEOUT, SUSPENSION_POLL_INTERVAL};
use crate::engine::{self, Engine, Input, Output, Timers};
use crate::slurm::{DeferredSlurm, Slurm};
use crate::step::text::{counted, one_line};
use crate::threads::{Mailbox, fresh_token};
use crate::transport::relay::{Delivery, RelaySocket};
use crate::transport::tcp::{self, PortRange};
use crate::transport::{connection::Identity, network::Network};
use crate::wire::{LauncherRequest, Message, SpawnPlan};
use fenceline_common::channel::{Command, Ready, Start};
use mio::{Events, Registry, Token, Waker};
use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, time::Instant};

pub struct NodeConfig {
    pub engine: engine::Config,
    pub server: Start,
    pub identity: Identity,
    pub srun_address: Option<SocketAddr>,
    pub programs: Arc<Programs>,
    /// `srun --wait-for-children`. Slurm then takes the exit of a child that it does not know for an error.
    pub waits_for_children: bool,
    pub relay_socket: PathBuf,
    pub ports: PortRange,
    pub slurm: Arc<dyn Slurm>,
    /// What the tasks are to run, if a rank of another step spawned this one.
    pub plan: Option<Arc<SpawnPlan>>,
    pub step_log: Option<StepLog>,
}

/// What the tasks need from a node that has started.
pub struct TaskSetup {
    pub gate: Gate,
    pub ready: Ready,
    pub server_pid: u32,
    pub pmi_sockets: Option<PmiSockets>,
    /// Whether this libpmix gives a fence's error to every rank.
    pub fence_errors_reach_all: bool,
}

pub struct Node {
    /// Inputs for the engine from other threads.
    pub mailbox: Mailbox<Input>,
    identity: Identity,
    engine: Engine,
    registry: Registry,
    supervisor: Supervisor,
    network: Network,
    relay: RelaySocket,
    rpc: RpcWorkers,
    slurm: Arc<DeferredSlurm>,
    /// For the replies to `fenceline status`. `None` if Slurm would take a program's exit for an error.
    programs: Option<Arc<Programs>>,
    plan: Option<Arc<SpawnPlan>>,
    step_log: Option<StepLog>,
    /// Runs from when the engine has finished, while the last messages go out.
    shutdown: Timers<()>,
    last_turn: Instant,
    /// Whether the job was suspended at the last turn.
    is_suspended: bool,
    /// Whether srun has been asked to wait for this node.
    srun_lingers: bool,
}

impl Node {
    /// Starts the PMIx server and waits for it. Every socket is made now, while slurmstepd has root's ids.
    pub fn start(mut config: NodeConfig, registry: &Registry) -> io::Result<(Self, TaskSetup)> {
        let settings = config.engine.settings.clone();
        let descriptor = config.engine.descriptor.clone();
        let ranks = descriptor.layout.ranks_on(config.engine.node);
        let deadline = Instant::now() + settings.timeout.max(SERVER_START_LEAST);
        let (pmi_sockets, servers_end) = settings.pmi.then(PmiSockets::open).transpose()?.unzip();
        let mut process = ServerProcess::launch(&config.programs, config.server, servers_end)?;
        let ([pmix_major, minor, micro], fence_errors_reach_all) = process.wait_until_loaded(deadline)?;
        let server_pid = process.child.id;
        if let Some(log) = &mut config.step_log {
            log.record.libpmix = Some(format!("{pmix_major}.{minor}.{micro}"));
        }
        config.engine.fence_errors_reach_all = fence_errors_reach_all;

        // This part overlaps with libpmix's initialisation.
        let mut identity = config.identity;
        identity.protocol.pmix_major = pmix_major;
        let mut listener = None;
        if settings.direct_links {
            let (opened, port) = tcp::listen(registry, descriptor.port, &config.ports)?;
            log::debug!("the node listens on port {port}; the step's port is {}", descriptor.port);
            listener = Some(opened);
            identity.port = port;
        }
        let path = &config.relay_socket;
        let relay = RelaySocket::open(registry, path, config.programs.owner.uid)
            .map_err(|error| io::Error::other(format!("cannot listen on {}: {error}", path.display())))?;
        let (tasks, gate) = Tasks::new(registry, ranks, config.slurm.clone(), config.waits_for_children)?;
        let engine = Engine::new(config.engine, Instant::now());

        let ready = process.wait_until_ready(deadline)?;
        let server = Server::new(process, Admission::new(&descriptor.namespace, ranks), &settings, registry)?;
        let waker = Arc::new(Waker::new(registry, fresh_token())?);
        let mailbox = Mailbox::new(waker.clone());
        let slurm = DeferredSlurm::new(config.slurm);
        let node = Self {
            identity,
            engine,
            registry: registry.try_clone()?,
            supervisor: Supervisor::new(server, tasks, settings.is_interactive),
            network: Network::new(identity, registry.try_clone()?, listener, slurm.clone(), waker),
            relay,
            rpc: RpcWorkers::new(identity, config.srun_address, slurm.clone(), &mailbox),
            slurm,
            programs: if config.waits_for_children { None } else { Some(config.programs) },
            plan: config.plan,
            step_log: config.step_log,
            shutdown: Timers::default(),
            last_turn: Instant::now(),
            is_suspended: false,
            srun_lingers: false,
            mailbox,
        };
        crate::fault::panic_if_asked("start");
        Ok((node, TaskSetup { gate, ready, server_pid, pmi_sockets, fence_errors_reach_all }))
    }

    /// Whether the engine has finished, and its last messages are out or have had their time.
    pub fn is_done(&self, now: Instant) -> bool {
        self.shutdown.next().is_some_and(|deadline| deadline <= now || self.network.is_flushed())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        // Slurm does not announce a suspension or its end.
        let next_look = self.last_turn + SUSPENSION_POLL_INTERVAL;
        let engine = match self.engine.next_deadline() {
            Some(_) if self.is_suspended => Some(next_look),
            Some(at) if !self.supervisor.tasks.have_all_exited() => Some(at.min(next_look)),
            deadline => deadline,
        };
        let deadlines = [
            engine,
            self.network.next_deadline(),
            self.relay.listener.next_deadline(),
            self.supervisor.next_deadline(),
            self.shutdown.next(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Ends the step if the event loop has failed, and waits for the calls that are still running.
    pub fn close(mut self, outcome: io::Result<()>) {
        self.slurm.end_forking();
        let name = self.engine.node_name(self.identity.me);
        let fault = outcome.err().map(|error| format!("{name} cannot go on: {error}"));
        if let Some(line) = &fault {
            self.rpc.end_step_now(line);
            self.supervisor.tasks.kill_all();
        }
        self.supervisor.server.stop();
        let now = Instant::now();
        self.network.wait_for_slurm(now);
        self.rpc.wait_until_idle(now);
        if let Some(mut log) = self.step_log
            && self.engine.complete_record(&mut log.record)
        {
            if let Some(line) = &fault {
                log.blame_node(&name, line);
            }
            log.write();
        }
    }

    /// The engine must learn what libpmix says of a rank, then the rank's exit, and only then new upcalls. So
    /// the server is read first, and the supervisor advances last.
    pub fn turn(&mut self, ready: &Events, now: Instant) -> io::Result<()> {
        self.skip_suspended_time(now);
        for event in ready {
            self.supervisor.server.mark_readable(event.token());
        }
        self.supervisor.read_server(now, &mut self.engine);
        while let Some(input) = self.mailbox.take()? {
            if matches!(input, Input::TasksEnded) {
                self.slurm.end_forking();
                self.supervisor.tasks_ended(now);
            } else {
                self.engine.handle(now, input);
            }
        }
        self.network.take_answers(now)?;
        for event in ready {
            match event.token() {
                token if self.supervisor.server.owns(token) => {}
                token if self.supervisor.tasks.is_gate(token) => self.release_tasks(now),
                token if self.supervisor.tasks.owns(token) => self.supervisor.tasks.ready(token, now),
                token if self.relay.listener.owns(token) => self.take_deliveries(token, now),
                _ => self.network.ready(event, now),
            }
        }
        self.supervisor.advance(now, &mut self.engine);
        self.relay.listener.expire(now);
        self.run_engine(now)
    }

    fn skip_suspended_time(&mut self, now: Instant) {
        // Slurm does not resume a job that it cancels.
        let is_suspended = !self.supervisor.tasks.have_all_exited() && self.slurm.local().is_suspended();
        if is_suspended || self.is_suspended {
            self.engine.handle(now, Input::Suspended(now - self.last_turn));
        }
        self.is_suspended = is_suspended;
        self.last_turn = now;
    }

    /// Passes messages between the links and the engine until neither has anything left to do.
    fn run_engine(&mut self, now: Instant) -> io::Result<()> {
        loop {
            while let Some(event) = self.network.poll_event(now) {
                if let Some(input) = event.into_input(self.identity.me, &self.engine) {
                    if matches!(input, Input::Message(_, Message::Ping)) {
                        self.supervisor.check_for_stuck_tasks(now, &mut self.engine);
                    }
                    self.engine.handle(now, input);
                }
            }
            if self.engine.next_deadline().is_some_and(|at| at <= now) {
                // Whatever has waited this long may be waiting for libpmix.
                self.supervisor.server.note_activity(now);
                self.engine.handle(now, Input::Tick);
            }
            // srun is asked to stay before the reports go out, and let go only after them.
            let needs_srun = self.engine.needs_srun(self.srun_lingers)
                || self.supervisor.may_warn()
                || self.awaits_spawned_tasks();
            self.ask_srun_to_linger(needs_srun || self.srun_lingers);
            while let Some(output) = self.engine.poll_output() {
                self.carry_out(output, now);
            }
            self.ask_srun_to_linger(needs_srun);
            self.supervisor.server.flush(&self.registry)?;
            if !self.network.advance(now, |step| self.engine.descriptor(step)) {
                return Ok(());
            }
        }
    }

    /// A spawned task may fail before it connects, and so quickly that srun would be gone before the report.
    fn awaits_spawned_tasks(&self) -> bool {
        self.plan.is_some() && self.identity.me.node.0 == 0 && !self.supervisor.server.has_stopped()
    }

    fn ask_srun_to_linger(&mut self, is_needed: bool) {
        if self.srun_lingers != is_needed {
            self.srun_lingers = is_needed;
            self.rpc.tell_srun(LauncherRequest::Linger(is_needed));
        }
    }

    /// A forked task has written to the gate.
    fn release_tasks(&mut self, now: Instant) {
        self.slurm.end_forking();
        if let Some(bindings) = self.supervisor.tasks.read_gate(&self.registry, now) {
            log::debug!("Slurm has forked {}", counted(self.supervisor.tasks.count(), "task"));
            // The server admits no rank until it has these.
            self.supervisor.server.send(Command::Bindings(bindings), now);
            // The engine will introduce the step to its parent. That takes root's ids, which slurmstepd lacks
            // while it forks.
            if let Some(plan) = &self.plan {
                self.engine.handle(
                    now,
                    Input::SpawnedBy { parent: plan.parent_step, it_waits: plan.parent_waits() },
                );
            }
        }
        self.report_start(now);
    }

    /// In a spawned step, tells srun when every task has found its program, or ends the step if one has not.
    fn report_start(&mut self, now: Instant) {
        let Some(plan) = &self.plan else { return };
        let Some(descriptor) = self.engine.descriptor(self.identity.me.step) else { return };
        match self.supervisor.tasks.take_start_result() {
            None => {}
            Some(Ok(())) => {
                self.rpc.report_start(descriptor.namespace.clone(), descriptor.layout.nodes().len() as u32)
            }
            Some(Err((rank, error))) => {
                let program = plan.program_of(rank).cloned().unwrap_or_default();
                let [command, directory] = [program.command, program.directory]
                    .map(|text| one_line(&String::from_utf8_lossy(&text), 500));
                let node = self.engine.node_name(self.identity.me);
                let text = format!("\"{command}\" cannot be run in \"{directory}\" on {node}: {error}");
                self.engine.handle(now, Input::Fault(text));
            }
        }
    }

    fn take_deliveries(&mut self, token: Token, now: Instant) {
        for delivery in self.relay.ready(token, &self.identity, now) {
            match delivery {
                Delivery::Frames(hello, via, frames) => {
                    self.network.links.receive_relayed(&hello, via, frames)
                }
                Delivery::ForOther(node, batch) => {
                    let step = self.identity.me.step;
                    if let Some(name) = self.engine.descriptor(step).and_then(|step| step.layout.name(node)) {
                        self.network.send_detoured(name.into(), step, batch);
                    }
                }
                Delivery::Status(request) => {
                    self.rpc.answer_status(request, self.programs.clone(), || self.engine.status(now))
                }
                Delivery::Inspect(request) => self.engine.handle(now, Input::Inspect(request)),
                Delivery::Introduction(introduction) => {
                    self.engine.handle(now, Input::Introduced(introduction))
                }
            }
        }
    }

    fn carry_out(&mut self, output: Output, now: Instant) {
        let server = &mut self.supervisor.server;
        match output {
            Output::Send(peer, message) => {
                if let Err(error) = self.network.links.send(peer, message) {
                    let (from, to) = (self.engine.node_name(self.identity.me), self.engine.node_name(peer));
                    self.engine.handle(now, Input::Fault(format!("{from} cannot send to {to}: {error}")));
                }
            }
            Output::KeepLink(peer) => self.network.links.keep(peer),
            Output::AllStarted => self.network.links.all_have_started = true,
            Output::DropLink(peer) => self.network.links.forget(peer),
            Output::Answer(ticket, result) => {
                crate::fault::panic_if_asked("answer");
                server.send(Command::Answer(ticket, result), now)
            }
            Output::Command(command) => server.send(command, now),
            Output::Print(report) => {
                for line in report.text.lines() {
                    log::error!("{line}");
                }
            }
            Output::Report(report) => self.rpc.tell_srun(LauncherRequest::Report(report)),
            Output::Record(record) => self.rpc.tell_srun(LauncherRequest::Record(record)),
            Output::Log(ticket, reports) => self.rpc.log(ticket, reports),
            Output::AskTimeLeft(ticket) => self.rpc.ask_time_left(ticket),
            Output::AskTimeLimit => self.rpc.ask_time_limit(),
            Output::Inspected(request, found) => {
                let name = self.engine.node_name(self.identity.me);
                self.rpc.answer_status(request, self.programs.clone(), || (name, found))
            }
            Output::PrintStacks(report) => self.rpc.print_stacks(report),
            Output::Spawn { ticket, rank, plan } => self.rpc.spawn(ticket, rank, plan),
            Output::Introduce { descriptor, known } => self.rpc.introduce(descriptor, known),
            Output::End { report, code, unless_cancelled } => {
                self.rpc.report_end(report, code, unless_cancelled)
            }
            Output::KillStep => self.rpc.kill_step(),
            Output::KillTasks => self.supervisor.tasks.kill_all(),
            Output::AskIfOver => self.rpc.ask_if_over(),
            Output::Finished => self.shutdown.set((), now + SHUTDOWN_TIMEOUT),
        }
    }
}
