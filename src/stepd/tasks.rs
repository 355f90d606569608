//! Watches this node's tasks, since libpmix hides a dead rank or reports it late.

use crate::engine::RankEvent;
use crate::net::{Slurm, fresh_token};
use crate::step::{Exit, Rank, RankSet};
use mio::{Interest, Registry, Token, unix::SourceFd};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use std::{
    collections::{BTreeMap, HashMap},
    fs,
    io::{self, Read, Write},
    net::Shutdown,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    os::unix::net::UnixStream,
    sync::Arc,
    time::{Duration, Instant},
};

const GATE_TIME: Duration = Duration::from_secs(30);
/// For a kernel without pidfds, for a status that Slurm took first, and until a task reaches the gate.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A client that has gone is usually the task itself, whose exit status tells more.
const WAIT_FOR_EXIT: Duration = Duration::from_millis(300);

/// Holds forked tasks back until the loop has seen them. Slurm releases no task until all are forked
/// and bound, so at the first knock their pids and CPUs are known, and none has exited.
pub struct Gate(UnixStream);

impl Gate {
    /// Runs in the forked task, so it takes no lock. `error` is why the task cannot run its program.
    /// False if the step ended before the task began: Slurm drops a kill that comes so early.
    pub fn pass(&self, rank: Rank, error: Option<&io::Error>) -> bool {
        let code = error.map_or(0, |error| error.raw_os_error().unwrap_or(libc::EINVAL));
        (&self.0)
            .write_all([rank.0.to_ne_bytes(), code.to_ne_bytes()].as_flattened())
            .and_then(|()| (&self.0).read_exact(&mut [0]))
            .map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |()| true)
    }
}

#[derive(Default)]
struct Task {
    pidfd: Option<OwnedFd>,
    polled: bool,
    exited: bool,
    connected: bool,
    unsettled: Option<Unsettled>,
}

/// A connected rank's end, of which only libpmix or only the kernel has told so far.
#[derive(Clone, Copy)]
enum Unsettled {
    /// The task may exit by then.
    Disconnected(Instant),
    /// libpmix may have yet to read its finalize. No timer decides that: the server is asked.
    Exited { exit: Exit, asked: bool },
}

impl Unsettled {
    fn event(self) -> RankEvent {
        match self {
            Self::Disconnected(_) => RankEvent::Disconnected,
            Self::Exited { exit, .. } => RankEvent::Exited(exit),
        }
    }
}

pub struct Tasks {
    slurm: Arc<dyn Slurm>,
    tasks: BTreeMap<Rank, Task>,
    by_token: HashMap<Token, Rank>,
    gate: UnixStream,
    gate_token: Option<Token>,
    /// Each is a rank and an error number.
    knocks: Vec<u8>,
    start_taken: bool,
    /// Under `--wait-for-children` a task has ended only when Slurm says so.
    waits_for_children: bool,
    running: usize,
    /// Whether libpmix can still tell of a rank.
    has_server: bool,
    next_look: Option<Instant>,
    unsettled: usize,
    /// libpmix has dropped a rank from a collective, and has until then to say which.
    unnamed_until: Option<Instant>,
    pub events: Vec<(Rank, RankEvent)>,
}

impl Tasks {
    pub fn new(
        registry: &Registry,
        ranks: &[Rank],
        slurm: Arc<dyn Slurm>,
        waits_for_children: bool,
    ) -> io::Result<(Self, Gate)> {
        let ((gate, tasks_side), token) = (UnixStream::pair()?, fresh_token());
        tasks_side.set_read_timeout(Some(GATE_TIME))?;
        tasks_side.set_write_timeout(Some(GATE_TIME))?;
        gate.set_nonblocking(true)?;
        registry.register(&mut SourceFd(&gate.as_raw_fd()), token, Interest::READABLE)?;
        let tasks = ranks.iter().map(|&rank| (rank, Task::default())).collect();
        let (by_token, events) = (HashMap::new(), Vec::new());
        Ok((
            Self {
                slurm,
                tasks,
                by_token,
                gate,
                gate_token: Some(token),
                knocks: Vec::new(),
                start_taken: false,
                waits_for_children,
                running: ranks.len(),
                has_server: true,
                next_look: Some(Instant::now() + POLL_INTERVAL),
                unsettled: 0,
                unnamed_until: None,
                events,
            },
            Gate(tasks_side),
        ))
    }

    pub fn have_all_exited(&self) -> bool {
        self.running == 0
    }

    /// Of the tasks that run.
    pub fn pids(&self) -> impl Iterator<Item = i32> {
        self.tasks.iter().filter(|(_, task)| !task.exited).filter_map(|(&rank, _)| self.slurm.task(rank).pid)
    }

    /// Whether Slurm has sent them SIGTERM or SIGKILL.
    pub fn any_signalled(&self) -> bool {
        self.tasks.keys().any(|&rank| self.slurm.task(rank).signalled)
    }

    fn are_watched(&self) -> bool {
        self.tasks.values().any(|task| task.pidfd.is_some() || task.polled || task.exited)
    }

    pub fn is_gate(&self, token: Token) -> bool {
        self.gate_token == Some(token)
    }

    /// At the first knock: starts to watch every task, has `prepare` see their CPUs, and lets them go.
    pub fn knocked(&mut self, registry: &Registry, now: Instant, prepare: impl FnOnce(&[(Rank, String)])) {
        let _ = (&self.gate).read_to_end(&mut self.knocks);
        if self.are_watched() {
            return;
        }
        let mut bindings = Vec::new();
        for (&rank, task) in &mut self.tasks {
            let (pid, token) = (self.slurm.task(rank).pid.and_then(Pid::from_raw), fresh_token());
            let watch = |pidfd: &OwnedFd| {
                registry.register(&mut SourceFd(&pidfd.as_raw_fd()), token, Interest::READABLE).is_ok()
            };
            task.pidfd = pid.and_then(|pid| process::pidfd_open(pid, PidfdFlags::empty()).ok()).filter(watch);
            task.polled = task.pidfd.is_none();
            self.by_token.insert(token, rank);
            self.events.extend(pid.map(|pid| (rank, RankEvent::Forked { pid: pid.as_raw_nonzero().get() })));
            bindings.extend(pid.and_then(allowed_cpus).map(|cpus| (rank, cpus)));
        }
        prepare(&bindings);
        let one_pass_each = vec![0; self.tasks.len()];
        let _ = (&self.gate).write_all(&one_pass_each);
        self.look(now);
    }

    /// Once: whether all tasks have found their programs, or else one that has not.
    pub fn take_start(&mut self) -> Option<Result<(), (Rank, io::Error)>> {
        let knocks = self.knocks.as_chunks().0.as_chunks::<2>().0;
        let failed = knocks.iter().find(|[_, code]| *code != [0; 4]);
        let failure = failed.map(|&[rank, code]| {
            (Rank(u32::from_ne_bytes(rank)), io::Error::from_raw_os_error(i32::from_ne_bytes(code)))
        });
        let is_known = failure.is_some() || knocks.len() >= self.tasks.len();
        (is_known && !std::mem::replace(&mut self.start_taken, true)).then(|| failure.map_or(Ok(()), Err))
    }

    pub fn owns(&self, token: Token) -> bool {
        self.by_token.contains_key(&token)
    }

    pub fn ready(&mut self, token: Token, now: Instant) {
        self.check(self.by_token[&token], now, true);
    }

    /// Finds exits that the loop has yet to be told of.
    pub fn check_all(&mut self, now: Instant) {
        if !self.are_watched() {
            return self.look(now);
        }
        for rank in self.tasks.keys().copied().collect::<Vec<_>>() {
            self.check(rank, now, false);
        }
    }

    fn check(&mut self, rank: Rank, now: Instant, has_ended: bool) {
        let Some(task) = self.tasks.get_mut(&rank).filter(|task| !task.exited) else { return };
        let record = self.slurm.task(rank);
        match task.pidfd.as_ref().filter(|_| !self.waits_for_children).and_then(peek_exit).or(record.exit) {
            Some(exit) => {
                if record.signalled {
                    self.events.push((rank, RankEvent::Signalled(exit)));
                }
                (task.exited, task.polled, task.pidfd) = (true, false, None);
                self.running -= 1;
                self.note(rank, RankEvent::Exited(exit), now);
            }
            None if has_ended => {
                task.polled = true;
                self.look_by(now + POLL_INTERVAL / 10);
            }
            None => {}
        }
    }

    /// Takes an event from libpmix or the kernel, and passes it on when its meaning is clear.
    pub fn note(&mut self, rank: Rank, event: RankEvent, now: Instant) {
        let Some(task) = self.tasks.get_mut(&rank) else { return };
        let earlier = task.unsettled.take().map(Unsettled::event);
        self.unsettled -= usize::from(earlier.is_some());
        task.unsettled = match (earlier, event) {
            _ if !task.connected || !self.has_server => None,
            (None, RankEvent::Disconnected) => Some(Unsettled::Disconnected(now + WAIT_FOR_EXIT)),
            (None, RankEvent::Exited(exit @ Exit::Code(_))) => Some(Unsettled::Exited { exit, asked: false }),
            _ => None,
        };
        task.connected = event == RankEvent::Connected;
        let in_order = match (earlier, event) {
            _ if task.unsettled.is_some() => [None, None],
            (Some(exit @ RankEvent::Exited(_)), RankEvent::Disconnected)
            | (_, exit @ RankEvent::Exited(_)) => [Some(exit), None],
            (Some(exit @ RankEvent::Exited(_)), _) => [Some(event), Some(exit)],
            _ => [earlier, Some(event)],
        };
        self.events.extend(in_order.into_iter().flatten().map(|event| (rank, event)));
        self.unsettled += usize::from(task.unsettled.is_some());
        if let Some(Unsettled::Disconnected(until)) = task.unsettled {
            self.look_by(until);
        }
    }

    /// Whether an exit waits for the server's word that it has read all of the rank's bytes.
    pub fn awaits_server(&self) -> bool {
        let awaits = |task: &Task| matches!(task.unsettled, Some(Unsettled::Exited { asked: false, .. }));
        self.unsettled > 0 && self.tasks.values().any(awaits)
    }

    pub fn has_unconfirmed_exit(&self) -> bool {
        self.tasks.values().any(|task| matches!(task.unsettled, Some(Unsettled::Exited { .. })))
    }

    /// The ranks for a probe.
    pub fn ask_about_exits(&mut self) -> Vec<Rank> {
        let mut ranks = Vec::new();
        for (&rank, task) in &mut self.tasks {
            if let Some(Unsettled::Exited { asked, .. }) = &mut task.unsettled {
                *asked = true;
                ranks.push(rank);
            }
        }
        ranks
    }

    /// The probe's answer. The other ranks that it asked about have not finalized.
    pub fn confirm_exits(&mut self, unread: &RankSet) {
        for (&rank, task) in &mut self.tasks {
            match &mut task.unsettled {
                Some(Unsettled::Exited { asked, .. }) if unread.contains(rank) => *asked = false,
                Some(Unsettled::Exited { exit, asked: true }) => {
                    self.events.push((rank, RankEvent::Exited(*exit)));
                    task.unsettled = None;
                    self.unsettled -= 1;
                }
                _ => {}
            }
        }
    }

    /// No more will come from libpmix. If it `was_behind`, a rank that has exited is taken to have finalized.
    pub fn server_gone(&mut self, was_behind: bool) {
        (self.has_server, self.unsettled, self.unnamed_until) = (false, 0, None);
        for (&rank, task) in &mut self.tasks {
            let Some(end) = task.unsettled.take() else { continue };
            if was_behind && matches!(end, Unsettled::Exited { .. }) {
                self.events.push((rank, RankEvent::Finalized));
            }
            self.events.push((rank, end.event()));
        }
    }

    /// While an end is unsettled, a collective may have been completed without its rank.
    pub fn is_settled(&self) -> bool {
        self.unsettled == 0 && self.unnamed_until.is_none()
    }

    /// The upcall of a collective that has lost a rank comes just before the word on that rank.
    pub fn expect_loss(&mut self, now: Instant) {
        self.unnamed_until = Some(now + WAIT_FOR_EXIT);
        self.look_by(now + WAIT_FOR_EXIT);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_look
    }

    fn look_by(&mut self, at: Instant) {
        self.next_look = Some(self.next_look.map_or(at, |next| next.min(at)));
    }

    pub fn look(&mut self, now: Instant) {
        self.unnamed_until = self.unnamed_until.filter(|&until| now < until);
        self.next_look = self.unnamed_until;
        // Slurm may fail to fork the tasks, or they may all die before the gate. It then waits for the server to go.
        if !self.are_watched() {
            if self.slurm.tasks_are_over()
                || self.tasks.keys().all(|&rank| self.slurm.task(rank).exit.is_some())
            {
                return self.all_ended(now);
            }
            return self.look_by(now + POLL_INTERVAL);
        }
        for rank in self.tasks.keys().copied().collect::<Vec<_>>() {
            if self.tasks[&rank].polled {
                self.check(rank, now, false);
            }
            let Some(task) = self.tasks.get_mut(&rank) else { continue };
            let is_polled = task.polled;
            match task.unsettled {
                Some(Unsettled::Disconnected(until)) if until <= now => {
                    task.unsettled = None;
                    self.unsettled -= 1;
                    self.events.push((rank, RankEvent::Disconnected));
                }
                Some(Unsettled::Disconnected(until)) => self.look_by(until),
                _ => {}
            }
            if is_polled {
                self.look_by(now + POLL_INTERVAL);
            }
        }
    }

    /// Slurm is done with the tasks, so those without a status never ran.
    pub fn all_ended(&mut self, now: Instant) {
        for rank in self.tasks.keys().copied().collect::<Vec<_>>() {
            self.check(rank, now, false);
            if let Some(task) = self.tasks.get_mut(&rank).filter(|task| !task.exited) {
                (task.exited, task.polled) = (true, false);
                self.running -= 1;
                self.note(rank, RankEvent::Exited(Exit::Unknown), now);
            }
        }
    }

    /// Tasks that are yet to start are turned away at the gate.
    pub fn kill_all(&self) {
        let _ = self.gate.shutdown(Shutdown::Both);
        for pidfd in self.tasks.values().filter_map(|task| task.pidfd.as_ref()) {
            let _ = process::pidfd_send_signal(pidfd, Signal::KILL);
        }
    }
}

/// Leaves the task for Slurm to reap.
fn peek_exit(pidfd: &OwnedFd) -> Option<Exit> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let status = process::waitid(WaitId::PidFd(pidfd.as_fd()), options).ok()??;
    status
        .exit_status()
        .map(|code| Exit::Code(code as u8))
        .or(status.terminating_signal().map(|signal| Exit::Signal(signal as u8)))
}

fn allowed_cpus(pid: Pid) -> Option<String> {
    let status = fs::read(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| Some(line.strip_prefix("Cpus_allowed_list:")?.trim().to_owned()))
}
