//! Ending a step before its time: the reason is printed first, and then the step is killed.

use super::{EndOutcome, Engine, Output, Timer};
use crate::step::{Exit, Failure, Loss, Peer, Proc, Rank, text::one_line};
use crate::wire::{Broadcast, CancelSign, Message, Report};
use sha2::{Digest, Sha256};
use std::{collections::HashSet, time::Duration};

/// `scancel` kills ranks by signal too. If the step is over within this time, nothing was lost.
const GRACE: Duration = Duration::from_millis(500);
/// Time for ranks to print, or for a node where there is no launcher to acknowledge it.
const PRINT_TIME: Duration = Duration::from_millis(500);
/// Slurm's kill goes through the controller, which this node may be unable to reach.
const KILL_TASKS_AFTER: Duration = Duration::from_secs(1);
const LONGEST_ABORT_MESSAGE: usize = 2000;
/// Topics that one node remembers; it says nothing on further ones.
const MOST_TOPICS: usize = 4096;
/// Hang-up, interrupt, kill and terminate have these numbers on every Linux.
const CANCELLING_SIGNALS: [u8; 4] = [1, 2, SIGKILL, SIGTERM];
const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;
/// Slurm's signal reaches the nodes one by one, and misses those whose tasks are just starting.
const CANCEL_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
enum Stage {
    #[default]
    Running,
    /// Slurm is ending the step, so losses end nothing. `withheld` would have ended it.
    Cancelled {
        sign: CancelSign,
        withheld: Option<Report>,
    },
    /// A vague reason gives way to the next one.
    Doubting {
        report: Report,
        code: u8,
        vague: bool,
    },
    /// A rank that exited by itself may have peers that are about to print why.
    Reporting {
        report: Report,
        by_exit: bool,
    },
    Printing,
    Aborted,
}

/// Digests, since a peer's topic may be long.
type Topics = HashSet<[u8; 32]>;

#[derive(Default)]
pub(super) struct Ending {
    stage: Stage,
    /// The line for a server that seemed to die of a cancel, in case the ranks run on.
    killed_server: Option<String>,
    said: Topics,
    printed: Topics,
}

impl Ending {
    pub fn has_begun(&self) -> bool {
        matches!(self.stage, Stage::Reporting { .. } | Stage::Printing | Stage::Aborted)
    }

    pub fn is_expected(&self) -> bool {
        self.has_begun() || matches!(self.stage, Stage::Doubting { .. })
    }

    pub fn is_cancelled(&self) -> bool {
        matches!(self.stage, Stage::Cancelled { .. })
    }

    pub fn notice_of_loss(&self, proc: Proc, loss: Loss) -> Broadcast {
        match self.stage {
            Stage::Cancelled { sign, .. } => Broadcast::Cancelled { sign, victim: Some((proc, loss)) },
            _ => Broadcast::RankLost(proc, loss),
        }
    }

    pub fn is_aborted(&self) -> bool {
        matches!(self.stage, Stage::Aborted)
    }
}

fn is_new(topics: &mut Topics, report: &Report) -> bool {
    report
        .topic
        .as_ref()
        .is_none_or(|topic| topics.len() < MOST_TOPICS && topics.insert(Sha256::digest(topic).into()))
}

impl Engine {
    pub(super) fn say(&mut self, report: Report) {
        if !self.ending.has_begun() && !self.ending.is_cancelled() && is_new(&mut self.ending.said, &report) {
            self.outputs.push_back(Output::Report(report));
        }
    }

    pub(super) fn abort(&mut self, rank: Rank, status: i32, message: &str) {
        let mut text =
            format!("{} aborted with code {status}", self.world.proc(Proc { step: self.me.step, rank }));
        if !message.trim().is_empty() {
            text = format!("{text}: {}", one_line(message, LONGEST_ABORT_MESSAGE));
        }
        // An exit code has eight bits, and a failure must not come out as 0.
        self.end(Report::once(text), (status as u8).max(u8::from(status != 0)));
    }

    pub(super) fn fault(&mut self, text: String) {
        self.end(Report::once(text), 1);
    }

    /// Slurm's kill may reach the server before the ranks, which then exit with errors of their own.
    pub(super) fn server_failed(&mut self, line: String, maybe_cancelled: bool) {
        if !maybe_cancelled {
            return self.fault(line);
        }
        self.ending.killed_server = Some(line);
        let proc = Proc { step: self.me.step, rank: self.world.own().layout.ranks_on(self.me.node)[0] };
        self.spread(Broadcast::Cancelled { sign: CancelSign::Death(proc), victim: None });
    }

    pub(super) fn end(&mut self, report: Report, code: u8) {
        match std::mem::take(&mut self.ending.stage) {
            Stage::Running | Stage::Cancelled { .. } | Stage::Doubting { vague: true, .. } => {
                self.report_end(report, code, false)
            }
            // The earlier death is likely the cause of this.
            Stage::Doubting { report, code, .. } => self.report_end(report, code, true),
            begun => self.ending.stage = begun,
        }
    }

    /// Whether this node will end the step, if Slurm does not. A rank must not get an error that it could ignore.
    pub(super) fn is_doomed(&self) -> bool {
        let awaits_kill = matches!(self.ending.stage, Stage::Cancelled { sign: CancelSign::Death(_), .. });
        self.ending.is_expected() || (awaits_kill && self.loss_ends_step())
    }

    pub(super) fn end_or_withhold(&mut self, report: Report) {
        match &mut self.ending.stage {
            Stage::Cancelled { withheld, .. } => _ = withheld.get_or_insert(report),
            _ => self.end(report, 1),
        }
    }

    /// Only this node can know of a cancelled step: the controller lists it as running to the last.
    /// Other ranks may outlive a SIGTERM, so where that would end the step, the controller is asked.
    pub(super) fn task_signalled(&mut self, proc: Proc, exit: Exit) {
        if exit == Exit::Signal(SIGKILL) || (exit == Exit::Signal(SIGTERM) && !self.loss_ends_step()) {
            self.spread(Broadcast::Cancelled { sign: CancelSign::Death(proc), victim: None });
        }
    }

    pub(super) fn hear_cancelled(&mut self, sign: CancelSign) -> bool {
        match &mut self.ending.stage {
            Stage::Running | Stage::Doubting { .. } => {
                self.ending.stage = Stage::Cancelled { sign, withheld: None };
                self.timers.set(Timer::Ending, self.now + CANCEL_TIME);
                true
            }
            Stage::Cancelled { sign: known, .. } => {
                sign == CancelSign::Controller && std::mem::replace(known, sign) != sign
            }
            _ => false,
        }
    }

    /// Slurm's kill has missed this node. Or it sent only a SIGTERM, perhaps long ago, and the death has another cause.
    fn outlive_cancel(&mut self, dead: Proc, withheld: Option<Report>) {
        if let Some(line) = self.ending.killed_server.take() {
            return self.fault(line);
        }
        if self.loss_ends_step() {
            let text = format!(
                "{} was killed by SIGKILL after a signal from Slurm, and other ranks ran on",
                self.world.proc(dead)
            );
            return self.end(Report::once(text), Exit::Signal(SIGKILL).code());
        }
        self.ending.stage = Stage::Running;
        if let Some(report) = withheld {
            self.end_unless_cancelled(report);
        }
    }

    pub(super) fn end_unless_cancelled(&mut self, report: Report) {
        if matches!(self.ending.stage, Stage::Running) {
            self.report_end(report, 1, true);
        }
    }

    pub(super) fn end_for_loss(&mut self, report: Report, failure: &Failure) {
        let exit = match failure {
            Failure::RankLost(_, loss) => loss.exit(),
            _ => None,
        };
        let code = exit.map_or(1, |exit| exit.code().max(1));
        let vague = matches!(failure, Failure::Incomplete(_));
        let maybe_cancelled =
            matches!(exit, Some(Exit::Signal(signal)) if CANCELLING_SIGNALS.contains(&signal));
        match self.ending.stage {
            Stage::Running | Stage::Doubting { vague: true, .. } if vague || maybe_cancelled => {
                self.ending.stage = Stage::Doubting { report, code, vague };
                self.timers.set_by(Timer::Ending, self.now + GRACE);
            }
            Stage::Running | Stage::Doubting { vague: true, .. } => self.report_end(report, code, true),
            _ => {}
        }
    }

    fn report_end(&mut self, report: Report, code: u8, unless_cancelled: bool) {
        self.timers.cancel(&Timer::Ending);
        self.ending.stage =
            Stage::Reporting { report: report.clone(), by_exit: unless_cancelled && code < 128 };
        self.outputs.push_back(Output::End { report, code, unless_cancelled });
    }

    pub(super) fn end_reported(&mut self, delivery: EndOutcome) {
        let Stage::Reporting { report, by_exit } = &self.ending.stage else { return };
        match delivery {
            EndOutcome::Printed if *by_exit => self.kill_step_soon(),
            EndOutcome::Printed => self.kill_step(),
            EndOutcome::Cancelled => {
                self.ending.stage = Stage::Running;
                self.spread(Broadcast::Cancelled { sign: CancelSign::Controller, victim: None });
            }
            EndOutcome::Undelivered => {
                self.pass_to_printer(Report::on("the step's end", &report.text), false);
                self.kill_step_soon();
            }
        }
    }

    pub(super) fn ending_timer(&mut self) {
        match &self.ending.stage {
            Stage::Doubting { report, code, .. } => self.report_end(report.clone(), *code, true),
            Stage::Cancelled { sign: CancelSign::Death(proc), withheld } if self.ranks.any_running() => {
                self.outlive_cancel(*proc, withheld.clone())
            }
            Stage::Printing => self.kill_step(),
            Stage::Aborted => self.outputs.push_back(Output::KillTasks),
            _ => {}
        }
    }

    fn kill_step_soon(&mut self) {
        self.ending.stage = Stage::Printing;
        self.timers.set(Timer::Ending, self.now + PRINT_TIME);
    }

    fn kill_step(&mut self) {
        self.outputs.push_back(Output::KillStep);
        self.spread(Broadcast::Abort);
    }

    pub(super) fn hear_abort(&mut self) -> bool {
        if self.ending.is_aborted() {
            return false;
        }
        self.ending.stage = Stage::Aborted;
        self.say_farewell();
        self.timers.set(Timer::Ending, self.now + KILL_TASKS_AFTER);
        true
    }

    /// A node's log reaches the user only while its tasks run. The report climbs to the head, and
    /// descends to the first such node, so that one node sees all reports and can drop repeats.
    pub(super) fn pass_to_printer(&mut self, report: Report, descending: bool) {
        let answers = |parent: &Peer| self.liveness.is_answering(*parent, self.now);
        if let Some(parent) = self.routes.parent().filter(|parent| !descending && answers(parent)) {
            return self.send(parent, Message::Print { report, descending });
        }
        let busy_child = self.routes.children().find(|&child| !self.completion.is_done(child));
        if !is_new(&mut self.ending.printed, &report) {
            return;
        }
        match busy_child.filter(|_| !self.ranks.any_running()) {
            Some(child) => self.send(child, Message::Print { report, descending: true }),
            None => self.outputs.push_back(Output::Print(report)),
        }
    }
}
