//! The part of a turn that joins the server to the tasks and the engine.

use super::Node;
use crate::engine::{Input, RankEvent, Request};
use crate::stepd::server::{Event, Failure};
use crate::wire::Report;
use fenceline_common::channel::{ClientEvent, Notice};
use std::time::{Duration, Instant};

/// How long the server outlives the last task, if it has yet to read that rank's last bytes. From 25.05 Slurm
/// waits for it, and in the end drains the node.
const GRACE: Duration = Duration::from_secs(1);

impl Node {
    pub(super) fn hear_server(&mut self, now: Instant) {
        while let Some(event) = self.server.events.pop_front() {
            match event {
                Event::Notice(notice) => self.take_notice(notice, now),
                Event::Failed(failure, line) => self.server_failed(failure, line, now),
            }
        }
    }

    fn take_notice(&mut self, notice: Notice, now: Instant) {
        match notice {
            Notice::Request(ticket, request) => {
                if matches!(&request, Request::Collective(call) if call.incomplete) {
                    self.tasks.expect_loss(now);
                }
                self.held.push_back(Input::Request(ticket, request));
            }
            Notice::Client(rank, ClientEvent::Connected) => {
                self.engine.handle(now, Input::MayCommit(rank));
                self.tasks.note(rank, RankEvent::Connected, now);
            }
            Notice::Client(rank, ClientEvent::Finalized) => self.tasks.note(rank, RankEvent::Finalized, now),
            Notice::Client(rank, ClientEvent::Disconnected) => {
                self.tasks.note(rank, RankEvent::Disconnected, now)
            }
            Notice::LocalData { id, data } => self.engine.handle(now, Input::LocalData { id, data }),
            Notice::Saved(rank, data) => self.engine.handle(now, Input::Saved(rank, data)),
            Notice::SavedAll(rank) => self.engine.handle(now, Input::SavedAll(rank)),
            Notice::Warning(text) => self.engine.handle(now, Input::Warning(Report::once(text))),
            Notice::Alive { unread } => self.tasks.confirm_exits(&unread.into_iter().collect()),
            // The supervisor keeps these for itself.
            Notice::Loaded { .. }
            | Notice::Ready(_)
            | Notice::Failed(_)
            | Notice::WarningOnError(_)
            | Notice::KnownBug(_)
            | Notice::Activity => {}
        }
    }

    fn server_failed(&mut self, failure: Failure, line: String, now: Instant) {
        self.tasks.check_all(now);
        let maybe_cancelled = failure == Failure::Killed && self.tasks.any_signalled();
        // An exit that libpmix has not seen most likely came after the server's end.
        let ranks_outlived_it =
            !self.tasks.have_all_exited() || (maybe_cancelled && self.tasks.has_unconfirmed_exit());
        self.tasks.server_gone(self.server.is_behind());
        // A rank's death can crash libpmix, and is then the better reason. After a kill, it is the effect.
        if failure == Failure::Crashed {
            self.pass_on_rank_events(now);
        }
        if ranks_outlived_it {
            self.engine.handle(now, Input::ServerFailed { line, maybe_cancelled });
        } else if failure != Failure::Killed {
            // Slurm itself kills the server after the last task, under some tracking plugins.
            log::info!("{line}");
        }
    }

    pub(super) fn watch_server(&mut self, now: Instant) {
        if self.server.has_stopped() {
            return;
        }
        if self.tasks.have_all_exited() {
            // The last rank's data may still be in the socket.
            let has_read_all = self.server.read_rest(now);
            self.hear_server(now);
            let is_late = *self.stop_server_by.get_or_insert(now + GRACE) <= now;
            if is_late || (has_read_all && self.tasks.is_settled()) {
                self.stop_server_by = None;
                self.tasks.server_gone(is_late || self.server.is_behind());
                self.server.stop();
                return self.engine.handle(now, Input::ServerEnded);
            }
        }
        if self.tasks.awaits_server() {
            self.server.note_cause(now);
        }
        self.server.watch(now, &mut self.tasks);
        self.hear_server(now);
        if self.server.is_behind() != self.engine.server_is_behind() {
            self.engine.handle(now, Input::ServerBehind(self.server.is_behind()));
        }
    }
}
