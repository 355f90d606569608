//! Watches this node's tasks, since libpmix hides a dead rank or reports it late.

use super::{Slurm, door::fresh_token};
use crate::engine::RankEvent;
use crate::step::{Exit, Rank};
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
/// For a kernel without pidfds, and for a status that Slurm took first.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A client that has gone is usually the task itself, whose exit status tells more.
const WAIT_FOR_EXIT: Duration = Duration::from_millis(300);
/// An exit can be seen before a busy libpmix has read the finalize that came first.
const WAIT_FOR_LIBPMIX: Duration = Duration::from_millis(1500);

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
    /// An end that waits until then for the other half of its story.
    unsettled: Option<(RankEvent, Instant)>,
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
    running: bool,
    next_look: Option<Instant>,
    unsettled: usize,
    /// libpmix has dropped a rank from a collective, and has until then to say which.
    unnamed_until: Option<Instant>,
    pub events: Vec<(Rank, RankEvent)>,
}

impl Tasks {
    pub fn new(registry: &Registry, ranks: &[Rank], slurm: Arc<dyn Slurm>) -> io::Result<(Self, Gate)> {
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
                running: false,
                next_look: None,
                unsettled: 0,
                unnamed_until: None,
                events,
            },
            Gate(tasks_side),
        ))
    }

    pub fn are_running(&self) -> bool {
        self.running
    }

    pub fn is_gate(&self, token: Token) -> bool {
        self.gate_token == Some(token)
    }

    /// At the first knock: starts to watch every task, has `prepare` see their CPUs, and lets them go.
    pub fn knocked(&mut self, registry: &Registry, now: Instant, prepare: impl FnOnce(&[(Rank, String)])) {
        let _ = (&self.gate).read_to_end(&mut self.knocks);
        if self.tasks.values().any(|task| task.pidfd.is_some() || task.polled || task.exited) {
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
        self.running = true;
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

    pub fn ready(&mut self, token: Token, now: Instant) {
        if let Some(&rank) = self.by_token.get(&token) {
            self.check(rank, now, true);
        }
    }

    fn check(&mut self, rank: Rank, now: Instant, has_ended: bool) {
        let Some(task) = self.tasks.get_mut(&rank).filter(|task| !task.exited) else { return };
        let record = self.slurm.task(rank);
        match task.pidfd.as_ref().and_then(peek_exit).or(record.exit) {
            Some(exit) => {
                if record.signalled {
                    self.events.push((rank, RankEvent::Signalled(exit)));
                }
                (task.exited, task.polled, task.pidfd) = (true, false, None);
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
        let earlier = task.unsettled.take().map(|(earlier, _)| earlier);
        self.unsettled -= usize::from(earlier.is_some());
        let patience = match (earlier, event) {
            (None, RankEvent::Disconnected) if task.connected => Some(WAIT_FOR_EXIT),
            (None, RankEvent::Exited(Exit::Code(_))) if task.connected => Some(WAIT_FOR_LIBPMIX),
            _ => None,
        };
        task.connected = event == RankEvent::Connected;
        let in_order = match (earlier, event) {
            _ if patience.is_some() => [None, None],
            (Some(exit @ RankEvent::Exited(_)), RankEvent::Disconnected)
            | (_, exit @ RankEvent::Exited(_)) => [Some(exit), None],
            (Some(exit @ RankEvent::Exited(_)), _) => [Some(event), Some(exit)],
            _ => [earlier, Some(event)],
        };
        self.events.extend(in_order.into_iter().flatten().map(|event| (rank, event)));
        if let Some(patience) = patience {
            task.unsettled = Some((event, now + patience));
            self.unsettled += 1;
            self.look_by(now + patience);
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
        for rank in self.tasks.keys().copied().collect::<Vec<_>>() {
            if self.tasks[&rank].polled {
                self.check(rank, now, false);
            }
            let Some(task) = self.tasks.get_mut(&rank) else { continue };
            if let Some((event, _)) = task.unsettled.take_if(|(_, until)| *until <= now) {
                self.unsettled -= 1;
                self.events.push((rank, event));
            }
            for next in task
                .unsettled
                .map(|(_, until)| until)
                .into_iter()
                .chain(task.polled.then(|| now + POLL_INTERVAL))
            {
                self.look_by(next);
            }
        }
    }

    /// Slurm is done with the tasks, so those without a status never ran.
    pub fn all_ended(&mut self, now: Instant) {
        self.running = false;
        for rank in self.tasks.keys().copied().collect::<Vec<_>>() {
            self.check(rank, now, false);
            if let Some(task) = self.tasks.get_mut(&rank).filter(|task| !task.exited) {
                (task.exited, task.polled) = (true, false);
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
