//! Joins what the PMIx server and the kernel say of this node's ranks into inputs for the engine, and stops
//! the server when the last task has exited.

use super::proc_fs;
use super::server::{Server, ServerEvent, ServerFailure};
use super::tasks::Tasks;
use crate::durations::SERVER_GRACE;
use crate::engine::{Engine, Input, RankEvent, Request, Timers};
use crate::step::Rank;
use crate::wire::{Note, Report};
use fenceline_common::channel::{ClientEvent, Notice};
use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    mem,
    time::Instant,
};

pub struct Supervisor {
    pub server: Server,
    pub tasks: Tasks,
    /// Inputs that wait until it is clear which ranks are still there.
    held: VecDeque<Input>,
    /// The same for aborts. A PMI client exits without waiting for the answer, so its abort goes before its exit.
    aborts: BTreeMap<Rank, Vec<Input>>,
    warning_on_broken_pipe: Option<String>,
    warning_at_end: Option<String>,
    is_interactive: bool,
    /// Runs from the last task's exit until the server is stopped at the latest.
    grace: Timers<()>,
    /// The ranks that have ever connected, for the trace.
    connected: HashSet<Rank>,
    /// Some task has been killed and has not ended, so Slurm may never say that all have.
    has_stuck_task: bool,
}

impl Supervisor {
    pub fn new(server: Server, tasks: Tasks, is_interactive: bool) -> Self {
        Self {
            server,
            tasks,
            held: VecDeque::new(),
            aborts: BTreeMap::new(),
            warning_on_broken_pipe: None,
            warning_at_end: None,
            is_interactive,
            grace: Timers::default(),
            connected: HashSet::new(),
            has_stuck_task: false,
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        [self.server.next_deadline(), self.tasks.next_deadline(), self.grace.next()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Whether the end of the tasks may bring a line for the user.
    pub fn may_warn(&self) -> bool {
        !self.server.has_stopped() && (self.warning_on_broken_pipe.is_some() || self.warning_at_end.is_some())
    }

    /// Takes in what the server has sent. Upcalls are held until [`Self::advance`].
    pub fn read_server(&mut self, now: Instant, engine: &mut Engine) {
        self.server.read(now);
        self.take_server_events(now, engine);
    }

    /// Slurm has seen all of this node's tasks end.
    pub fn tasks_ended(&mut self, now: Instant) {
        log::debug!("Slurm has seen the last task end");
        self.tasks.all_ended(now);
        self.held.push_back(Input::TasksEnded);
    }

    /// Another node is waiting for this one. It must not wait for a task that even SIGKILL does not end.
    pub fn check_for_stuck_tasks(&mut self, now: Instant, engine: &mut Engine) {
        self.has_stuck_task |= self.tasks.give_up_killed(now);
        if self.has_stuck_task {
            if self.tasks.have_all_exited() {
                self.has_stuck_task = false;
                self.held.push_back(Input::TasksEnded);
            }
            self.advance(now, engine);
        }
    }

    /// Acts on the timers, and gives the engine the ranks' events and then the upcalls that were held.
    pub fn advance(&mut self, now: Instant, engine: &mut Engine) {
        self.tasks.tick(now);
        if !self.server.has_stopped() && self.tasks.have_all_exited() {
            self.stop_server_when_read(now, engine);
        }
        if !self.server.has_stopped() {
            self.watch_server(now, engine);
        }
        self.pass_on_rank_events(now, engine);
        if self.tasks.is_settled() {
            for input in mem::take(&mut self.aborts).into_values().flatten().chain(self.held.drain(..)) {
                engine.handle(now, input);
            }
        }
    }

    fn pass_on_rank_events(&mut self, now: Instant, engine: &mut Engine) {
        for (rank, event) in self.tasks.events.drain(..) {
            crate::fault::panic_if_asked("loop");
            if matches!(event, RankEvent::Exited(_) | RankEvent::Disconnected) {
                for abort in self.aborts.remove(&rank).unwrap_or_default() {
                    engine.handle(now, abort);
                }
            }
            if matches!(event, RankEvent::Exited(exit) if i32::from(exit.code()) == 128 + libc::SIGPIPE)
                && let Some(text) = self.warning_on_broken_pipe.take()
            {
                engine.handle(now, Input::Warning(Report::once(text)));
            }
            // A script whose program was killed exits with the same code, or runs on.
            let is_killed =
                matches!(event, RankEvent::Exited(exit) if i32::from(exit.code()) == 128 + libc::SIGKILL);
            if (is_killed || event == RankEvent::Disconnected) && proc_fs::step_ran_out_of_memory() {
                engine.handle(now, Input::OutOfMemory);
            }
            engine.handle(now, Input::Rank(rank, event));
        }
    }

    fn take_server_events(&mut self, now: Instant, engine: &mut Engine) {
        while let Some(event) = self.server.events.pop_front() {
            match event {
                ServerEvent::Notice(notice) => self.take_notice(notice, now, engine),
                ServerEvent::Failed(failure, line) => self.server_failed(failure, line, now, engine),
            }
        }
    }

    fn take_notice(&mut self, notice: Notice, now: Instant, engine: &mut Engine) {
        match notice {
            Notice::Request(ticket, request @ Request::Abort { rank, .. }) => {
                self.aborts.entry(rank).or_default().push(Input::Request(ticket, request))
            }
            Notice::Request(ticket, request) => {
                if matches!(&request, Request::Collective(call) if call.incomplete) {
                    self.tasks.expect_loss(now);
                }
                self.held.push_back(Input::Request(ticket, request));
            }
            Notice::Client(rank, ClientEvent::Connected) => {
                self.trace_connection(rank);
                engine.handle(now, Input::MayCommit(rank));
                self.tasks.note(rank, RankEvent::Connected, now);
            }
            Notice::Client(rank, ClientEvent::Finalized) => self.tasks.note(rank, RankEvent::Finalized, now),
            Notice::Client(rank, ClientEvent::Disconnected) => {
                self.tasks.note(rank, RankEvent::Disconnected, now)
            }
            Notice::LocalData { id, data } => {
                engine.handle(now, Input::LocalData { id, data: data.map(|data| data.joined()) })
            }
            Notice::Saved(rank, data) => engine.handle(now, Input::Saved(rank, data.joined())),
            Notice::SavedAll(rank) => engine.handle(now, Input::SavedAll(rank)),
            Notice::Warning(text) => engine.handle(now, Input::Warning(Report::once(text))),
            // A shell outlives its programs, so its exit would tell nothing.
            Notice::WarningOnBrokenPipe(text) if self.is_interactive => {
                engine.handle(now, Input::Warning(Report::once(text)))
            }
            Notice::WarningOnBrokenPipe(text) => self.warning_on_broken_pipe = Some(text),
            Notice::WarningAtEnd(text) => self.warning_at_end = text,
            Notice::Alive { unread } => self.tasks.end_probe(&unread.into_iter().collect()),
            Notice::Activity => engine.handle(now, Input::RanksActive),
            Notice::Waits(waits) => engine.handle(now, Input::Waits(waits)),
            Notice::Inspected(id, answer) => engine.handle(now, Input::Inspected(id, answer)),
            Notice::Protocol(protocol) => engine.handle(now, Input::Note(Note::Protocol(protocol))),
            // `Server` handles these itself.
            Notice::Loaded { .. }
            | Notice::Ready(_)
            | Notice::Failed(_)
            | Notice::WarningOnError(_)
            | Notice::KnownBug(_) => {}
        }
    }

    fn trace_connection(&mut self, rank: Rank) {
        if !log::log_enabled!(log::Level::Debug) || !self.connected.insert(rank) {
            return;
        }
        if self.connected.len() == self.tasks.count() {
            log::debug!("the node's last rank has connected: rank {rank}");
        } else if self.connected.len() == 1 {
            log::debug!("the node's first rank has connected: rank {rank}");
        }
    }

    fn server_failed(&mut self, failure: ServerFailure, line: String, now: Instant, engine: &mut Engine) {
        log::debug!("{line}");
        self.tasks.check_all(now);
        let maybe_cancelled = failure == ServerFailure::Killed && self.tasks.any_signalled();
        // An exit that libpmix has not seen most likely came after the server's end.
        let came_first = maybe_cancelled || failure == ServerFailure::Other;
        let ranks_outlived_it = self.tasks.any_running() || (came_first && self.tasks.has_unconfirmed_exit());
        self.tasks.server_gone(self.server.is_behind());
        // A rank's death can crash libpmix, so the engine learns of deaths first, and reports those. When the
        // server was killed, deaths are the consequence, and come second.
        if failure == ServerFailure::Crashed {
            self.pass_on_rank_events(now, engine);
        }
        if ranks_outlived_it {
            if failure == ServerFailure::Killed && proc_fs::step_ran_out_of_memory() {
                engine.handle(now, Input::OutOfMemory);
            }
            engine.handle(now, Input::ServerFailed { line, maybe_cancelled });
        } else if failure != ServerFailure::Killed {
            // A kill is not logged: under some tracking plugins, Slurm kills the server after the last task.
            log::info!("{line}");
        }
    }

    /// All tasks have exited, but the last rank's data may still be on its way through the server.
    fn stop_server_when_read(&mut self, now: Instant, engine: &mut Engine) {
        let has_read_all = self.server.read_rest(now);
        self.take_server_events(now, engine);
        self.grace.set_by((), now + SERVER_GRACE);
        let is_late = self.grace.pop_due(now).is_some();
        if is_late || (has_read_all && self.tasks.is_settled()) {
            self.grace.cancel(&());
            self.tasks.server_gone(is_late || self.server.is_behind());
            self.server.stop();
            log::debug!("the tasks have exited, and the PMIx server is stopped");
            if let Some(text) = self.warning_at_end.take().filter(|_| !self.tasks.any_signalled()) {
                engine.handle(now, Input::Warning(Report::once(text)));
            }
            engine.handle(now, Input::ServerEnded);
        }
    }

    fn watch_server(&mut self, now: Instant, engine: &mut Engine) {
        if self.tasks.needs_probe() {
            self.server.note_activity(now);
        }
        self.server.watch(now, &mut self.tasks);
        self.take_server_events(now, engine);
        if self.server.is_behind() != engine.server_is_behind() {
            engine.handle(now, Input::ServerBehind(self.server.is_behind()));
        }
    }
}
