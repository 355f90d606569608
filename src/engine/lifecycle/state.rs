//! The step's state, as this node sees it. `docs/architecture.md` draws the transitions.

use super::policy::SIGKILL;
use crate::step::{Exit, Loss, Proc, Settings};
use crate::wire::{Broadcast, CancelSign, Report};

#[derive(Debug, Default)]
pub(super) enum StepState {
    #[default]
    Running,
    /// Slurm is ending the step, so losses end nothing. `withheld` is the first report that would otherwise
    /// have ended the step, and does so if the ranks outlive the cancel.
    Cancelled { sign: CancelSign, withheld: Option<Report> },
    /// A loss will end the step, unless it turns out to be a cancel. A vague reason gives way to a better one.
    GracePeriod { report: Report, code: u8, is_vague: bool },
    /// srun is being told why the step ends. After a loss, other ranks may be about to print why.
    Reporting { report: Report, ranks_may_print: bool },
    /// The reason is out, and the kill waits a moment for more output.
    Printing,
    /// The step is being killed.
    Aborted,
    /// The node's tasks have ended, and no peer needs it any more.
    Finished { clean: bool },
}

#[derive(Default)]
pub struct Status {
    pub(super) state: StepState,
    pub(super) server_is_behind: bool,
    pub(super) all_tasks_ended: bool,
}

impl Status {
    /// Nothing has gone wrong, and Slurm has not cancelled the step.
    pub fn is_healthy(&self) -> bool {
        matches!(self.state, StepState::Running | StepState::Finished { clean: true })
    }

    /// Fenceline is ending the step, or is about to.
    pub fn is_failing(&self) -> bool {
        !self.is_healthy() && !matches!(self.state, StepState::Cancelled { .. })
    }

    /// Whether this node is to tell srun why the step ends, even if no task is left. Of the signals that may be a
    /// cancel, only SIGKILL counts: when Slurm sends that one it marks the tasks, but not when srun passes on Ctrl-C.
    pub fn owes_report(&self) -> bool {
        match self.state {
            StepState::GracePeriod { code, .. } => code == Exit::Signal(SIGKILL).code(),
            _ => matches!(self.state, StepState::Reporting { .. }),
        }
    }

    pub fn serves_ranks(&self) -> bool {
        matches!(self.state, StepState::Running | StepState::Cancelled { .. } | StepState::GracePeriod { .. })
    }

    pub fn is_aborted(&self) -> bool {
        matches!(self.state, StepState::Aborted)
    }

    pub fn has_finished(&self) -> bool {
        matches!(self.state, StepState::Finished { .. })
    }

    /// What goes wrong after the cause of the end, or during a cancel, is no news to the user.
    pub fn allows_reports(&self) -> bool {
        self.is_healthy() || matches!(self.state, StepState::GracePeriod { .. })
    }

    /// If the ranks are about to be killed, they must not get an error, which MPI libraries may ignore.
    pub fn withholds_errors(&self, settings: &Settings) -> bool {
        let awaits_kill = matches!(self.state, StepState::Cancelled { sign: CancelSign::Death(_), .. });
        self.is_failing() || (awaits_kill && settings.loss_ends_step())
    }

    /// On all of the step's nodes.
    pub fn all_tasks_ended(&self) -> bool {
        self.all_tasks_ended
    }

    /// Whether the PMIx server has yet to read what ranks sent a while ago.
    pub fn server_is_behind(&self) -> bool {
        self.server_is_behind
    }

    /// During a cancel the loss travels with the word of the cancel, which it could otherwise overtake.
    pub(super) fn broadcast_of_loss(&self, proc: Proc, loss: Loss) -> Broadcast {
        match self.state {
            StepState::Cancelled { sign, .. } => Broadcast::Cancelled { sign, victim: Some((proc, loss)) },
            _ => Broadcast::RankLost(proc, loss),
        }
    }
}
