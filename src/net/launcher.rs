//! The part that runs in srun: it makes the step's secret, prints what nodes report, and keeps the
//! exit code.

use super::connection::{Breach, Connection, Identity};
use super::door::{self, Door, PortRange, fresh_token};
use super::{guarded, herald::framed, random, summary::Summary};
use crate::step::{Peer, Secret, StepId, text::one_line};
use crate::wire::handshake::{Dialect, LAUNCHER};
use crate::wire::{self, Invitation, LauncherReply, LauncherRequest, Report, Stream};
use mio::{Events, Poll, Token, Waker};
use std::{
    collections::{HashMap, HashSet},
    io::{self, Write},
    ops::RangeInclusive,
    thread::{self, JoinHandle},
    time::Instant,
};

/// Above Linux's ephemeral ports, where nothing else is likely to listen.
const DEFAULT_NODE_PORTS: RangeInclusive<u16> = 61000..=65535;
const MOST_DIAGNOSES: usize = 100;
const MOST_TOPICS: usize = 1 << 16;
const LONGEST_DIAGNOSIS: usize = 4000;

pub struct Launcher {
    pub invitation: Invitation,
    listener: Option<(Waker, JoinHandle<Option<u8>>)>,
}

impl Launcher {
    /// For a step that no srun waits for.
    pub fn detached(ports: &PortRange, switches: Vec<String>) -> io::Result<Self> {
        let range = ports.clone().unwrap_or(DEFAULT_NODE_PORTS);
        let pick =
            || io::Result::Ok(range.start() + (u32::from_le_bytes(random()?) as usize % range.len()) as u16);
        // This host may be one of the nodes.
        let node_port = (0..16)
            .find_map(|_| pick().ok().filter(|&port| door::listen(port).is_ok()))
            .map_or_else(pick, Ok)?;
        let invitation = Invitation { secret: Secret(random()?), node_port, launcher_port: None, switches };
        Ok(Self { invitation, listener: None })
    }

    pub fn start(job: u32, step: StepId, ports: &PortRange, switches: Vec<String>) -> io::Result<Self> {
        let poll = Poll::new()?;
        let first_try = ports.as_ref().map(|_| Self::detached(ports, Vec::new())).transpose()?;
        let door = Door::open(
            poll.registry(),
            first_try.map_or(0, |launcher| launcher.invitation.node_port),
            ports,
        )?;
        let mut invitation = Self::detached(ports, switches)?.invitation;
        invitation.launcher_port = Some(door.port());
        let dialect = Dialect { wire: wire::VERSION, pmix_major: 0, shape: 0 };
        let identity = Identity {
            job,
            me: Peer { step, node: LAUNCHER },
            secret: invitation.secret,
            dialect,
            port: door.port(),
        };
        let stop = fresh_token();
        let waker = Waker::new(poll.registry(), stop)?;
        let mut desk = Desk { identity, door, nodes: HashMap::new(), printer: Printer::default() };
        let thread = thread::Builder::new().name("fenceline".into()).spawn(move || {
            if let Err(text) = guarded(|| desk.run(poll, stop).map_err(|error| error.to_string())).flatten() {
                diagnose(&format!("srun cannot hear the nodes' reports: {text}"));
            }
            desk.printer.summary.lines().iter().for_each(|line| diagnose(line));
            desk.printer.exit_code
        })?;
        Ok(Self { invitation, listener: Some((waker, thread)) })
    }

    /// The code that srun is to exit with, if a node ended the step.
    pub fn finish(self) -> Option<u8> {
        let (waker, thread) = self.listener?;
        waker.wake().ok()?;
        thread.join().ok()?
    }
}

struct Desk {
    identity: Identity,
    door: Door,
    nodes: HashMap<Token, Connection>,
    printer: Printer,
}

impl Desk {
    fn run(&mut self, mut poll: Poll, stop: Token) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            let timeout = self.door.next_deadline().map(|at| at.saturating_duration_since(Instant::now()));
            match poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }
            for token in events.iter().map(|event| event.token()) {
                if !self.door.owns(token) {
                    self.serve(token);
                    continue;
                }
                for (token, connection, _) in
                    self.door.ready(poll.registry(), token, &self.identity, Instant::now())
                {
                    self.nodes.insert(token, connection);
                    self.serve(token);
                }
            }
            if events.iter().any(|event| event.token() == stop) {
                return Ok(());
            }
            self.door.sweep(Instant::now());
        }
    }

    fn serve(&mut self, token: Token) {
        let Some(node) = self.nodes.get_mut(&token) else { return };
        let mut serve = || -> Result<(), Breach> {
            while node.read_into(&mut [0; 16 << 10])? > 0 {
                while let Some(frame) = node.next_frame()? {
                    self.printer.handle(wire::decode(&frame.body.joined())?);
                    node.queue(&framed(&LauncherReply::Done));
                }
            }
            Ok(node.flush()?)
        };
        if serve().is_err() {
            self.nodes.remove(&token);
        }
    }
}

#[derive(Default)]
struct Printer {
    topics: HashSet<String>,
    diagnoses: usize,
    exit_code: Option<u8>,
    summary: Summary,
}

impl Printer {
    fn handle(&mut self, request: LauncherRequest) {
        match request {
            LauncherRequest::Record(record) => self.summary.add(record),
            // What follows the first cause is its consequence.
            LauncherRequest::End { .. } if self.exit_code.is_some() => {}
            LauncherRequest::End { report, code } => {
                self.diagnoses = 0;
                self.print(&report);
                self.exit_code = Some(code);
            }
            LauncherRequest::Say(report) => self.print(&report),
        }
    }

    fn print(&mut self, report: &Report) {
        if let Some(topic) = &report.topic {
            if self.topics.contains(topic) {
                return;
            } else if self.topics.len() < MOST_TOPICS {
                self.topics.insert(topic.clone());
            }
        }
        // A closed terminal is not the step's failure.
        match report.stream {
            Stream::Stdout => {
                drop(io::stdout().write_all(report.text.as_bytes()).and_then(|()| io::stdout().flush()))
            }
            Stream::Stderr => drop(io::stderr().write_all(report.text.as_bytes())),
            Stream::Diagnosis if self.exit_code.is_some() || self.diagnoses > MOST_DIAGNOSES => {}
            Stream::Diagnosis => {
                self.diagnoses += 1;
                diagnose(if self.diagnoses > MOST_DIAGNOSES {
                    "further warnings are not shown"
                } else {
                    &report.text
                });
            }
        }
    }
}

/// One write, so that the line is not torn by the tasks' output.
fn diagnose(text: &str) {
    let _ = io::stderr().write_all(format!("fenceline: {}\n", one_line(text, LONGEST_DIAGNOSIS)).as_bytes());
}
