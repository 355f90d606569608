//! The part that runs in srun: it makes the step's secret, prints what nodes report, starts what ranks
//! spawn, and keeps the exit code.

use super::connection::{Breach, Connection, Identity};
use super::door::{self, Door, PortRange, fresh_token};
use super::printer::{Printer, diagnose};
use super::spawner::{ParentLine, Spawner};
use super::{Slurm, guarded, herald::framed, random, summary::Summary};
use crate::step::{NodeId, Peer, Secret, StepId, slots};
use crate::wire::handshake::{LAUNCHER, Protocol};
use crate::wire::{self, Bootstrap, LauncherReply, LauncherRequest, SpawnPlan, Spawned};
use mio::{Events, Poll, Token, Waker};
use std::{
    collections::{HashMap, HashSet},
    env, io,
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Instant,
};

/// Above Linux's ephemeral ports, where nothing else is likely to listen.
pub const DEFAULT_NODE_PORTS: RangeInclusive<u16> = 61000..=65535;

pub struct Launcher {
    pub bootstrap: Bootstrap,
    desk: Option<(Bell, JoinHandle<Option<u8>>)>,
}

enum Ring {
    Reply(Token, LauncherReply),
    Stop,
}

/// How other threads reach the desk.
#[derive(Clone)]
struct Bell(mpsc::Sender<Ring>, Arc<Waker>);

impl Bell {
    fn ring(&self, ring: Ring) {
        let _ = self.0.send(ring).map(|()| self.1.wake());
    }
}

/// A port that is free here, since this host may be one of the nodes.
fn pick_port(range: RangeInclusive<u16>) -> io::Result<u16> {
    let pick =
        || io::Result::Ok(range.start() + (u32::from_le_bytes(random()?) as usize % range.len()) as u16);
    (0..16).find_map(|_| pick().ok().filter(|&port| door::listen(port).is_ok())).map_or_else(pick, Ok)
}

/// Slurm 22.05 sets only the second variable under `srun --jobid`.
fn count_slots(job: u32, slurm: &dyn Slurm) -> Option<u32> {
    let names = [slots::VARIABLE.into(), format!("{}_PACK_GROUP_0", slots::VARIABLE)];
    let stated = names.iter().find_map(|name| slots::total(&env::var(name).ok()?));
    stated.or_else(|| Some(slurm.allocation(job)?.iter().map(|node| node.1).sum()))
}

impl Launcher {
    /// For a step that no srun waits for.
    pub fn detached(ports: &PortRange, switches: Vec<String>) -> io::Result<Self> {
        let node_port = pick_port(ports.clone().unwrap_or(DEFAULT_NODE_PORTS))?;
        let bootstrap = Bootstrap {
            secret: Secret(random()?),
            node_port,
            launcher_port: None,
            switches,
            slots: None,
            plan: None,
        };
        Ok(Self { bootstrap, desk: None })
    }

    pub fn start(
        job: u32,
        step: StepId,
        ports: &PortRange,
        switches: Vec<String>,
        slurm: Arc<dyn Slurm>,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        let door = Door::open(poll.registry(), ports.clone().map_or(Ok(0), pick_port)?, ports)?;
        let (parent, plan) = ParentLine::open()?.unzip();
        let bootstrap = Bootstrap {
            launcher_port: Some(door.port()),
            plan,
            slots: count_slots(job, &*slurm),
            ..Self::detached(ports, switches)?.bootstrap
        };
        let protocol = Protocol { wire: wire::VERSION, pmix_major: 0, shape: 0 };
        let (sender, rings) = mpsc::channel();
        let bell = Bell(sender, Arc::new(Waker::new(poll.registry(), fresh_token())?));
        let mut desk = Desk {
            identity: Identity {
                job,
                me: Peer { step, node: LAUNCHER },
                secret: bootstrap.secret,
                protocol,
                port: door.port(),
            },
            door,
            nodes: HashMap::new(),
            printer: Printer::default(),
            summary: Summary::default(),
            exit_code: None,
            bell: bell.clone(),
            slurm,
            spawner: None,
            parent,
            started_nodes: HashSet::new(),
            has_ended: Arc::default(),
        };
        let thread = thread::Builder::new().name("fenceline".into()).spawn(move || {
            if let Err(text) = guarded(|| desk.run(poll, &rings).map_err(|error| error.to_string())).flatten()
            {
                diagnose(&format!("srun cannot hear the nodes' reports: {text}"));
            }
            desk.close()
        })?;
        Ok(Self { bootstrap, desk: Some((bell, thread)) })
    }

    /// Waits for spawned steps. Returns srun's exit code, if a node ended the step or a child failed.
    pub fn finish(self) -> Option<u8> {
        let (bell, thread) = self.desk?;
        bell.ring(Ring::Stop);
        thread.join().ok()?
    }
}

type Order = (Token, SpawnPlan, Instant);

struct Desk {
    identity: Identity,
    door: Door,
    nodes: HashMap<Token, Connection>,
    printer: Printer,
    summary: Summary,
    exit_code: Option<u8>,
    bell: Bell,
    slurm: Arc<dyn Slurm>,
    spawner: Option<(mpsc::Sender<Order>, JoinHandle<Option<u8>>)>,
    /// In a spawned step, until the parent knows whether it has started.
    parent: Option<ParentLine>,
    started_nodes: HashSet<NodeId>,
    has_ended: Arc<AtomicBool>,
}

impl Desk {
    fn run(&mut self, mut poll: Poll, rings: &mpsc::Receiver<Ring>) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            let timeout = self.door.next_deadline().map(|at| at.saturating_duration_since(Instant::now()));
            match poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }
            for token in events.iter().map(|event| event.token()) {
                if !self.door.owns(token) {
                    self.serve(token, None);
                    continue;
                }
                for (token, connection, _) in
                    self.door.ready(poll.registry(), token, &self.identity, Instant::now())
                {
                    self.nodes.insert(token, connection);
                    self.serve(token, None);
                }
            }
            for ring in rings.try_iter() {
                match ring {
                    Ring::Reply(token, reply) => self.serve(token, Some(reply)),
                    Ring::Stop => return Ok(()),
                }
            }
            self.door.sweep(Instant::now());
        }
    }

    fn serve(&mut self, token: Token, late_reply: Option<LauncherReply>) {
        let Some(mut node) = self.nodes.remove(&token) else { return };
        late_reply.inspect(|reply| node.queue(&framed(reply)));
        let mut serve = || -> Result<(), Breach> {
            while node.read_into(&mut [0; 16 << 10])?.is_some() {
                while let Some(frame) = node.next_frame()? {
                    self.handle(token, wire::decode(&frame.body.joined())?)
                        .inspect(|reply| node.queue(&framed(reply)));
                }
            }
            Ok(node.flush()?)
        };
        if serve().is_ok() {
            self.nodes.insert(token, node);
        }
    }

    /// `None` if the reply comes later.
    fn handle(&mut self, token: Token, request: LauncherRequest) -> Option<LauncherReply> {
        match request {
            LauncherRequest::Record(record) => self.summary.add(record),
            LauncherRequest::Report(report) => self.printer.print(&report),
            LauncherRequest::End { report, code } => {
                // A step that never started is its parent's to report.
                let told_parent = self.parent.take().map(|parent| parent.answer(&Err(report.text.clone())));
                self.printer.print_end(told_parent.is_none().then_some(&report));
                self.exit_code.get_or_insert(code);
                self.has_ended.store(true, Ordering::Relaxed);
            }
            LauncherRequest::Started { namespace, node, nodes } => {
                self.started_nodes.insert(node);
                if let Some(parent) = self.parent.take_if(|_| self.started_nodes.len() >= nodes as usize) {
                    parent.answer(&Ok(Spawned { step: self.identity.me.step, namespace }));
                }
            }
            LauncherRequest::Spawn(plan) => {
                let refused = self.order((token, plan, Instant::now())).err();
                return refused.map(|error| LauncherReply::Spawned(Err(error.to_string())));
            }
        }
        Some(LauncherReply::Done)
    }

    /// One thread starts the children, one after the other, so each sees the slots that the last took.
    fn order(&mut self, order: Order) -> io::Result<()> {
        if self.spawner.is_none() {
            let (sender, orders) = mpsc::channel::<Order>();
            let (mut spawner, bell) = (
                Spawner::new(self.identity.job, self.slurm.clone(), self.has_ended.clone()),
                self.bell.clone(),
            );
            let thread = thread::Builder::new().name("fenceline-spawn".into()).spawn(move || {
                for (token, plan, asked_at) in orders {
                    bell.ring(Ring::Reply(
                        token,
                        LauncherReply::Spawned(guarded(|| spawner.spawn(&plan, asked_at)).flatten()),
                    ));
                }
                spawner.finish()
            })?;
            self.spawner = Some((sender, thread));
        }
        self.spawner
            .as_ref()
            .and_then(|(orders, _)| orders.send(order).ok())
            .ok_or(io::ErrorKind::BrokenPipe.into())
    }

    fn close(self) -> Option<u8> {
        self.has_ended.store(true, Ordering::Relaxed);
        let Self { door, nodes, summary, spawner, exit_code, .. } = self;
        drop((door, nodes));
        summary.lines().iter().for_each(|line| diagnose(line));
        let childrens_code = spawner.and_then(|(orders, thread)| {
            drop(orders);
            thread.join().ok()?
        });
        // A step that ends with a connected one has only the general code, and a child may know better.
        exit_code.filter(|&code| code != 1).or(childrens_code).or(exit_code)
    }
}
