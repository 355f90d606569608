//! Supervises this node's `fenceline-server`, which is trusted no more than the job's owner.

mod admission;
mod channel;
mod launch;
mod output;
mod threads;
mod watchdog;

pub use admission::{Admission, Violation};
pub use launch::ServerConfig;

use super::{programs::Process, tasks::Tasks};
use crate::step::Exit;
use channel::{Channel, Received};
use fenceline_common::Version;
use fenceline_common::channel::{Command, KnownBug, Notice};
use mio::{Interest, Registry, Token, unix::SourceFd};
use output::Output;
use std::{
    collections::VecDeque,
    fs::File,
    io::{self, PipeReader, Read},
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};
use watchdog::{Finding, Sample, Task, Watchdog};

/// Places in `tokens` and `readable`.
const CHANNEL: usize = 0;
const OUTPUT: usize = 1;
const CRASH_PIPE: usize = 2;
/// A flood must not hold the loop.
const READS_IN_A_TURN: usize = 1024;
/// A crashed server keeps its ranks' sockets open for longer, so a rank that dies by then is not its victim.
const TIME_FOR_CAUSE: Duration = Duration::from_millis(300);

pub enum Event {
    Notice(Notice),
    /// The server is of no more use, and this line says why.
    Failed(Failure, String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Killed,
    Crashed,
    Other,
}

enum State {
    Running,
    /// With the line, and when it is due.
    Crashed(String, Instant),
    /// It is not listened to any more, and is left alive for its ranks to be killed in peace.
    Failed,
    Stopped,
}

pub struct Server {
    process: Process,
    /// Taking a network namespace apart costs a millisecond of CPU, which this puts off until the step is over.
    _network: Option<File>,
    channel: Channel,
    output: Output,
    crash_pipe: PipeReader,
    tokens: [Token; 3],
    readable: [bool; 3],
    awaits_room: bool,
    admission: Admission,
    watchdog: Watchdog,
    state: State,
    node: String,
    version: Option<Version>,
    libpmix_thread: i32,
    remedy_for_crash: Option<String>,
    remedy_for_spin: Option<String>,
    warning_on_error: Option<String>,
    pub events: VecDeque<Event>,
}

impl Server {
    fn name(&self) -> String {
        let version = self.version.map(|version| format!(" (libpmix {version})")).unwrap_or_default();
        format!("the PMIx server on {}{version}", self.node)
    }

    pub fn owns(&self, token: Token) -> bool {
        self.tokens.contains(&token)
    }

    pub fn mark_readable(&mut self, token: Token) {
        if let Some(place) = self.tokens.iter().position(|&own| own == token) {
            self.readable[place] = true;
        }
    }

    pub fn is_behind(&self) -> bool {
        self.watchdog.is_behind()
    }

    pub fn has_stopped(&self) -> bool {
        matches!(self.state, State::Stopped)
    }

    /// Somebody waits for this node, so libpmix is probed soon.
    pub fn note_cause(&mut self, now: Instant) {
        self.watchdog.note_cause(now);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        match self.state {
            _ if !self.events.is_empty() => Some(Instant::now()),
            State::Running if self.readable.contains(&true) => Some(Instant::now()),
            State::Running => self.watchdog.next_deadline(),
            State::Crashed(_, due) => Some(due),
            State::Failed | State::Stopped => None,
        }
    }

    pub fn send(&mut self, command: Command, now: Instant) {
        if !matches!(self.state, State::Running) {
            return;
        }
        if let Command::Answer(ticket, _) = command {
            self.admission.answered(ticket);
        }
        if !matches!(command, Command::Probe { .. }) {
            self.watchdog.note_cause(now);
        }
        if let Err(error) = self.channel.queue(command) {
            self.fail(Failure::Other, &error.to_string(), None);
        }
    }

    /// Room is waited for only when it is lacking, or each of the server's reads would wake the loop.
    pub fn flush(&mut self, registry: &Registry) -> io::Result<()> {
        self.channel.flush();
        if self.channel.has_unsent() == self.awaits_room {
            return Ok(());
        }
        self.awaits_room = !self.awaits_room;
        let interest =
            if self.awaits_room { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        registry.reregister(&mut SourceFd(&self.channel.as_fd().as_raw_fd()), self.tokens[CHANNEL], interest)
    }

    /// Kills it. Nothing that it has yet to say is heard.
    pub fn stop(&mut self) {
        self.state = State::Stopped;
        self.process.kill();
        self.channel.close();
        self.output.read();
    }

    /// Reads without waiting to be told of bytes. Returns whether there are no more.
    pub fn read_rest(&mut self, now: Instant) -> bool {
        self.readable[CHANNEL] = true;
        self.read(now);
        !self.readable[CHANNEL] || !matches!(self.state, State::Running)
    }

    /// Takes in what the server has sent.
    pub fn read(&mut self, now: Instant) {
        if self.readable[OUTPUT] {
            self.readable[OUTPUT] = self.output.read();
        }
        for _ in 0..READS_IN_A_TURN {
            if !self.readable[CHANNEL] || !matches!(self.state, State::Running) {
                break;
            }
            match self.channel.receive() {
                Ok(Received::Notice(notice, size)) => self.hear(notice, size, now),
                Ok(Received::Bytes) => {}
                Ok(Received::Nothing) => self.readable[CHANNEL] = false,
                Ok(Received::Closed) => match self.read_crash() {
                    Some(line) => self.state = State::Crashed(line, now),
                    None => self.fail(Failure::Killed, "was killed", None),
                },
                Err(error) => self.fail(Failure::Other, &format!("sent {error}"), None),
            }
        }
        if std::mem::take(&mut self.readable[CRASH_PIPE])
            && matches!(self.state, State::Running)
            && let Some(line) = self.read_crash()
        {
            self.state = State::Crashed(line, now + TIME_FOR_CAUSE);
        }
        if let State::Crashed(line, due) = &self.state
            && *due <= now
        {
            self.events.push_back(Event::Failed(Failure::Crashed, line.clone()));
            self.state = State::Failed;
        }
        if let Some(text) = self.warning_on_error.take_if(|_| self.output.has_error) {
            self.events.push_back(Event::Notice(Notice::Warning(text)));
        }
    }

    fn hear(&mut self, mut notice: Notice, size: usize, now: Instant) {
        if let Err(violation) = self.admission.check(&mut notice, size) {
            return self.fail(Failure::Other, &format!("sent {violation}"), None);
        }
        match notice {
            Notice::Failed(reason) => self.fail(Failure::Other, &format!("cannot go on: {reason}"), None),
            Notice::WarningOnError(text) => self.warning_on_error = Some(text),
            Notice::KnownBug(KnownBug::Crashes(remedy)) => self.remedy_for_crash = Some(remedy),
            Notice::KnownBug(KnownBug::Spins(remedy, after)) => {
                self.remedy_for_spin = Some(remedy);
                self.watchdog.may_spin_from(now + after);
            }
            Notice::Activity => self.watchdog.note_cause(now),
            notice => {
                if matches!(notice, Notice::Alive { .. }) {
                    self.watchdog.answered(now);
                }
                self.events.push_back(Event::Notice(notice));
            }
        }
    }

    /// The line for a crash, if there has been one.
    fn read_crash(&mut self) -> Option<String> {
        let mut signal = [0];
        self.crash_pipe.read_exact(&mut signal).ok()?;
        let what = format!("crashed with {}", Exit::signal_name(signal[0]));
        // A timer that is armed twice can also corrupt the heap.
        Some(self.line(&what, self.remedy_for_spin.as_ref().or(self.remedy_for_crash.as_ref())))
    }

    /// Probes libpmix's thread when that is due, and looks into a probe that it leaves unanswered.
    pub fn watch(&mut self, now: Instant, tasks: &mut Tasks) {
        if !matches!(self.state, State::Running) {
            return;
        }
        match self.watchdog.due(now) {
            None => {}
            Some(Task::Probe) => self.send(Command::Probe { exited: tasks.ask_about_exits() }, now),
            Some(Task::Sample) => {
                let sample = match threads::sample(self.process.id, self.libpmix_thread) {
                    Sample::Stopped if tasks.pids().any(threads::is_stopped) => Sample::Suspended,
                    sample => sample,
                };
                if let Some(finding) = self.watchdog.judge(now, sample) {
                    self.act_on(finding, now);
                }
            }
        }
    }

    fn act_on(&mut self, finding: Finding, now: Instant) {
        let remedy = self.remedy_for_spin.clone().filter(|_| self.watchdog.may_spin(now));
        match finding {
            Finding::Stuck => self.fail(Failure::Other, "is stuck", remedy.as_ref()),
            Finding::TimedOut(condition, waited) => {
                let what = format!("was still {condition} after {} s", waited.as_secs());
                self.fail(Failure::Other, &what, remedy.as_ref())
            }
            Finding::Slow(condition, waited) => {
                let line =
                    self.line(&format!("has been {condition} for {} s", waited.as_secs()), remedy.as_ref());
                self.events.push_back(Event::Notice(Notice::Warning(line)));
            }
        }
    }

    fn line(&self, what: &str, remedy: Option<&String>) -> String {
        format!("{} {what}{}", self.name(), remedy.map(|remedy| format!("; {remedy}")).unwrap_or_default())
    }

    fn fail(&mut self, failure: Failure, what: &str, remedy: Option<&String>) {
        self.events.push_back(Event::Failed(failure, self.line(what, remedy)));
        self.state = State::Failed;
    }
}
