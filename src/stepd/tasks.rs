//! Watches this node's tasks, since libpmix hides a dead rank or reports it late.
//!
//! A rank's end is learnt twice, in either order: from the kernel, and from libpmix. [`Tasks`] holds the first
//! back until the second has come or cannot come, so that the engine gets one consistent account.

use super::proc_fs;
use crate::durations::{TASK_EXIT_WAIT, TASK_POLL_INTERVAL, TASK_RELEASE_TIMEOUT, TASK_STATUS_DELAY};
use crate::engine::{RankEvent, Timers};
use crate::slurm::Slurm;
use crate::step::{Exit, Rank, RankSet};
use crate::sys::Pidfd;
use crate::threads::fresh_token;
use fenceline_common::channel::Affinity;
use mio::{Interest, Registry, Token, unix::SourceFd};
use std::{
    collections::{BTreeMap, HashMap},
    io::{self, Read, Write},
    mem,
    net::Shutdown,
    os::fd::{AsFd, AsRawFd},
    os::unix::net::UnixStream,
    sync::Arc,
    time::Instant,
};

/// Holds forked tasks back until the event loop watches them. Slurm lets no task go on until all are forked
/// and bound, so when the first one is ready here, all pids and CPUs are known and no task has exited.
pub struct Gate(UnixStream);

impl Gate {
    /// Says that the task is ready, or with `error` that it cannot run its program, and waits to be released.
    /// It runs in the forked task, so it takes no lock.
    ///
    /// Returns false if the step has ended meanwhile. Slurm drops a kill that comes so early, so the task
    /// must then not start.
    pub fn wait_for_release(&self, rank: Rank, error: Option<&io::Error>) -> bool {
        let code = error.map_or(0, |error| error.raw_os_error().unwrap_or(libc::EINVAL));
        (&self.0)
            .write_all([rank.0.to_ne_bytes(), code.to_ne_bytes()].as_flattened())
            .and_then(|()| (&self.0).read_exact(&mut [0]))
            .map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |()| true)
    }
}

#[derive(Default)]
struct Task {
    pidfd: Option<Pidfd>,
    has_exited: bool,
    is_connected: bool,
}

/// The end of a connected rank, of which only libpmix or only the kernel has told so far.
#[derive(Clone, Copy)]
enum PendingEnd {
    /// The task's exit is expected soon.
    Disconnected,
    /// libpmix may have yet to read the rank's finalize. The answer to a probe of the server decides that.
    Exited { exit: Exit, is_probed: bool },
}

impl PendingEnd {
    fn event(self) -> RankEvent {
        match self {
            Self::Disconnected => RankEvent::Disconnected,
            Self::Exited { exit, .. } => RankEvent::Exited(exit),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum TaskTimer {
    /// See whether Slurm has given up the launch.
    CheckLaunch,
    /// Read Slurm's record of the task.
    Poll(Rank),
    /// Stop waiting for the exit of a task whose client has disconnected.
    ExitWait(Rank),
    /// Stop waiting for libpmix to name the rank that a collective has lost.
    LossWait,
}

pub struct Tasks {
    slurm: Arc<dyn Slurm>,
    tasks: BTreeMap<Rank, Task>,
    by_token: HashMap<Token, Rank>,
    gate: UnixStream,
    gate_token: Token,
    /// What tasks have written to the gate: from each, its rank and an error number or 0.
    ready_messages: Vec<u8>,
    has_given_start_result: bool,
    /// The tasks have been released, or Slurm has given up the launch.
    is_watching: bool,
    /// Under `--wait-for-children` a task has ended only when Slurm says so.
    waits_for_children: bool,
    running: usize,
    /// Whether libpmix can still tell of a rank.
    has_server: bool,
    pending_ends: BTreeMap<Rank, PendingEnd>,
    /// libpmix has dropped a rank from a collective, and has yet to say which.
    expects_loss: bool,
    timers: Timers<TaskTimer>,
    pub events: Vec<(Rank, RankEvent)>,
}

impl Tasks {
    pub fn new(
        registry: &Registry,
        ranks: &[Rank],
        slurm: Arc<dyn Slurm>,
        waits_for_children: bool,
    ) -> io::Result<(Self, Gate)> {
        let (gate, tasks_side) = UnixStream::pair()?;
        tasks_side.set_read_timeout(Some(TASK_RELEASE_TIMEOUT))?;
        tasks_side.set_write_timeout(Some(TASK_RELEASE_TIMEOUT))?;
        gate.set_nonblocking(true)?;
        let gate_token = fresh_token();
        registry.register(&mut SourceFd(&gate.as_raw_fd()), gate_token, Interest::READABLE)?;
        let mut timers = Timers::default();
        timers.set(TaskTimer::CheckLaunch, Instant::now() + TASK_POLL_INTERVAL);
        let tasks = Self {
            slurm,
            tasks: ranks.iter().map(|&rank| (rank, Task::default())).collect(),
            by_token: HashMap::new(),
            gate,
            gate_token,
            ready_messages: Vec::new(),
            has_given_start_result: false,
            is_watching: false,
            waits_for_children,
            running: ranks.len(),
            has_server: true,
            pending_ends: BTreeMap::new(),
            expects_loss: false,
            timers,
            events: Vec::new(),
        };
        Ok((tasks, Gate(tasks_side)))
    }

    pub fn count(&self) -> usize {
        self.tasks.len()
    }

    pub fn have_all_exited(&self) -> bool {
        self.running == 0
    }

    /// A task that Slurm has reaped runs no more, though its exit is not known until Slurm has recorded it.
    pub fn any_running(&self) -> bool {
        let is_reaped = |task: &Task| {
            task.pidfd.as_ref().is_some_and(|pidfd| pidfd.peek_exit() == Err(nix::Error::ECHILD))
        };
        self.tasks.values().any(|task| !task.has_exited && (self.waits_for_children || !is_reaped(task)))
    }

    pub fn running_pids(&self) -> impl Iterator<Item = i32> {
        self.running_ranks().into_iter().filter_map(|rank| self.slurm.task(rank).pid)
    }

    fn running_ranks(&self) -> Vec<Rank> {
        self.tasks.iter().filter(|(_, task)| !task.has_exited).map(|(&rank, _)| rank).collect()
    }

    /// Whether Slurm has sent any task SIGTERM or SIGKILL.
    pub fn any_signalled(&self) -> bool {
        self.tasks.keys().any(|&rank| self.slurm.task(rank).signalled)
    }

    pub fn is_gate(&self, token: Token) -> bool {
        self.gate_token == token
    }

    /// Reads what tasks have written to the gate. The first time, it starts to watch and releases every task,
    /// and returns the CPUs to which each is bound.
    pub fn read_gate(&mut self, registry: &Registry, now: Instant) -> Option<Vec<(Rank, Affinity)>> {
        let _ = (&self.gate).read_to_end(&mut self.ready_messages);
        if self.is_watching {
            return None;
        }
        self.is_watching = true;
        self.timers.cancel(&TaskTimer::CheckLaunch);
        let mut pids = Vec::new();
        for (&rank, task) in &mut self.tasks {
            if let Some(pid) = self.slurm.task(rank).pid {
                let token = fresh_token();
                if let Some(pidfd) = Pidfd::open(pid)
                    && registry
                        .register(&mut SourceFd(&pidfd.as_fd().as_raw_fd()), token, Interest::READABLE)
                        .is_ok()
                {
                    task.pidfd = Some(pidfd);
                    self.by_token.insert(token, rank);
                }
                self.events.push((rank, RankEvent::Forked { pid }));
                pids.push((rank, pid));
            }
            if task.pidfd.is_none() {
                self.timers.set(TaskTimer::Poll(rank), now);
            }
        }
        let bindings = proc_fs::affinities(&pids);
        // Each task reads one byte.
        let _ = (&self.gate).write_all(&vec![0; self.tasks.len()]);
        Some(bindings)
    }

    /// Once it is known, and only once: that all tasks have found their programs, or one that has not.
    pub fn take_start_result(&mut self) -> Option<Result<(), (Rank, io::Error)>> {
        let messages = self.ready_messages.as_chunks().0.as_chunks::<2>().0;
        let result = match messages.iter().find(|[_, code]| *code != [0; 4]) {
            _ if self.has_given_start_result => return None,
            Some(&[rank, code]) => {
                Err((Rank(u32::from_ne_bytes(rank)), io::Error::from_raw_os_error(i32::from_ne_bytes(code))))
            }
            None if messages.len() >= self.tasks.len() => Ok(()),
            None => return None,
        };
        self.has_given_start_result = true;
        Some(result)
    }

    /// Whether this is the token of a task's pidfd.
    pub fn owns(&self, token: Token) -> bool {
        self.by_token.contains_key(&token)
    }

    /// The task with this pidfd has ended.
    pub fn ready(&mut self, token: Token, now: Instant) {
        let rank = self.by_token[&token];
        if !self.check_exit(rank, now) {
            self.timers.set_by(TaskTimer::Poll(rank), now + TASK_STATUS_DELAY);
        }
    }

    /// Finds exits for which no event has come yet.
    pub fn check_all(&mut self, now: Instant) {
        if !self.is_watching {
            return self.check_launch(now);
        }
        for rank in self.running_ranks() {
            self.check_exit(rank, now);
        }
    }

    /// Counts the tasks that Slurm has killed as dead, though they may be stuck in the kernel. Returns whether
    /// there were any.
    pub fn give_up_killed(&mut self, now: Instant) -> bool {
        let running = self.running;
        for rank in self.running_ranks() {
            let record = self.slurm.task(rank);
            if record.signalled && record.pid.is_some_and(proc_fs::is_killed) {
                let exit = Exit::Signal(libc::SIGKILL as u8);
                self.events.push((rank, RankEvent::Signalled(exit)));
                self.exited(rank, exit, now);
            }
        }
        self.running < running
    }

    /// Returns whether the task's exit is known.
    fn check_exit(&mut self, rank: Rank, now: Instant) -> bool {
        let Some(task) = self.tasks.get(&rank).filter(|task| !task.has_exited) else { return true };
        let record = self.slurm.task(rank);
        let from_kernel = match &task.pidfd {
            Some(pidfd) if !self.waits_for_children => pidfd.peek_exit().unwrap_or(None),
            _ => None,
        };
        let Some(exit) = from_kernel.or(record.exit) else { return false };
        if record.signalled {
            self.events.push((rank, RankEvent::Signalled(exit)));
        }
        self.exited(rank, exit, now);
        true
    }

    fn exited(&mut self, rank: Rank, exit: Exit, now: Instant) {
        if let Some(task) = self.tasks.get_mut(&rank) {
            task.has_exited = true;
            task.pidfd = None;
        }
        self.running -= 1;
        self.timers.cancel(&TaskTimer::Poll(rank));
        self.note(rank, RankEvent::Exited(exit), now);
    }

    /// Takes an event from libpmix or the kernel, and passes it on when its meaning is clear.
    pub fn note(&mut self, rank: Rank, event: RankEvent, now: Instant) {
        let Some(task) = self.tasks.get_mut(&rank) else { return };
        let may_wait = task.is_connected && self.has_server;
        task.is_connected = event == RankEvent::Connected;
        self.timers.cancel(&TaskTimer::ExitWait(rank));
        let earlier = self.pending_ends.remove(&rank).map(PendingEnd::event);
        match (earlier, event) {
            (None, RankEvent::Disconnected) if may_wait => {
                self.pending_ends.insert(rank, PendingEnd::Disconnected);
                self.timers.set(TaskTimer::ExitWait(rank), now + TASK_EXIT_WAIT);
            }
            (None, RankEvent::Exited(exit @ Exit::Code(_))) if may_wait => {
                self.pending_ends.insert(rank, PendingEnd::Exited { exit, is_probed: false });
            }
            // An exit explains the disconnect, whichever came first.
            (Some(exit @ RankEvent::Exited(_)), RankEvent::Disconnected)
            | (_, exit @ RankEvent::Exited(_)) => self.events.push((rank, exit)),
            // libpmix tells late of what the rank did before it exited.
            (Some(exit @ RankEvent::Exited(_)), _) => self.events.extend([(rank, event), (rank, exit)]),
            (Some(earlier), _) => self.events.extend([(rank, earlier), (rank, event)]),
            (None, _) => self.events.push((rank, event)),
        }
    }

    /// Whether an exit waits for a probe, which shows that the server has read all of the rank's bytes.
    pub fn needs_probe(&self) -> bool {
        self.pending_ends.values().any(|end| matches!(end, PendingEnd::Exited { is_probed: false, .. }))
    }

    pub fn has_unconfirmed_exit(&self) -> bool {
        self.pending_ends.values().any(|end| matches!(end, PendingEnd::Exited { .. }))
    }

    /// Returns the ranks that a probe is to ask about, and notes that it has.
    pub fn begin_probe(&mut self) -> Vec<Rank> {
        let mut ranks = Vec::new();
        for (&rank, end) in &mut self.pending_ends {
            if let PendingEnd::Exited { is_probed, .. } = end {
                *is_probed = true;
                ranks.push(rank);
            }
        }
        ranks
    }

    /// Takes the probe's answer. The `unread` ranks are asked about again; the others did not finalize.
    pub fn end_probe(&mut self, unread: &RankSet) {
        self.pending_ends.retain(|&rank, end| match end {
            PendingEnd::Exited { is_probed, .. } if unread.contains(rank) => {
                *is_probed = false;
                true
            }
            PendingEnd::Exited { exit, is_probed: true } => {
                self.events.push((rank, RankEvent::Exited(*exit)));
                false
            }
            _ => true,
        });
    }

    /// No more will come from libpmix. If it `was_behind` in reading, a rank that has exited is taken to have
    /// finalized.
    pub fn server_gone(&mut self, was_behind: bool) {
        self.has_server = false;
        self.expects_loss = false;
        for (rank, end) in mem::take(&mut self.pending_ends) {
            if was_behind && matches!(end, PendingEnd::Exited { .. }) {
                self.events.push((rank, RankEvent::Finalized));
            }
            self.events.push((rank, end.event()));
        }
    }

    /// Whether it is clear which ranks are still there. Until then, a collective that libpmix hands over may
    /// lack a rank that the engine believes to be alive.
    pub fn is_settled(&self) -> bool {
        self.pending_ends.is_empty() && !self.expects_loss
    }

    /// libpmix hands over a collective that has lost a rank just before it says which rank that is.
    pub fn expect_loss(&mut self, now: Instant) {
        self.expects_loss = true;
        self.timers.set(TaskTimer::LossWait, now + TASK_EXIT_WAIT);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// Acts on the timers that are due.
    pub fn tick(&mut self, now: Instant) {
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                TaskTimer::CheckLaunch => self.check_launch(now),
                TaskTimer::Poll(rank) => {
                    if !self.check_exit(rank, now) {
                        self.timers.set(timer, now + TASK_POLL_INTERVAL);
                    }
                }
                TaskTimer::ExitWait(rank) => {
                    if let Some(end) = self.pending_ends.remove(&rank) {
                        self.events.push((rank, end.event()));
                    }
                }
                TaskTimer::LossWait => self.expects_loss = false,
            }
        }
    }

    /// Slurm may fail to fork the tasks, or they may all die before the gate. Slurm then waits for the server
    /// to end, and nothing else tells of that.
    fn check_launch(&mut self, now: Instant) {
        if self.slurm.tasks_are_over() || self.tasks.keys().all(|&rank| self.slurm.task(rank).exit.is_some())
        {
            self.all_ended(now);
        } else {
            self.timers.set(TaskTimer::CheckLaunch, now + TASK_POLL_INTERVAL);
        }
    }

    /// Slurm is done with the tasks, so those without an exit status never ran.
    pub fn all_ended(&mut self, now: Instant) {
        self.is_watching = true;
        self.timers.cancel(&TaskTimer::CheckLaunch);
        for rank in self.running_ranks() {
            if !self.check_exit(rank, now) {
                self.exited(rank, Exit::Unknown, now);
            }
        }
    }

    /// Tasks that have not been released find the gate closed, and do not start.
    pub fn kill_all(&self) {
        let _ = self.gate.shutdown(Shutdown::Both);
        for pidfd in self.tasks.values().filter_map(|task| task.pidfd.as_ref()) {
            pidfd.kill();
        }
    }
}
