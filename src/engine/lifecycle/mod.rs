//! The states of the local ranks and of the step. A step that must end early first has its reason printed,
//! and is then killed.

pub mod losses;
mod policy;
pub mod ranks;
pub mod state;
#[cfg(test)]
mod tests;

use super::diagnosis::recorder::blame_for;
use super::event::Event;
use super::timer::Timer;
use super::{
    context::Context,
    io::{EndOutcome, Output, RankEvent},
};
use crate::durations::{
    ABORT_EXIT_TIME, CANCEL_TIME, GRACE_PERIOD, KILL_TASKS_AFTER, NEVER_CONNECTED_DELAY, PRINT_TIME,
    UNFINALIZED_EXIT_TIME,
};
use crate::step::{
    Exit, Failure, Kind, Loss, Peer, Proc, ProcSet, Rank, RankSet, Signature, StepDescriptor, StepId,
    text::one_line,
};
use crate::wire::{
    ABORT_TOPIC, Blame, Broadcast, CancelSign, DEATH_TOPIC, Message, OUT_OF_MEMORY, Outcome, Report, Stream,
};
use fenceline_common::{Ticket, channel::Command};
use policy::{Consequence, SIGKILL, SIGTERM};
use state::StepState;
use std::{collections::BTreeMap, mem, time::Duration};

const LONGEST_ABORT_MESSAGE: usize = 2000;

#[derive(Default)]
pub struct Lifecycle {
    fence_errors_reach_all: bool,
    tasks_ended: bool,
    /// The first loss that matters only once a local rank connects.
    deferred: Option<Failure>,
    /// The same for a fault.
    deferred_fault: Option<String>,
    /// The first rank that has left without finalizing and with no sign of failure, until that is judged.
    unfinalized: Option<Failure>,
    /// Ends the lines about this node's losses, once the kernel has killed a process here for want of memory.
    memory_remark: String,
    heard_never_connected: bool,
    /// The step is ending because libpmix dropped a rank from this collective. The next exit may tell which.
    incomplete: Option<Signature>,
    /// The line for a server that seemed to die of a cancel, in case the ranks run on.
    killed_server: Option<String>,
    /// Under a shell: the line and code for a program that has aborted, in case it does not exit by itself.
    lingering_abort: Option<(Report, u8)>,
    /// The ranks whose loss the local ranks have been told of.
    told: BTreeMap<StepId, RankSet>,
}

impl Lifecycle {
    pub fn new(fence_errors_reach_all: bool) -> Self {
        Self { fence_errors_reach_all, ..Self::default() }
    }

    pub fn set_server_behind(&mut self, cx: &mut Context, is_behind: bool) {
        cx.status.server_is_behind = is_behind;
    }

    /// srun is told as well, because the line may come from another node, which needs the lost rank.
    pub fn ran_out_of_memory(&mut self, cx: &mut Context) {
        self.memory_remark = format!("; {OUT_OF_MEMORY} on that node");
        cx.report(Report::on(OUT_OF_MEMORY, format!("{OUT_OF_MEMORY} on {}", cx.words().node(cx.me))));
    }

    pub fn rank_changed(&mut self, cx: &mut Context, rank: Rank, event: RankEvent) {
        let proc = cx.proc(rank);
        self.lingering_abort = None;
        // A program has died under a shell, which may run the next one.
        let is_forgiven = event == RankEvent::Disconnected && outlives_programs(cx);
        let event = if is_forgiven { RankEvent::Finalized } else { event };
        if let Some(loss) = cx.ranks.apply(rank, event) {
            let is_finished = matches!(loss, Loss::Finished(_));
            let needed_by = self.incomplete.take_if(|signature| is_finished && signature.set.contains(proc));
            self.act_on_loss(cx, Failure::RankLost(proc, loss), needed_by);
            return cx.emit(Event::RankExited(proc));
        }
        match event {
            // A script has outlived its program, and now shows that the program had failed.
            RankEvent::Exited(exit)
                if exit.code() != 0
                    && self.unfinalized.is_some()
                    && cx.ranks.loss(rank) == Some(Loss::Disconnected) =>
            {
                self.unfinalized = None;
                self.act_on_loss(cx, Failure::RankLost(proc, Loss::Unfinalized(exit)), None);
            }
            RankEvent::Connected => match self.deferred_fault.take() {
                Some(text) => self.fault(cx, text),
                None => self.resume_deferred_loss(cx),
            },
            // Slurm's own signal has killed the task, so the step is being cancelled. The other nodes are told,
            // since Slurm reaches them one by one. A SIGTERM is a weaker sign, because ranks can catch it and run
            // on. If the loss would end the step, it therefore takes the usual way, which asks the controller.
            RankEvent::Signalled(Exit::Signal(signal))
                if signal == SIGKILL || (signal == SIGTERM && !cx.settings.loss_ends_step()) =>
            {
                cx.broadcast(Broadcast::Cancelled { sign: CancelSign::Death(proc), victim: None })
            }
            _ => {}
        }
    }

    pub fn node_lost(&mut self, cx: &mut Context, peer: Peer, had_finished: bool) {
        if !had_finished {
            let ranks = not_yet_lost(cx, cx.steps.procs_on(peer));
            self.tell_survivors(cx, peer.step, ranks);
            self.act_on_loss(cx, Failure::NodeLost(peer), None);
        }
    }

    pub fn step_ended(&mut self, cx: &mut Context, step: &StepDescriptor, clean: bool) {
        if !clean {
            let ranks = not_yet_lost(
                cx,
                (0..step.layout.size()).map(|rank| Proc { step: step.id, rank: Rank(rank) }),
            );
            self.tell_survivors(cx, step.id, ranks);
        }
    }

    /// Every lost rank, node and connected step comes here.
    pub fn act_on_loss(&mut self, cx: &mut Context, failure: Failure, needed_by: Option<Signature>) {
        let is_local = matches!(failure, Failure::RankLost(proc, _) if cx.steps.host_of(proc) == Some(cx.me));
        let remark = if is_local { self.memory_remark.as_str() } else { "" };
        let report = |cx: &Context| {
            let mut report = cx.words().loss(&failure, needed_by.as_ref());
            report.text += remark;
            report
        };
        let cause_of_end = |cx: &Context| match failure {
            Failure::RankLost(_, loss) if matches!(loss.exit(), Some(Exit::Signal(_))) => {
                Report::on(DEATH_TOPIC, report(cx).text)
            }
            _ => report(cx),
        };
        let consequence = policy::consequence(cx, &failure, needed_by.is_some());
        if needed_by.is_some() || !matches!(failure, Failure::RankLost(_, Loss::Finished(_))) {
            log::debug!(target: "loss", "{}; {consequence}", report(cx).text);
        }
        if matches!(consequence, Consequence::GracePeriod { .. } | Consequence::End { .. }) {
            cx.emit(Event::Blamed(blame_for(cx, &failure)));
        }
        match consequence {
            Consequence::Nothing => {}
            Consequence::Deferred if self.deferred.is_some() => {}
            Consequence::Deferred => {
                if matches!(failure, Failure::RankLost(..)) {
                    cx.timers.set(Timer::NeverConnected, cx.now + NEVER_CONNECTED_DELAY);
                }
                self.deferred = Some(failure.clone());
            }
            Consequence::Postponed => {
                self.unfinalized.get_or_insert(failure.clone());
                cx.timers.set(Timer::Unfinalized, cx.now + UNFINALIZED_EXIT_TIME);
            }
            Consequence::Reported => {
                cx.report(report(cx));
                if let Failure::RankLost(proc, loss) = failure {
                    cx.broadcast(cx.status.broadcast_of_loss(proc, loss));
                }
            }
            Consequence::GracePeriod { code, is_vague } => {
                cx.status.state = StepState::GracePeriod { report: cause_of_end(cx), code, is_vague };
                cx.timers.set_by(Timer::State, cx.now + GRACE_PERIOD);
            }
            Consequence::End { code } => report_end(cx, cause_of_end(cx), code, true),
        }
        // No other node can know that libpmix has dropped a rank, and the round would wait for ever.
        if let (Failure::Incomplete(_), Some(signature)) = (&failure, needed_by) {
            if cx.status.is_failing() {
                self.incomplete = Some(signature);
            } else {
                cx.emit(Event::RoundRefused(signature, failure));
            }
        }
    }

    pub fn judge_unfinalized_exit(&mut self, cx: &mut Context) {
        let Some(failure) = self.unfinalized.take() else { return };
        let mut report = cx.words().loss(&failure, None);
        report.text += &self.memory_remark;
        match cx.status.state {
            StepState::Running if cx.ranks.all_tasks_have_exited() => cx.report(Report::on(
                "an exit without finalizing",
                format!("{}; the step goes on", report.text),
            )),
            StepState::Running | StepState::GracePeriod { is_vague: true, .. } => {
                cx.emit(Event::Blamed(blame_for(cx, &failure)));
                report_end(cx, report, 1, true)
            }
            _ => {}
        }
    }

    fn resume_deferred_loss(&mut self, cx: &mut Context) {
        if let Some(failure) = self.deferred.take_if(|_| cx.ranks.any_connected()) {
            self.act_on_loss(cx, failure, None);
        }
    }

    /// The ranks of other nodes may use PMIx, and would wait for this one.
    pub fn announce_never_connected(&mut self, cx: &mut Context) {
        if let Some(Failure::RankLost(proc, Loss::NeverConnected(exit))) = self.deferred {
            cx.broadcast(Broadcast::NeverConnected(proc, exit));
        }
    }

    /// Like the other `hear_` methods, it returns whether the broadcast is news.
    pub fn hear_never_connected(&mut self, cx: &mut Context, proc: Proc, exit: Exit) -> bool {
        if mem::replace(&mut self.heard_never_connected, true) {
            return false;
        }
        self.deferred.get_or_insert(Failure::RankLost(proc, Loss::NeverConnected(exit)));
        self.resume_deferred_loss(cx);
        true
    }

    pub fn hear_rank_lost(&mut self, cx: &mut Context, proc: Proc, loss: Loss) -> bool {
        if cx.steps.host_of(proc).is_none() || cx.losses.contains(proc) {
            return false;
        }
        cx.losses.insert(proc, loss);
        if !matches!(loss, Loss::Finished(_)) {
            self.tell_survivors(cx, proc.step, [proc.rank].into_iter().collect());
        }
        cx.emit(Event::RankLost(proc, loss));
        true
    }

    /// Each rank is told of once, though its own loss, its node's and its step's may all be heard.
    fn tell_survivors(&mut self, cx: &mut Context, step: StepId, ranks: RankSet) {
        let has_survivors = cx.settings.recover && cx.ranks.any_running();
        let Some(descriptor) = cx.steps.descriptor(step).filter(|_| has_survivors).cloned() else { return };
        let told = self.told.entry(step).or_default();
        let untold: RankSet = ranks.iter().filter(|&rank| !told.contains(rank)).collect();
        if !untold.is_empty() {
            *told = RankSet::join([mem::take(told), ranks]);
            cx.command(Command::Lost(descriptor.namespace.clone(), untold));
        }
    }

    /// Broadcasts stay within a step, so a collective's members in other steps hear of its loss this way.
    pub fn share_loss(&mut self, cx: &mut Context, set: &ProcSet) {
        if set.parts().len() < 2 {
            return;
        }
        // A lost node comes first, since only that also stops data that is on its way.
        let node = cx.lost_node_in(set).map(|peer| cx.tree.broadcast_of_death(peer));
        let rank = || cx.losses.first_in(set).map(|(proc, loss)| cx.status.broadcast_of_loss(proc, loss));
        let Some(broadcast) = node.or_else(rank) else { return };
        let Ok(tree) = cx.steps.tree_of(set) else { return };
        // The neighbours in the collective's tree are not enough: they may have finished the round.
        for peer in tree.parent().into_iter().chain(tree.children()).chain(cx.hosts_in_other_steps(set)) {
            cx.send(peer, Message::Broadcast(broadcast.clone()));
        }
    }

    /// Gives the error to every local member, or ends the step if libpmix would not.
    pub fn fail_call(&mut self, cx: &mut Context, signature: &Signature, ticket: Ticket, failure: Failure) {
        log::debug!(target: "loss", "{}", cx.words().collective_failed(signature, &failure).text);
        if cx.status.withholds_errors(&cx.settings) {
            return;
        }
        self.share_loss(cx, &signature.set);
        let would_mislead = signature.kind == Kind::Fence
            && !self.fence_errors_reach_all
            && cx.steps.members_on(cx.me, &signature.set).len() > 1;
        // A PMI client can only abort on such an error, and each would print a stack of its own first.
        if !would_mislead && !signature.kind.is_pmi() {
            if failure.is_callers_mistake() {
                cx.report(cx.words().collective_failed(signature, &failure));
            }
            return cx.answer(ticket, Err(failure));
        }
        let mut report = cx.words().collective_failed(signature, &failure);
        if would_mislead {
            report.text += "; this libpmix cannot tell that to several ranks of a node, so the step ends";
        }
        // Under recovery the loss itself has been reported on this topic, which would hide this line as a repeat.
        report.topic = report.topic.filter(|_| !cx.settings.recover);
        match &mut cx.status.state {
            StepState::Cancelled { withheld, .. } => _ = withheld.get_or_insert(report),
            _ => end(cx, report, 1),
        }
    }

    pub fn abort(&mut self, cx: &mut Context, ticket: Ticket, rank: Rank, status: i32, message: &str) {
        let mut text = format!("{} aborted with code {status}", cx.words().proc(cx.proc(rank)));
        if !message.trim().is_empty() {
            text = format!("{text}: {}", one_line(message, LONGEST_ABORT_MESSAGE));
        }
        // An exit code has eight bits, and a failure must not come out as 0.
        let code = (status as u8).max(u8::from(status != 0));
        if let StepState::Reporting { ranks_may_print, .. } = &mut cx.status.state {
            // The step is ending already, and this rank asks not to wait.
            *ranks_may_print = false;
        } else if matches!(cx.status.state, StepState::Printing) {
            cx.timers.set_by(Timer::State, cx.now + PRINT_TIME);
        } else if outlives_programs(cx) {
            // MPI libraries exit when the call returns.
            self.lingering_abort = Some((Report::once(format!("{text}, and runs on")), code));
            cx.timers.set(Timer::LingeringAbort, cx.now + ABORT_EXIT_TIME);
            cx.output(Output::Log(ticket, vec![Report { stream: Stream::Diagnosis, topic: None, text }]));
        } else {
            cx.emit(Event::Blamed(Blame {
                outcome: Outcome::Aborted,
                node: Some(cx.me.node),
                rank: Some(rank),
            }));
            let may_be_provoked = status != 0 && cx.steps.own().layout.nodes().len() > 1;
            end(cx, if may_be_provoked { Report::on(ABORT_TOPIC, text) } else { Report::once(text) }, code);
        }
    }

    pub fn end_lingering_abort(&mut self, cx: &mut Context) {
        if let Some((report, code)) = self.lingering_abort.take() {
            end(cx, report, code);
        }
    }

    pub fn fault(&mut self, cx: &mut Context, text: String) {
        end(cx, Report::once(text), 1);
    }

    pub fn fault_if_used(&mut self, cx: &mut Context, text: String) {
        if cx.ranks.any_connected() {
            self.fault(cx, text);
        } else {
            self.deferred_fault = Some(text);
        }
    }

    /// Slurm's kill may reach the server before the ranks, which then exit with errors of their own.
    pub fn server_failed(&mut self, cx: &mut Context, mut line: String, maybe_cancelled: bool) {
        line += &self.memory_remark;
        if !maybe_cancelled {
            return self.fault(cx, line);
        }
        self.killed_server = Some(line);
        let proc = cx.proc(cx.steps.own().layout.ranks_on(cx.me.node)[0]);
        cx.broadcast(Broadcast::Cancelled { sign: CancelSign::Death(proc), victim: None });
    }

    pub fn hear_cancelled(
        &mut self,
        cx: &mut Context,
        sign: CancelSign,
        victim: Option<(Proc, Loss)>,
    ) -> bool {
        let is_news = match &mut cx.status.state {
            StepState::Running | StepState::GracePeriod { .. } => {
                log::debug!(target: "loss", "Slurm is cancelling the step");
                cx.status.state = StepState::Cancelled { sign, withheld: None };
                cx.timers.set(Timer::State, cx.now + CANCEL_TIME);
                true
            }
            // The controller's word is certain, where a death was only a hint.
            StepState::Cancelled { sign: known, .. } => {
                sign == CancelSign::Controller && mem::replace(known, sign) != sign
            }
            _ => false,
        };
        victim.is_some_and(|(proc, loss)| self.hear_rank_lost(cx, proc, loss)) || is_news
    }

    pub fn end_reported(&mut self, cx: &mut Context, outcome: EndOutcome) {
        let StepState::Reporting { report, ranks_may_print } = &cx.status.state else { return };
        let has_grace = *ranks_may_print && !cx.status.all_tasks_ended;
        let grace = if has_grace { cx.settings.kill_grace } else { Duration::ZERO };
        match outcome {
            EndOutcome::Printed if grace.is_zero() => kill_step(cx),
            EndOutcome::Printed => kill_step_after(cx, grace),
            EndOutcome::Undelivered => {
                cx.emit(Event::Undelivered(Report::on("the step's end", &report.text)));
                kill_step_after(cx, grace.max(PRINT_TIME));
            }
            EndOutcome::Cancelled => {
                // The broadcast is heard here first, and takes a running step to `Cancelled`.
                cx.status.state = StepState::Running;
                cx.broadcast(Broadcast::Cancelled { sign: CancelSign::Controller, victim: None });
            }
        }
    }

    pub fn state_expired(&mut self, cx: &mut Context) {
        match &cx.status.state {
            StepState::GracePeriod { report, code, .. } => report_end(cx, report.clone(), *code, true),
            StepState::Cancelled { sign: CancelSign::Death(proc), withheld } if cx.ranks.any_running() => {
                self.outlive_cancel(cx, *proc, withheld.clone())
            }
            StepState::Printing => kill_step(cx),
            StepState::Aborted => cx.output(Output::KillTasks),
            _ => {}
        }
    }

    /// Ranks still run, long after a death that looked like a cancel. Either Slurm's kill has missed this
    /// node, or Slurm sent only a SIGTERM, perhaps long ago, and the death had another cause.
    fn outlive_cancel(&mut self, cx: &mut Context, dead: Proc, withheld: Option<Report>) {
        if let Some(line) = self.killed_server.take() {
            self.fault(cx, line);
        } else if cx.settings.loss_ends_step() {
            let who = cx.words().proc(dead);
            let text =
                format!("{who} was killed by SIGKILL after a signal from Slurm, and other ranks ran on");
            end(cx, Report::once(text), Exit::Signal(SIGKILL).code());
        } else if let Some(report) = withheld {
            report_end(cx, report, 1, true);
        } else {
            cx.status.state = StepState::Running;
        }
    }

    pub fn hear_abort(&mut self, cx: &mut Context) -> bool {
        if cx.status.is_aborted() {
            return false;
        }
        log::debug!(target: "loss", "the step is being killed");
        cx.status.state = StepState::Aborted;
        cx.timers.set(Timer::State, cx.now + KILL_TASKS_AFTER);
        cx.emit(Event::Exiting);
        true
    }

    pub fn tasks_ended(&mut self) {
        self.tasks_ended = true;
    }

    pub fn hear_over(&mut self, cx: &mut Context) -> bool {
        // No rank is left to print anything, and no kill of Slurm's is still to come.
        let is_graced = matches!(cx.status.state, StepState::GracePeriod { .. }) && cx.status.owes_report();
        if is_graced || matches!(cx.status.state, StepState::Printing) {
            cx.timers.set(Timer::State, cx.now);
        }
        !mem::replace(&mut cx.status.all_tasks_ended, true)
    }

    /// Returns whether the node has just finished. A search for other steps is seen through, so that a step
    /// which was sent an introduction also hears of this one's end.
    pub fn finish_if_due(&mut self, cx: &mut Context, is_searching: bool) -> bool {
        let is_over = cx.status.all_tasks_ended
            && cx.status.serves_ranks()
            && !cx.status.owes_report()
            && !is_searching;
        if !self.tasks_ended || !(is_over || cx.status.is_aborted()) {
            return false;
        }
        cx.status.state = StepState::Finished { clean: cx.status.is_healthy() };
        cx.emit(Event::Exiting);
        while let Some(&ticket) = cx.unanswered.first() {
            cx.answer(ticket, Err(Failure::Ending));
        }
        true
    }
}

/// Whether the step is a shell that is to outlive a program's failure. Other steps that the program has met would
/// wait for it for ever, and hear only of a whole step's end.
fn outlives_programs(cx: &Context) -> bool {
    cx.settings.is_interactive && cx.steps.other_steps().is_empty()
}

/// Those that are not known to be lost, or to have finished.
fn not_yet_lost(cx: &Context, procs: impl Iterator<Item = Proc>) -> RankSet {
    let has_finished = |proc| cx.steps.host_of(proc).is_some_and(|host| cx.tree.had_finished(host));
    procs.filter(|&proc| !cx.losses.contains(proc) && !has_finished(proc)).map(|proc| proc.rank).collect()
}

/// Ends the step for a reason that cannot be a cancel.
fn end(cx: &mut Context, report: Report, code: u8) {
    match &cx.status.state {
        // The earlier death is likely the cause of this.
        StepState::GracePeriod { report, code, is_vague: false } => {
            report_end(cx, report.clone(), *code, true)
        }
        _ if !cx.status.serves_ranks() => {}
        _ => report_end(cx, report, code, false),
    }
}

fn report_end(cx: &mut Context, report: Report, code: u8, unless_cancelled: bool) {
    cx.timers.cancel(&Timer::State);
    cx.status.state = StepState::Reporting { report: report.clone(), ranks_may_print: unless_cancelled };
    cx.emit(Event::Ending { cause: report.text.clone(), code });
    cx.output(Output::End { report, code, unless_cancelled });
}

fn kill_step_after(cx: &mut Context, time: Duration) {
    cx.status.state = StepState::Printing;
    cx.timers.set(Timer::State, cx.now + time);
}

fn kill_step(cx: &mut Context) {
    if !cx.status.all_tasks_ended {
        cx.output(Output::KillStep);
    }
    cx.broadcast(Broadcast::Abort);
}
