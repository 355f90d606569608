//! One turn of the event loop: what has happened goes to the engine, and its outputs are carried out.

mod supervision;

use super::patient_slurm::PatientSlurm;
use super::server::Server;
use super::{Gate, Programs, couriers::Couriers, tasks::Tasks};
use crate::engine::{self, Engine, Input, Output};
use crate::net::links::{Contact, Links, News};
use crate::net::relay::{self, Relay};
use crate::net::{Door, Event, Identity, Mailbox, PortRange, Slurm, Tray, fresh_token};
use crate::step::{Peer, text::one_line};
use crate::wire::{LauncherRequest, Report, SpawnPlan, handshake::Protocol};
use fenceline_common::channel::Command;
use mio::{Events, Registry, Token, Waker};
use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

/// How long a finished node tries to get its last messages out.
const LAST_WORDS: Duration = Duration::from_secs(5);

pub struct NodeConfig {
    pub engine: engine::Config,
    pub identity: Identity,
    pub launcher: Option<SocketAddr>,
    pub programs: Arc<Programs>,
    /// Slurm then takes the end of a child that it does not know for an error.
    pub waits_for_children: bool,
    pub spool: PathBuf,
    pub ports: PortRange,
    pub slurm: Arc<dyn Slurm>,
    /// If the step was spawned.
    pub plan: Option<Arc<SpawnPlan>>,
}

pub struct Node {
    identity: Identity,
    engine: Engine,
    registry: Registry,
    pub server: Server,
    /// When the server is stopped at the latest, once all tasks have exited.
    stop_server_by: Option<Instant>,
    /// For the replies to `fenceline status`.
    programs: Option<Arc<Programs>>,
    mailbox: Mailbox,
    events: Arc<Tray>,
    links: Links,
    relay: Relay,
    tasks: Tasks,
    couriers: Couriers,
    slurm: Arc<PatientSlurm>,
    plan: Option<Arc<SpawnPlan>>,
    /// Inputs that wait until it is clear which ranks are still there.
    held: VecDeque<Input>,
    leave_by: Option<Instant>,
}

impl Node {
    /// Makes every file and socket, while slurmstepd still has root's ids.
    pub fn new(config: NodeConfig, server: Server, registry: &Registry) -> io::Result<(Self, Gate)> {
        let NodeConfig {
            engine,
            mut identity,
            launcher,
            programs,
            waits_for_children,
            spool,
            ports,
            slurm,
            plan,
        } = config;
        let slurm = PatientSlurm::new(slurm);
        server.register(registry)?;
        let (mailbox, events) = Mailbox::new(Waker::new(registry, fresh_token())?);
        let door = engine
            .settings
            .direct_links
            .then(|| Door::open(registry, engine.descriptor.port, &ports))
            .transpose()?;
        identity.port = door.as_ref().map_or(0, Door::port);
        let socket = spool.join(relay::socket_name(identity.job, identity.me.step));
        let explain = |error| io::Error::other(format!("cannot listen on {}: {error}", socket.display()));
        let (tasks, gate) = Tasks::new(
            registry,
            engine.descriptor.layout.ranks_on(engine.node),
            slurm.clone(),
            waits_for_children,
        )?;
        let node = Self {
            identity,
            relay: Relay::open(registry, &socket, &programs.owner).map_err(explain)?,
            links: Links::new(identity, registry.try_clone()?, door, slurm.clone(), &mailbox),
            engine: Engine::new(engine, Instant::now()),
            couriers: Couriers::new(identity, launcher, slurm.clone(), &mailbox),
            slurm,
            plan,
            held: VecDeque::new(),
            leave_by: None,
            registry: registry.try_clone()?,
            server,
            stop_server_by: None,
            programs: (!waits_for_children).then_some(programs),
            mailbox,
            events,
            tasks,
        };
        Ok((node, gate))
    }

    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    pub(super) fn socket(&self) -> &Path {
        self.relay.path()
    }

    pub(super) fn is_done(&self, now: Instant) -> bool {
        self.leave_by.is_some_and(|at| at <= now || self.links.is_flushed())
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.engine.next_deadline(),
            self.links.next_deadline(),
            self.relay.next_deadline(),
            self.tasks.next_deadline(),
            self.server.next_deadline(),
            self.stop_server_by,
            self.leave_by,
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Ends the step if the loop has failed, and waits for the last messages. It blocks.
    pub(super) fn close(mut self, failure: Option<String>) {
        self.slurm.release();
        if let Some(text) = failure {
            self.couriers
                .end_step_now(&format!("{} cannot go on: {text}", self.engine.node_name(self.identity.me)));
            self.tasks.kill_all();
        }
        self.server.stop();
        let deadline = Instant::now() + LAST_WORDS;
        self.links.wait_for_slurm(deadline);
        self.couriers.wait_until_idle(deadline);
    }

    /// The order matters: libpmix's word on a rank, then its exit, and only then new upcalls.
    pub(super) fn turn(&mut self, ready: &Events, now: Instant) -> io::Result<()> {
        ready.iter().for_each(|event| self.server.mark_readable(event.token()));
        self.server.read(now);
        self.hear_server(now);
        while let Some(event) = self.events.take() {
            match event {
                Event::Input(Input::TasksEnded) => {
                    self.slurm.release();
                    self.tasks.all_ended(now);
                    self.held.push_back(Input::TasksEnded);
                }
                Event::Input(input) => self.engine.handle(now, input),
                Event::Resolved(peer, ip) => self.links.resolved(peer, ip, now),
                Event::Relayed(peer, result) => self.links.relayed(peer, result, now),
                Event::Panicked(text) => return Err(io::Error::other(text)),
            }
        }
        for event in ready {
            match event.token() {
                token if self.server.owns(token) => {}
                token if self.tasks.is_gate(token) => self.let_tasks_start(now),
                token if self.tasks.owns(token) => self.tasks.ready(token, now),
                token if self.relay.owns(token) => self.take_deliveries(token, now),
                _ => self.links.ready(event, now),
            }
        }
        if self.tasks.next_deadline().is_some_and(|at| at <= now) {
            self.tasks.look(now);
        }
        self.watch_server(now);
        self.pass_on_rank_events(now);
        while let Some(input) = self.held.pop_front_if(|_| self.tasks.is_settled()) {
            self.engine.handle(now, input);
        }
        self.relay.sweep(now);
        loop {
            while let Some(news) = self.links.news.pop_front() {
                let input = self.interpret(news);
                self.engine.handle(now, input);
            }
            if self.engine.next_deadline().is_some_and(|at| at <= now) {
                // Whatever has waited this long may be waiting for libpmix.
                self.server.note_cause(now);
                self.engine.handle(now, Input::Tick);
            }
            while let Some(output) = self.engine.poll_output() {
                self.carry_out(output, now);
            }
            self.server.flush(&self.registry)?;
            self.links.service(now, |peer| contact(&self.engine, peer));
            if self.links.news.is_empty() {
                return Ok(());
            }
        }
    }

    fn let_tasks_start(&mut self, now: Instant) {
        self.slurm.release();
        self.tasks.knocked(&self.registry, now, |cpus| {
            self.server.send(Command::Bindings(cpus.to_vec()), now);
            // Not before: while Slurm forks, this process has the user's ids, and could not introduce itself.
            if let Some(plan) = &self.plan {
                self.engine.handle(now, Input::SpawnedBy(plan.parent_step));
                if plan.parent_waits() {
                    self.engine.handle(now, Input::ParentWaits);
                }
            }
        });
        self.report_start(now);
    }

    fn pass_on_rank_events(&mut self, now: Instant) {
        for (rank, event) in self.tasks.events.drain(..) {
            crate::fault::panic_if_asked("loop");
            self.engine.handle(now, Input::Rank(rank, event));
        }
    }

    fn take_deliveries(&mut self, token: Token, now: Instant) {
        for delivery in self.relay.ready(&self.registry, token, &self.identity, now) {
            match delivery {
                relay::Delivery::Frames(hello, frames) => self.links.accept_relayed(&hello, frames),
                relay::Delivery::Status(request) => {
                    self.couriers.answer_status(request, self.programs.clone(), || self.engine.status(now))
                }
                relay::Delivery::Introduction(introduction) => {
                    self.engine.handle(now, Input::Introduced(introduction))
                }
            }
        }
    }

    fn interpret(&self, news: News) -> Input {
        let name = |peer| self.engine.node_name(peer);
        let me = self.identity.me;
        match news {
            News::Message(peer, message) => Input::Message(peer, message),
            News::Up(peer) => Input::PeerUp(peer),
            News::Gone(peer) => Input::PeerGone(peer),
            News::Broken(peer, error) => Input::Fault(format!("{} sent {error} to {}", name(peer), name(me))),
            News::Blocked(peer, place) => {
                let text = format!(
                    "{} cannot connect to {}{place}; traffic goes through Slurm, which is slower",
                    name(me),
                    name(peer)
                );
                Input::Warning(Report::on("blocked links", text))
            }
            News::Incompatible(peer, theirs) => Input::Fault(format!(
                "{} refuses {}: {}",
                name(me),
                name(peer),
                difference(self.identity.protocol, theirs)
            )),
        }
    }

    fn carry_out(&mut self, output: Output, now: Instant) {
        let mut refused = None;
        match output {
            Output::Send(peer, message) => {
                if let Err(error) = self.links.send(peer, message) {
                    let (from, to) = (self.engine.node_name(self.identity.me), self.engine.node_name(peer));
                    self.engine.handle(now, Input::Fault(format!("{from} cannot send to {to}: {error}")));
                }
            }
            Output::KeepLink(peer) => self.links.hold(peer),
            Output::DropLink(peer) => self.links.forget(peer),
            Output::Answer(ticket, result) => {
                crate::fault::panic_if_asked("answer");
                self.server.send(Command::Answer(ticket, result), now)
            }
            Output::ReadLocal { id, rank, last_chance } => {
                self.server.send(Command::ReadLocal { id, rank, last_chance }, now)
            }
            Output::Describe(descriptor) => self.server.send(Command::Describe((&*descriptor).into()), now),
            Output::Undescribe(descriptor) => {
                self.server.send(Command::Forget(descriptor.id, descriptor.namespace.clone()), now)
            }
            Output::Raise(event) => self.server.send(Command::Raise(event), now),
            Output::Lost(descriptor, ranks) => {
                self.server.send(Command::Lost(descriptor.namespace.clone(), ranks), now)
            }
            Output::Print(report) => report.text.lines().for_each(|line| log::error!("{line}")),
            Output::Report(report) => self.couriers.tell(LauncherRequest::Report(report)),
            Output::Record(record) => self.couriers.tell(LauncherRequest::Record(record)),
            Output::Log(ticket, reports) => {
                refused = self.couriers.log(ticket, reports).err().zip(Some(ticket))
            }
            Output::AskTimeLeft(ticket) => {
                refused = self.couriers.ask_time_left(ticket).err().zip(Some(ticket))
            }
            Output::Spawn { ticket, rank, plan } => {
                refused = self.couriers.spawn(ticket, rank, plan).err().zip(Some(ticket))
            }
            Output::Introduce { descriptor, known } => self.couriers.introduce(descriptor, known),
            Output::End { report, code, unless_cancelled } => {
                self.couriers.report_end(report, code, unless_cancelled)
            }
            Output::KillStep => self.couriers.kill_step(),
            Output::KillTasks => self.tasks.kill_all(),
            Output::AskIfOver => self.couriers.ask_if_over(),
            Output::Finished => self.leave_by = Some(now + LAST_WORDS),
        }
        if let Some((failure, ticket)) = refused {
            self.engine.handle(now, Input::Served(ticket, Err(failure)));
        }
    }

    /// A spawn succeeds only when every task has found its program.
    fn report_start(&mut self, now: Instant) {
        let Some((start, plan)) = self.tasks.take_start().zip(self.plan.as_ref()) else { return };
        let Some(descriptor) = self.engine.descriptor(self.identity.me.step) else { return };
        let Err((rank, error)) = start else {
            let (namespace, nodes) = (descriptor.namespace.clone(), descriptor.layout.nodes().len() as u32);
            return self.couriers.report_start(namespace, nodes);
        };
        let program = plan.program_of(rank).cloned().unwrap_or_default();
        let [command, directory] =
            [program.command, program.directory].map(|text| one_line(&String::from_utf8_lossy(&text), 500));
        let node = self.engine.node_name(self.identity.me);
        self.engine.handle(
            now,
            Input::Fault(format!("\"{command}\" cannot be run in \"{directory}\" on {node}: {error}")),
        );
    }
}

fn contact(engine: &Engine, peer: Peer) -> Option<Contact> {
    let descriptor = engine.descriptor(peer.step)?;
    Some(Contact {
        name: descriptor.layout.name(peer.node)?.into(),
        secret: descriptor.secret,
        port: descriptor.port,
    })
}

fn difference(ours: Protocol, theirs: Protocol) -> String {
    if ours.wire != theirs.wire {
        format!(
            "it speaks Fenceline's wire version {}, not {}; install one release on all nodes",
            theirs.wire, ours.wire
        )
    } else if ours.pmix_major != theirs.pmix_major {
        format!(
            "it has libpmix {}, not {}; install one major version on all nodes",
            theirs.pmix_major, ours.pmix_major
        )
    } else {
        "its tree width, hierarchy or ring order differs; give all nodes the same settings".into()
    }
}
