//! Gathers the step's record at its head. Nodes say nothing for it unless the site keeps a step log.

use crate::engine::{context::Context, io::EndOutcome, io::RankEvent};
use crate::step::{Exit, Failure, Loss, NodeId, Peer, Rank, Signature, text::one_line};
use crate::step_record::{Link, Stall, StepRecord};
use crate::wire::{Blame, Ending, Note, Optional, Outcome};
use fenceline_common::channel::Protocol;
use std::{collections::BTreeSet, mem::discriminant, time::Duration, time::Instant};

/// With these limits a record fits in the 8 KiB that syslog daemons take.
const MOST_OF_A_KIND: usize = 8;
const LONGEST_STALL: usize = 200;
const LONGEST_CAUSE: usize = 600;

pub struct Recorder {
    start: Instant,
    /// This node's and those from below, in the order in which they came.
    notes: Vec<Note>,
    connected_ranks: BTreeSet<Rank>,
    connected_children: BTreeSet<Peer>,
    connected_at: Option<Instant>,
    /// With the last node to enter it, and how long after the first that was.
    first_fence: Option<(Instant, Peer, Duration)>,
    has_noted_task: bool,
    blame: Option<Blame>,
    /// The end that srun is being told of. It may yet turn out to be a cancel.
    ending: Option<Ending>,
}

impl Recorder {
    pub fn new(start: Instant) -> Self {
        Self {
            start,
            notes: Vec::new(),
            connected_ranks: BTreeSet::new(),
            connected_children: BTreeSet::new(),
            connected_at: None,
            first_fence: None,
            has_noted_task: false,
            blame: None,
            ending: None,
        }
    }

    pub fn rank_changed(&mut self, cx: &mut Context, rank: Rank, event: RankEvent) {
        if cx.settings.step_log.is_none() {
            return;
        }
        let ending = match event {
            RankEvent::Connected => {
                self.connected_ranks.insert(rank);
                return self.check_connected(cx);
            }
            _ if self.has_noted_task => return,
            RankEvent::Signalled(_) => Ending { blame: Outcome::Cancelled.into(), cause: None, code: None },
            RankEvent::Exited(exit) if exit != Exit::Code(0) => Ending {
                blame: Blame { outcome: Outcome::TaskFailed, node: Some(cx.me.node), rank: Some(rank) },
                cause: Some(cx.words().task_ended(cx.proc(rank), exit)),
                code: Some(exit.code()),
            },
            _ => return,
        };
        self.has_noted_task = true;
        self.note(cx, Note::TaskEnded(ending));
    }

    fn check_connected(&mut self, cx: &mut Context) {
        if self.connected_at.is_none()
            && self.connected_ranks.len() == cx.steps.own().layout.ranks_on(cx.me.node).len()
            && cx.tree.children().all(|child| self.connected_children.contains(&child))
        {
            self.connected_at = Some(cx.now);
            cx.send_up(Optional::Note(Note::Connected));
        }
    }

    pub fn collective_done(&mut self, cx: &Context, signature: &Signature, last: Option<(Peer, Duration)>) {
        if self.first_fence.is_none() && signature.set == *cx.steps.everyone() {
            self.first_fence = last.map(|(node, delay)| (cx.now, node, delay));
        }
    }

    /// A rank's exit explains a vague loss, so it replaces that. Otherwise the first blame stands.
    pub fn blame(&mut self, blame: Blame) {
        if self.blame.is_none_or(|first| first.outcome == Outcome::RankLost && first.rank.is_none()) {
            self.blame = Some(blame);
        }
    }

    pub fn ending(&mut self, cause: String, code: u8) {
        let blame = self.blame.take().unwrap_or(Outcome::Fault.into());
        self.ending = Some(Ending { blame, cause: Some(cause), code: Some(code) });
    }

    pub fn end_reported(&mut self, cx: &mut Context, outcome: EndOutcome) {
        let Some(ending) = self.ending.take() else { return };
        let cancelled = Ending { blame: Outcome::Cancelled.into(), cause: None, code: None };
        self.note(cx, Note::StepEnded(if outcome == EndOutcome::Cancelled { cancelled } else { ending }));
    }

    pub fn hear(&mut self, cx: &mut Context, from: Peer, note: Note) {
        if note == Note::Connected {
            self.connected_children.insert(from);
            self.check_connected(cx);
        } else {
            self.note(cx, note);
        }
    }

    pub fn note(&mut self, cx: &mut Context, mut note: Note) {
        match &mut note {
            Note::Stall(_, line) => *line = one_line(line, LONGEST_STALL),
            Note::TaskEnded(Ending { cause: Some(line), .. })
            | Note::StepEnded(Ending { cause: Some(line), .. }) => *line = one_line(line, LONGEST_CAUSE),
            _ => {}
        }
        let alike = self.notes.iter().filter(|known| discriminant(*known) == discriminant(&note)).count();
        if cx.settings.step_log.is_some() && alike < MOST_OF_A_KIND && !self.notes.contains(&note) {
            self.notes.push(note.clone());
            cx.send_up(Optional::Note(note));
        }
    }

    /// Fills in what the engine knows.
    pub fn complete(&self, cx: &Context, record: &mut StepRecord) {
        let name = |node: NodeId| cx.words().node(Peer { node, ..cx.me });
        let since_start = |at: Instant| (at - self.start).as_millis() as u64;
        record.connected_ms = self.connected_at.map(since_start);
        if let Some((at, last, delay)) = self.first_fence {
            record.first_fence_ms = Some(since_start(at));
            record.last_node = Some(name(last.node));
            record.last_node_delay_ms = Some(delay.as_millis() as u64);
        }
        for note in &self.notes {
            match note {
                Note::Protocol(protocol) => record.protocols.push(protocol_name(*protocol).into()),
                Note::Stall(node, line) => {
                    record.stalls.push(Stall { node: name(*node), report: line.clone() })
                }
                Note::ThroughSlurm => record.through_slurm = true,
                Note::Blocked { from, to } => {
                    record.blocked_links.push(Link { from: name(*from), to: name(*to) })
                }
                Note::Connected | Note::TaskEnded(_) | Note::StepEnded(_) => {}
            }
        }
        let dead = cx.tree.dead().filter(|&peer| peer.step == cx.me.step && !cx.tree.had_finished(peer));
        let mut lost = BTreeSet::from_iter(dead.map(|peer| peer.node).take(MOST_OF_A_KIND));
        let outcome = if lost.is_empty() { Outcome::Completed } else { Outcome::NodeLost };
        let by_default = Blame { outcome, node: lost.first().copied(), rank: None };
        let Ending { blame, cause, code } =
            self.cause_of_end().unwrap_or(Ending { blame: by_default, cause: None, code: None });
        lost.extend(blame.node.filter(|_| blame.outcome == Outcome::NodeLost));
        record.lost_nodes = lost.into_iter().map(name).collect();
        record.outcome = outcome_name(blame.outcome).into();
        record.exit_code = if blame.outcome == Outcome::Completed { Some(0) } else { code };
        record.cause = cause;
        record.culprit_node = blame.node.map(name);
        record.culprit_rank = blame.rank.map(|rank| rank.0);
    }

    /// As in srun, a death by a signal outranks the abort that it may have provoked. The step may be killed before
    /// the dead rank's node has blamed it, so the word of the task's end counts too.
    fn cause_of_end(&self) -> Option<Ending> {
        let (mut of_step, mut of_tasks) = (Vec::new(), Vec::new());
        for note in &self.notes {
            match note {
                Note::StepEnded(ending) => of_step.push(ending),
                Note::TaskEnded(ending) => of_tasks.push(ending),
                _ => {}
            }
        }
        let first = of_step.first().copied().or(self.ending.as_ref()).or(of_tasks.first().copied())?;
        let is_signal = |ending: &&Ending| ending.code > Some(128) && ending.blame.rank != first.blame.rank;
        let is_kill = |ending: &&Ending| ending.code == Some(Exit::Signal(libc::SIGKILL as u8).code());
        let losses = of_step.into_iter().filter(|ending| ending.blame.outcome == Outcome::RankLost);
        let death = losses.chain(of_tasks.into_iter().filter(|ending| !is_kill(ending))).find(is_signal);
        Some(match death.filter(|_| first.blame.outcome == Outcome::Aborted) {
            Some(death) => {
                Ending { blame: Blame { outcome: Outcome::RankLost, ..death.blame }, ..death.clone() }
            }
            None => first.clone(),
        })
    }
}

/// Whom a loss that ends the step is put down to.
pub fn blame_for(cx: &Context, failure: &Failure) -> Blame {
    let own = |peer: Peer| (peer.step == cx.me.step).then_some(peer.node);
    match *failure {
        Failure::RankLost(proc, loss) => {
            let node = cx.steps.host_of(proc).and_then(own);
            let has_failed = matches!(loss, Loss::NeverConnected(exit) if exit != Exit::Code(0));
            let outcome = if has_failed { Outcome::TaskFailed } else { Outcome::RankLost };
            Blame { outcome, node, rank: node.and(Some(proc.rank)) }
        }
        Failure::Incomplete(peer) => Blame { outcome: Outcome::RankLost, node: own(peer), rank: None },
        Failure::NodeLost(peer) => Blame { outcome: Outcome::NodeLost, node: own(peer), rank: None },
        _ => Outcome::Fault.into(),
    }
}

fn protocol_name(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Pmix => "pmix",
        Protocol::Pmi1 => "pmi1",
        Protocol::Pmi2 => "pmi2",
    }
}

fn outcome_name(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Completed => "completed",
        Outcome::Cancelled => "cancelled",
        Outcome::TaskFailed => "task_failed",
        Outcome::Aborted => "aborted",
        Outcome::RankLost => "rank_lost",
        Outcome::NodeLost => "node_lost",
        Outcome::TimedOut => "timed_out",
        Outcome::Fault => "fault",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::testing::{context, peer};

    #[test]
    fn a_crash_outranks_the_abort_that_it_provoked_and_the_steps_kill_does_not() {
        let ending = |outcome, rank, code| Ending {
            blame: Blame { outcome, node: None, rank: Some(Rank(rank)) },
            cause: None,
            code: Some(code),
        };
        for (code, expected) in [(139, ("rank_lost", Some(5))), (137, ("aborted", Some(3)))] {
            let mut cx = context(0, &[("PMIxStepLog", "syslog")]);
            let (mut recorder, mut record) = (Recorder::new(cx.now), StepRecord::default());
            recorder.hear(&mut cx, peer(1), Note::StepEnded(ending(Outcome::Aborted, 3, 14)));
            recorder.hear(&mut cx, peer(4), Note::TaskEnded(ending(Outcome::TaskFailed, 5, code)));
            recorder.complete(&cx, &mut record);
            assert_eq!((&*record.outcome, record.culprit_rank), expected);
        }
    }
}
