//! The event loop: the one thread that owns the engine.

use super::door::{Door, PortRange, fresh_token};
use super::links::{Links, News};
use super::relay::{self, Relay};
use super::{
    Event, Gate, Herald, Identity, Mailbox, Owner, Pmix, Slurm, guarded, lane::Lane, link::Contact,
    tasks::Tasks,
};
use crate::engine::{self, Delivery, Engine, Input, Output};
use crate::step::Peer;
use crate::wire::{self, LauncherRequest, Report, StatusRequest, handshake::Dialect};
use mio::{Events, Poll, Waker};
use std::{
    collections::VecDeque,
    io::{self, Write},
    net::{SocketAddr, TcpStream, ToSocketAddrs},
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// How long a finished node tries to get its last messages out.
const LAST_WORDS: Duration = Duration::from_secs(5);
const STATUS_TIME: Duration = Duration::from_secs(2);
/// Reports that wait for a slow launcher, and answers to `fenceline status`; further ones are dropped.
const MOST_QUEUED: usize = 4096;

pub struct NodeConfig {
    pub engine: engine::Config,
    pub identity: Identity,
    pub launcher: Option<SocketAddr>,
    pub owner: Owner,
    pub spool: PathBuf,
    pub ports: PortRange,
    pub slurm: Arc<dyn Slurm>,
}

pub struct Node {
    identity: Identity,
    engine: Engine,
    poll: Poll,
    mailbox: Mailbox,
    events: mpsc::Receiver<Event>,
    links: Links,
    relay: Relay,
    tasks: Tasks,
    slurm: Arc<dyn Slurm>,
    herald: Arc<Mutex<Herald>>,
    reports: Lane,
    controller: Lane,
    status_replies: Lane,
    /// Inputs that wait until it is clear which ranks are still there.
    held: VecDeque<Input>,
    leave_by: Option<Instant>,
}

/// The loop's thread.
pub struct Running {
    mailbox: Mailbox,
    thread: JoinHandle<()>,
}

impl Running {
    /// Returns when no peer needs this node any more.
    pub fn finish(self) {
        self.mailbox.input(Input::TasksEnded);
        let _ = self.thread.join();
    }
}

impl Node {
    /// Makes every file and socket, while slurmstepd still has root's ids.
    pub fn new(config: NodeConfig) -> io::Result<(Self, Gate)> {
        let NodeConfig { engine, mut identity, launcher, owner, spool, ports, slurm } = config;
        let poll = Poll::new()?;
        let registry = poll.registry();
        let (mailbox, events) = Mailbox::new(Waker::new(registry, fresh_token())?);
        let door = engine
            .settings
            .direct_links
            .then(|| Door::open(registry, engine.card.port, &ports))
            .transpose()?;
        identity.port = door.as_ref().map_or(0, Door::port);
        let socket = spool.join(relay::socket_name(identity.job, identity.me.step));
        let explain = |error| io::Error::other(format!("cannot listen on {}: {error}", socket.display()));
        let (tasks, gate) = Tasks::new(registry, engine.card.layout.ranks_on(engine.node), slurm.clone())?;
        let node = Self {
            identity,
            relay: Relay::open(registry, &socket, &owner).map_err(explain)?,
            links: Links::new(identity, registry.try_clone()?, door, slurm.clone(), &mailbox),
            engine: Engine::new(engine, Instant::now()),
            herald: Arc::new(Mutex::new(Herald::new(identity, launcher))),
            reports: Lane::new("fenceline-report", 1, &mailbox),
            controller: Lane::new("fenceline-slurm", 2, &mailbox),
            status_replies: Lane::new("fenceline-status", 1, &mailbox),
            held: VecDeque::new(),
            leave_by: None,
            poll,
            mailbox,
            events,
            tasks,
            slurm,
        };
        Ok((node, gate))
    }

    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    pub fn start(mut self, mut pmix: impl Pmix + 'static) -> io::Result<Running> {
        let mailbox = self.mailbox.clone();
        let thread = thread::Builder::new().name("fenceline".into()).spawn(move || {
            if let Err(text) = guarded(|| self.run(&mut pmix).map_err(|error| error.to_string())).flatten() {
                self.fail_without_engine(&text);
            }
            let deadline = Instant::now() + LAST_WORDS;
            self.links.wait_for_slurm(deadline);
            self.reports.wait_until_idle(deadline);
            self.controller.wait_until_idle(deadline);
        })?;
        Ok(Running { mailbox, thread })
    }

    fn fail_without_engine(&mut self, cause: &str) {
        let text = format!("{} cannot go on: {cause}", self.engine.node_name(self.identity.me));
        let request = LauncherRequest::End { report: Report::once(&text), code: 1 };
        if self.herald.lock().unwrap_or_else(PoisonError::into_inner).call(&request).is_none() {
            log::error!("{text}");
        }
        self.slurm.kill_step();
        self.tasks.kill_all();
    }

    fn run(&mut self, pmix: &mut impl Pmix) -> io::Result<()> {
        let mut ready = Events::with_capacity(256);
        loop {
            let now = Instant::now();
            self.turn(&ready, now, pmix)?;
            if self.leave_by.is_some_and(|at| at <= now || self.links.is_flushed()) {
                return Ok(());
            }
            let deadlines = [
                self.engine.next_deadline(),
                self.links.next_deadline(),
                self.relay.next_deadline(),
                self.tasks.next_deadline(),
                self.leave_by,
            ];
            let timeout =
                deadlines.into_iter().flatten().min().map(|at| at.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut ready, timeout) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => ready.clear(),
                result => result?,
            }
        }
    }

    /// The order matters: libpmix's word on a rank, then its exit, and only then new upcalls.
    fn turn(&mut self, ready: &Events, now: Instant, pmix: &mut impl Pmix) -> io::Result<()> {
        while let Ok(event) = self.events.try_recv() {
            match event {
                Event::Input(Input::Rank(rank, event)) => self.tasks.note(rank, event, now),
                Event::Input(input @ (Input::Request(..) | Input::TasksEnded)) => {
                    if matches!(input, Input::TasksEnded) {
                        self.tasks.all_ended(now);
                    }
                    if matches!(&input, Input::Request(_, engine::Request::Collective(call)) if call.incomplete)
                    {
                        self.tasks.expect_loss(now);
                    }
                    self.held.push_back(input);
                }
                Event::Input(input) => self.engine.handle(now, input),
                Event::Resolved(peer, ip) => self.links.resolved(peer, ip, now),
                Event::Relayed(peer, result) => self.links.relayed(peer, result, now),
                Event::Panicked(text) => return Err(io::Error::other(text)),
            }
        }
        for event in ready {
            let token = event.token();
            if self.tasks.is_gate(token) {
                self.tasks.knocked(self.poll.registry(), now, |cpus| pmix.set_bindings(cpus));
            } else if self.relay.owns(token) {
                self.take_deliveries(token, now);
            } else if !self.links.ready(event, now) {
                self.tasks.ready(token, now);
            }
        }
        if self.tasks.next_deadline().is_some_and(|at| at <= now) {
            self.tasks.look(now);
        }
        for (rank, event) in self.tasks.events.drain(..) {
            crate::fault::panic_if_asked("loop");
            self.engine.handle(now, Input::Rank(rank, event));
        }
        while let Some(input) = self.held.pop_front_if(|_| self.tasks.is_settled()) {
            self.engine.handle(now, input);
        }
        self.relay.sweep(now);
        loop {
            for news in std::mem::take(&mut self.links.news) {
                let input = self.interpret(news);
                self.engine.handle(now, input);
            }
            if self.engine.next_deadline().is_some_and(|at| at <= now) {
                self.engine.handle(now, Input::Tick);
            }
            while let Some(output) = self.engine.poll_output() {
                self.carry_out(output, now, pmix);
            }
            self.links.service(now, |peer| contact(&self.engine, peer));
            if self.links.news.is_empty() {
                return Ok(());
            }
        }
    }

    fn take_deliveries(&mut self, token: mio::Token, now: Instant) {
        for delivery in self.relay.ready(self.poll.registry(), token, &self.identity, now) {
            match delivery {
                relay::Delivery::Frames(hello, frames) => self.links.accept_relayed(&hello, frames),
                relay::Delivery::Status(request) if self.status_replies.backlog() < MOST_QUEUED => {
                    let reply = wire::encode(&(wire::VERSION, self.engine.status(now)));
                    self.status_replies.run(move |_| drop(send_status(&request, &reply)));
                }
                relay::Delivery::Status(_) => {}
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
                difference(self.identity.dialect, theirs)
            )),
        }
    }

    fn carry_out(&mut self, output: Output, now: Instant, pmix: &mut impl Pmix) {
        let slurm = self.slurm.clone();
        match output {
            Output::Send(peer, message) => {
                if let Err(error) = self.links.send(peer, message) {
                    let text = format!(
                        "{} cannot send to {}: {error}",
                        self.engine.node_name(self.identity.me),
                        self.engine.node_name(peer)
                    );
                    self.engine.handle(now, Input::Fault(text));
                }
            }
            Output::Answer(ticket, result) => pmix.answer(ticket, result),
            Output::ReadLocal { id, rank, last_chance } => pmix.read_local(id, rank, last_chance),
            Output::Hold(peer) => self.links.hold(peer),
            Output::Forget(peer) => self.links.forget(peer),
            Output::Print(report) => log::error!("{}", report.text),
            Output::Say(_) | Output::Record(_) if self.reports.backlog() >= MOST_QUEUED => {}
            Output::Record(record) => self.tell_launcher(move |call, _| {
                call(LauncherRequest::Record(record));
            }),
            Output::Say(report) => self.tell_launcher(move |call, mailbox| {
                if !call(LauncherRequest::Say(report.clone())) {
                    mailbox.input(Input::Unheard(report));
                }
            }),
            Output::End { report, code, unless_cancelled } => self.tell_launcher(move |call, mailbox| {
                let delivery = if unless_cancelled && is_over_promptly(slurm) {
                    Delivery::Cancelled
                } else {
                    log::info!("{}", report.text);
                    if call(LauncherRequest::End { report, code }) {
                        Delivery::Printed
                    } else {
                        Delivery::Unheard
                    }
                };
                mailbox.input(Input::EndReported(delivery));
            }),
            Output::KillStep => self.controller.run(move |_| slurm.kill_step()),
            Output::KillTasks => self.tasks.kill_all(),
            Output::AskIfOver if self.controller.backlog() > 0 => {}
            Output::AskIfOver => self.controller.run(move |mailbox| {
                if slurm.step_is_over() {
                    mailbox.input(Input::StepOver);
                }
            }),
            Output::Finished => self.leave_by = Some(now + LAST_WORDS),
        }
    }

    fn tell_launcher(
        &mut self,
        errand: impl FnOnce(&mut dyn FnMut(LauncherRequest) -> bool, &Mailbox) + Send + 'static,
    ) {
        let herald = self.herald.clone();
        self.reports.run(move |mailbox| {
            let mut herald = herald.lock().unwrap_or_else(PoisonError::into_inner);
            errand(&mut |request| herald.call(&request).is_some(), mailbox);
        });
    }
}

/// A slow controller must not delay the report of a lost rank.
fn is_over_promptly(slurm: Arc<dyn Slurm>) -> bool {
    let (sender, receiver) = mpsc::channel();
    let _ = thread::Builder::new().spawn(move || sender.send(slurm.step_is_over()));
    receiver.recv_timeout(Duration::from_millis(500)).unwrap_or(false)
}

fn contact(engine: &Engine, peer: Peer) -> Option<Contact> {
    let card = engine.card(peer.step)?;
    Some(Contact { name: card.layout.name(peer.node)?.into(), secret: card.secret, port: card.port })
}

fn difference(ours: Dialect, theirs: Dialect) -> String {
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

fn send_status(request: &StatusRequest, reply: &[u8]) -> io::Result<()> {
    let mut addresses = (request.host.as_str(), request.port).to_socket_addrs()?;
    let connected = addresses.find_map(|address| TcpStream::connect_timeout(&address, STATUS_TIME).ok());
    let mut stream = connected.ok_or(io::ErrorKind::NotConnected)?;
    stream.set_write_timeout(Some(STATUS_TIME))?;
    stream.write_all(&[&request.token[..], reply].concat())
}
