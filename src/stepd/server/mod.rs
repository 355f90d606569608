//! Supervises this node's `fenceline-server`, which is trusted no more than the job's owner.

mod admission;
mod log_pipe;
pub(crate) mod process;
mod thread_states;
mod watchdog;

pub use admission::{Admission, Violation};

use super::tasks::Tasks;
use crate::durations::SERVER_CRASH_WAIT;
use crate::step::{Settings, limits};
use crate::threads::fresh_token;
use fenceline_common::channel::{self, Command, KnownBug, Notice};
use fenceline_common::frame::{FrameReader, Framed, Received};
use mio::{Interest, Registry, Token, unix::SourceFd};
use process::ServerProcess;
use std::{
    collections::VecDeque,
    io,
    net::Shutdown,
    os::fd::{AsFd, AsRawFd},
    time::Instant,
};
use watchdog::{Duty, Finding, Sample, Watchdog};

/// Indexes into `tokens` and `readable`.
const CHANNEL: usize = 0;
const LOG_PIPE: usize = 1;
/// A flood from the server must not hold the event loop.
const READS_IN_A_TURN: usize = 1024;

pub(crate) enum ServerEvent {
    /// A notice that [`Admission`] has passed.
    Notice(Notice),
    /// The server is of no more use, and this line says why.
    Failed(ServerFailure, String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ServerFailure {
    Killed,
    Crashed,
    /// It is stuck, has given up, or has broken the protocol.
    Other,
}

enum ServerStatus {
    Running,
    /// It has crashed, and this line is to be reported at this time.
    Crashed(String, Instant),
    /// It is no longer listened to. It is left alive, so that its ranks print no errors before they are killed.
    Failed,
    Stopped,
}

pub(crate) struct Server {
    process: ServerProcess,
    tokens: [Token; 2],
    readable: [bool; 2],
    /// The event loop is also woken when the channel can be written.
    awaits_room: bool,
    admission: Admission,
    watchdog: Watchdog,
    state: ServerStatus,
    /// Advice for the user, should one of libpmix's known bugs strike.
    remedy_for_crash: Option<String>,
    remedy_for_spin: Option<String>,
    /// A warning for the user, should libpmix print an error.
    warning_on_error: Option<String>,
    pub events: VecDeque<ServerEvent>,
}

impl Server {
    /// Takes over a server that is ready.
    pub fn new(
        process: ServerProcess,
        admission: Admission,
        settings: &Settings,
        registry: &Registry,
    ) -> io::Result<Self> {
        let tokens = [fresh_token(), fresh_token()];
        let descriptors = [process.socket.as_fd(), process.log.as_fd()];
        for (descriptor, token) in descriptors.into_iter().zip(tokens) {
            registry.register(&mut SourceFd(&descriptor.as_raw_fd()), token, Interest::READABLE)?;
        }
        Ok(Self {
            process,
            tokens,
            readable: [true; 2],
            awaits_room: false,
            admission,
            watchdog: Watchdog::new(settings.stall_report, settings.timeout),
            state: ServerStatus::Running,
            remedy_for_crash: None,
            remedy_for_spin: None,
            warning_on_error: None,
            events: VecDeque::new(),
        })
    }

    pub fn owns(&self, token: Token) -> bool {
        self.tokens.contains(&token)
    }

    pub fn mark_readable(&mut self, token: Token) {
        if let Some(place) = self.tokens.iter().position(|&own| own == token) {
            self.readable[place] = true;
        }
    }

    /// Whether libpmix may have yet to read what ranks sent a while ago.
    pub fn is_behind(&self) -> bool {
        self.watchdog.is_behind()
    }

    pub fn has_stopped(&self) -> bool {
        matches!(self.state, ServerStatus::Stopped)
    }

    /// Something waits for this node, so libpmix is probed soon.
    pub fn note_activity(&mut self, now: Instant) {
        self.watchdog.note_activity(now);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        match self.state {
            _ if !self.events.is_empty() => Some(Instant::now()),
            ServerStatus::Running if self.readable.contains(&true) => Some(Instant::now()),
            ServerStatus::Running => self.watchdog.next_deadline(),
            ServerStatus::Crashed(_, due) => Some(due),
            ServerStatus::Failed | ServerStatus::Stopped => None,
        }
    }

    pub fn send(&mut self, command: Command, now: Instant) {
        if !matches!(self.state, ServerStatus::Running) {
            return;
        }
        if let Command::Answer(ticket, _) = command {
            self.admission.answered(ticket);
        }
        if !matches!(command, Command::Probe { .. }) {
            self.watchdog.note_activity(now);
        }
        if let Err(error) = self.process.queue(command) {
            self.fail(ServerFailure::Other, &format!("cannot be sent {error}"), None);
        } else if self.process.unsent.size_in_bytes() as u64 > limits::SERVER_QUEUE_BYTES {
            let what = format!("has left more than the limit of {} bytes unread", limits::SERVER_QUEUE_BYTES);
            self.fail(ServerFailure::Other, &what, None);
        }
    }

    /// Writes the queued commands. The loop asks to be woken for room only while some are left, since otherwise
    /// each of the server's reads would wake it.
    pub fn flush(&mut self, registry: &Registry) -> io::Result<()> {
        self.process.flush();
        if self.process.unsent.is_empty() != self.awaits_room {
            return Ok(());
        }
        self.awaits_room = !self.awaits_room;
        let interest =
            if self.awaits_room { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        registry.reregister(&mut SourceFd(&self.process.socket.as_raw_fd()), self.tokens[CHANNEL], interest)
    }

    /// Kills the server. Notices that have not been read are lost.
    pub fn stop(&mut self) {
        self.state = ServerStatus::Stopped;
        self.process.child.kill();
        // Without a pidfd the kill does nothing, but the server also exits when it sees the socket closed.
        let _ = self.process.socket.shutdown(Shutdown::Both);
        self.process.unsent = Default::default();
        self.process.reader = FrameReader::new(Notice::FORMAT);
        self.process.log.read();
    }

    /// Reads the channel even if no event has said that it has bytes. Returns whether it is empty now.
    pub fn read_rest(&mut self, now: Instant) -> bool {
        self.readable[CHANNEL] = true;
        self.read(now);
        !self.readable[CHANNEL] || !matches!(self.state, ServerStatus::Running)
    }

    /// Takes in what the server has sent.
    pub fn read(&mut self, now: Instant) {
        if self.readable[LOG_PIPE] {
            self.readable[LOG_PIPE] = self.process.log.read();
        }
        for _ in 0..READS_IN_A_TURN {
            if !self.readable[CHANNEL] || !matches!(self.state, ServerStatus::Running) {
                break;
            }
            match self.process.reader.receive(&self.process.socket) {
                Ok(Received::Frame(frame)) => match channel::from_frame(&frame) {
                    Ok(notice) => self.take_notice(notice, frame.len(), now),
                    Err(error) => self.fail(ServerFailure::Other, &format!("sent {error}"), None),
                },
                Ok(Received::Bytes) => {}
                Ok(Received::Nothing) => self.readable[CHANNEL] = false,
                // The output is read to its end first, since its last line may tell of a crash.
                Ok(Received::Closed) if self.process.log.read() => {}
                Ok(Received::Closed) => match self.read_crash() {
                    Some(line) => self.state = ServerStatus::Crashed(line, now),
                    None => self.fail(ServerFailure::Killed, "was killed", None),
                },
                Err(error) => self.fail(ServerFailure::Other, &format!("sent {error}"), None),
            }
        }
        if matches!(self.state, ServerStatus::Running)
            && let Some(line) = self.read_crash()
        {
            self.state = ServerStatus::Crashed(line, now + SERVER_CRASH_WAIT);
        }
        if let ServerStatus::Crashed(line, due) = &self.state
            && *due <= now
        {
            self.events.push_back(ServerEvent::Failed(ServerFailure::Crashed, line.clone()));
            self.state = ServerStatus::Failed;
        }
        if let Some(text) = self.warning_on_error.take_if(|_| self.process.log.has_error) {
            self.events.push_back(ServerEvent::Notice(Notice::Warning(text)));
        }
    }

    fn take_notice(&mut self, mut notice: Notice, size: usize, now: Instant) {
        if let Err(violation) = self.admission.check(&mut notice, size) {
            return self.fail(ServerFailure::Other, &format!("sent {violation}"), None);
        }
        match notice {
            Notice::Failed(reason) => {
                self.fail(ServerFailure::Other, &format!("cannot go on: {reason}"), None)
            }
            Notice::WarningOnError(text) => self.warning_on_error = Some(text),
            Notice::KnownBug(KnownBug::Crashes(remedy)) => self.remedy_for_crash = Some(remedy),
            Notice::KnownBug(KnownBug::Spins(remedy, after)) => {
                self.remedy_for_spin = Some(remedy);
                self.watchdog.may_spin_from(now + after);
            }
            Notice::Activity => {
                self.watchdog.note_activity(now);
                self.events.push_back(ServerEvent::Notice(notice));
            }
            notice => {
                if matches!(notice, Notice::Alive { .. }) {
                    self.watchdog.answered(now);
                }
                self.events.push_back(ServerEvent::Notice(notice));
            }
        }
    }

    /// The line for a crash, if there has been one.
    fn read_crash(&mut self) -> Option<String> {
        let what = self.process.log.crash.take()?;
        // The bug that makes libpmix spin, a timer that is armed twice, can also corrupt its heap.
        Some(self.line(&what, self.remedy_for_spin.as_ref().or(self.remedy_for_crash.as_ref())))
    }

    /// Probes libpmix's thread when that is due, and looks into a probe that it leaves unanswered.
    pub fn watch(&mut self, now: Instant, tasks: &mut Tasks) {
        if !matches!(self.state, ServerStatus::Running) {
            return;
        }
        match self.watchdog.due(now) {
            None => {}
            Some(Duty::Probe) => self.send(Command::Probe { exited: tasks.begin_probe() }, now),
            Some(Duty::Sample) => {
                let sample = match thread_states::sample(self.process.child.id, self.process.libpmix_thread) {
                    Sample::Stopped if tasks.running_pids().any(thread_states::is_stopped) => {
                        Sample::Suspended
                    }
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
            Finding::Stuck => self.fail(ServerFailure::Other, "is stuck", remedy.as_ref()),
            Finding::TimedOut(condition, waited) => {
                let what = format!("was still {condition} after {} s", waited.as_secs());
                self.fail(ServerFailure::Other, &what, remedy.as_ref())
            }
            Finding::Slow(condition, waited) => {
                let line =
                    self.line(&format!("has been {condition} for {} s", waited.as_secs()), remedy.as_ref());
                self.events.push_back(ServerEvent::Notice(Notice::Warning(line)));
            }
        }
    }

    fn line(&self, what: &str, remedy: Option<&String>) -> String {
        format!(
            "{} {what}{}",
            self.process.name,
            remedy.map(|remedy| format!("; {remedy}")).unwrap_or_default()
        )
    }

    fn fail(&mut self, failure: ServerFailure, what: &str, remedy: Option<&String>) {
        self.events.push_back(ServerEvent::Failed(failure, self.line(what, remedy)));
        self.state = ServerStatus::Failed;
    }
}
