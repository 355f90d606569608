//! What a lost rank, node or step means for this step. `docs/troubleshooting.md` gives users the same rules.

use super::state::StepState;
use crate::engine::{context::Context, steps::table::Parent};
use crate::step::{Exit, Failure, Loss};

/// Hang-up, interrupt, kill and terminate have these numbers on every Linux.
const CANCELLING_SIGNALS: [u8; 4] = [1, 2, SIGKILL, SIGTERM];
pub const SIGKILL: u8 = 9;
pub const SIGTERM: u8 = 15;

#[derive(Debug, PartialEq)]
pub enum Consequence {
    Nothing,
    /// It matters only if a rank on this node comes to use PMIx.
    Deferred,
    /// The step ends unless all tasks of this node soon exit with 0.
    Postponed,
    /// The step goes on, and the user and the other nodes are told.
    Reported,
    /// The step ends with this code, unless the grace period shows a cancel or a better reason.
    GracePeriod {
        code: u8,
        is_vague: bool,
    },
    End {
        code: u8,
    },
}

/// `is_needed`: a collective waits for what was lost.
pub fn consequence(cx: &Context, failure: &Failure, is_needed: bool) -> Consequence {
    // The step's end has its reason already. Nodes that heard of this loss might give srun another one first.
    if !cx.status.serves_ranks() {
        return Consequence::Nothing;
    }
    let (settings, state) = (&cx.settings, &cx.status.state);
    let is_unused = !is_needed && !cx.ranks.any_connected();
    let exit = match *failure {
        // The failure of a connected step ends this one, whatever is set for lost ranks.
        Failure::StepGone(_) if settings.recover => return Consequence::Reported,
        Failure::StepGone(_) if matches!(state, StepState::Running) => return Consequence::End { code: 1 },
        Failure::StepGone(_) => return Consequence::Nothing,
        Failure::RankLost(_, Loss::Finished(_)) if !is_needed => return Consequence::Nothing,
        Failure::NodeLost(_) if is_unused => return Consequence::Deferred,
        Failure::RankLost(_, Loss::NeverConnected(exit)) if is_unused && !fails_parent(cx, exit) => {
            return Consequence::Deferred;
        }
        Failure::RankLost(_, loss) => loss.exit(),
        _ => None,
    };
    if !settings.loss_ends_step() || matches!(state, StepState::Cancelled { .. }) {
        return if settings.recover || is_needed { Consequence::Reported } else { Consequence::Nothing };
    }
    if matches!(state, StepState::GracePeriod { is_vague: false, .. }) {
        return Consequence::Nothing;
    }
    // Many programs never finalize, and Slurm's own plugin lets them go. It has no other steps, which might wait.
    let is_alone = matches!(cx.steps.parent(), Parent::None) && cx.steps.other_steps().is_empty();
    if let Failure::RankLost(_, loss) = *failure
        && settings.end_on_lost_rank.is_none()
        && is_alone
    {
        match loss {
            Loss::Unfinalized(Exit::Code(0)) if is_needed => return Consequence::Reported,
            Loss::Unfinalized(Exit::Code(0)) | Loss::Disconnected if !is_needed => {
                return Consequence::Postponed;
            }
            _ => {}
        }
    }
    let code = exit.map_or(1, |exit| exit.code().max(1));
    // libpmix does not say which rank it dropped from a collective, but that rank's exit soon will.
    let is_vague = matches!(failure, Failure::Incomplete(_));
    let may_be_cancel = matches!(exit, Some(Exit::Signal(signal)) if CANCELLING_SIGNALS.contains(&signal));
    if is_vague || may_be_cancel {
        Consequence::GracePeriod { code, is_vague }
    } else {
        Consequence::End { code }
    }
}

/// Whether a task that ends so, without ever using PMIx, is a failure of the spawn.
fn fails_parent(cx: &Context, exit: Exit) -> bool {
    match cx.steps.parent() {
        Parent::None => false,
        Parent::Exists => exit.code() != 0,
        Parent::Waits => true,
    }
}

/// For the trace.
impl std::fmt::Display for Consequence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Nothing => "nothing more is done about it",
            Self::Deferred => "that matters only if a rank here uses PMIx",
            Self::Postponed => "the step ends unless the tasks here soon exit",
            Self::Reported => "the step goes on",
            Self::GracePeriod { .. } | Self::End { .. } => "the step ends, unless Slurm has cancelled it",
        })
    }
}
