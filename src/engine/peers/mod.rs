//! The step's tree and the failure detector.
//!
//! A peer is pinged only while something waits for it, so a healthy job sends no pings. A node whose tasks
//! have ended serves on until all have, since peers may need its data or its place in the tree.

pub mod liveness;
#[cfg(test)]
mod tests;
pub mod tree;

use super::event::{Event, Reason};
use super::timer::Timer;
use super::{context::Context, io::Output};
use crate::durations::{FIRST_COMPLETION_CHECK, LONGEST_CHECK_INTERVAL};
use crate::step::{Peer, ProcSet, Rank, StepId};
use crate::wire::{Blame, Broadcast, Message, Outcome, Report, Routed, SlowGet, StallReport};
use std::{collections::BTreeMap, mem, time::Duration};

/// Routes may loop for a moment, while nodes learn of a death one by one.
const MOST_HOPS: u8 = 64;

pub struct Peers {
    /// From the end of this node's tasks.
    completion: Option<Completion>,
    all_have_started: bool,
    /// For each peer that has pinged this node, how many deaths it has been told of.
    deaths_told: BTreeMap<Peer, usize>,
}

struct Completion {
    /// The parent that knows that this node's subtree is done. It changes when the tree does.
    told: Option<Peer>,
    check_interval: Duration,
    /// All the neighbours that this node waited for have been given up at once.
    has_been_alone: bool,
}

impl Peers {
    pub fn new(cx: &mut Context) -> Self {
        for neighbour in cx.tree.neighbours() {
            cx.output(Output::KeepLink(neighbour));
        }
        Self { completion: None, all_have_started: false, deaths_told: BTreeMap::new() }
    }

    pub fn heard_from(&mut self, cx: &mut Context, peer: Peer) {
        cx.liveness.heard_from(peer);
    }

    pub fn expect_reply(&mut self, cx: &mut Context, peer: Peer) {
        cx.liveness.expect(peer, cx.now);
    }

    /// A collective that has had all of the step's ranks shows that no node is still starting.
    pub fn collective_done(&mut self, cx: &mut Context, set: &ProcSet) {
        if !self.all_have_started && set.parts().contains(&cx.steps.everyone().parts()[0]) {
            self.all_have_started = true;
            cx.output(Output::AllStarted);
        }
    }

    pub fn forget_step(&mut self, cx: &mut Context, step: StepId) {
        cx.liveness.forget_step(step);
    }

    /// The failure detector, called at each check on a long wait. It pings the peer, reports a silence that
    /// has reached the stall time, and gives up at the timeout.
    pub fn watch(&mut self, cx: &mut Context, peer: Peer, reason: Reason) {
        if cx.liveness.expect(peer, cx.now) {
            cx.send(peer, Message::Ping);
        }
        let (silence, timeout) = (cx.silence(peer), cx.settings.timeout);
        // The hop of a get was first pinged a few checks after the get began to wait.
        let has_failed_get = matches!(reason, Reason::Get(SlowGet { failed: true, .. }));
        let unmeasured = if has_failed_get { 3 * cx.check_interval() } else { Duration::ZERO };
        let is_overdue = !silence.is_zero() && silence + unmeasured >= timeout;
        let can_go_on_without = match reason {
            Reason::Completion => true,
            Reason::Collective(_) => cx.settings.recover && cx.liveness.has_heard(peer),
            _ => cx.settings.recover,
        };
        if is_overdue && can_go_on_without {
            return cx.broadcast(Broadcast::NodeLost { peer, had_finished: false });
        }
        let words = cx.words();
        let line = match reason {
            // A get fails by itself, and ends no step.
            Reason::Get(get) => return cx.emit(Event::HopChecked(get)),
            Reason::Collective(signature) if silence >= cx.patience() => {
                let missing = vec![cx.silent_member(peer, &signature.set)];
                let stall = StallReport { waited: Some(silence), missing, unlisted: 0 };
                if is_overdue {
                    words.timed_out(&signature, timeout, &stall, None)
                } else {
                    words.stalled(&signature, &stall, None)
                }
            }
            Reason::Name(waited) if silence >= cx.patience() => {
                words.no_answer("a request for a name", waited, peer)
            }
            Reason::Descriptor(step) if is_overdue => {
                words.no_answer(&format!("a call that names step {step}"), silence, peer)
            }
            _ => return,
        };
        if is_overdue {
            self.timed_out(cx, None, Some((peer, None)), line);
        } else {
            cx.report(Report::on(words.silence_topic(peer), line));
        }
    }

    /// The peer has long been waiting for this node. If a frozen node has kept a death from it, it may be waiting
    /// for data of a round that has failed here.
    pub fn answer_ping(&mut self, cx: &mut Context, from: Peer) {
        cx.send(from, Message::Pong);
        let deaths: Vec<_> = cx.tree.dead().filter(|peer| peer.step == cx.me.step).collect();
        if !deaths.is_empty()
            && cx.status.is_healthy()
            && from.step == cx.me.step
            && self.deaths_told.insert(from, deaths.len()) != Some(deaths.len())
        {
            for peer in deaths {
                cx.send(from, Message::Broadcast(cx.tree.broadcast_of_death(peer)));
            }
        }
    }

    /// The same decision, where a collective's root has learnt of the silence from its stall probes.
    pub fn timed_out(
        &mut self,
        cx: &mut Context,
        silent: Option<Peer>,
        culprit: Option<(Peer, Option<Rank>)>,
        line: String,
    ) {
        match silent.filter(|_| cx.settings.recover) {
            Some(peer) => cx.broadcast(Broadcast::NodeLost { peer, had_finished: false }),
            None => {
                let own = culprit.filter(|(peer, _)| peer.step == cx.me.step);
                let (node, rank) = (own.map(|(peer, _)| peer.node), own.and_then(|(_, rank)| rank));
                cx.emit(Event::Blamed(Blame { outcome: Outcome::TimedOut, node, rank }));
                cx.emit(Event::EndsByTimeout(line));
            }
        }
    }

    /// The link has found that the peer's slurmstepd no longer exists. Once all tasks have ended, that is expected.
    pub fn link_gone(&mut self, cx: &mut Context, peer: Peer) {
        if !cx.status.all_tasks_ended() {
            cx.broadcast(Broadcast::NodeLost { peer, had_finished: cx.tree.is_done(peer) });
        }
    }

    /// Returns whether it is news.
    pub fn hear_node_lost(&mut self, cx: &mut Context, peer: Peer, had_finished: bool) -> bool {
        if peer == cx.me {
            cx.emit(Event::Fault(format!("the other nodes have given up on {}", cx.words().node(peer))));
        }
        let (old_head, old_neighbours) = (cx.tree.head(), cx.tree.neighbours());
        if cx.steps.descriptor(peer.step).is_none() || !cx.tree.mark_dead(peer, had_finished) {
            return false;
        }
        log::debug!(target: "loss", "{} {}", cx.words().node(peer), if had_finished { "has finished" } else { "is lost" });
        cx.output(Output::DropLink(peer));
        cx.emit(Event::NodeLost { peer, had_finished, head_changed: cx.tree.head() != old_head });
        for neighbour in cx.tree.neighbours().into_iter().filter(|peer| !old_neighbours.contains(peer)) {
            bring_up_to_date(cx, neighbour);
        }
        self.report_done(cx);
        true
    }

    /// Sends a broadcast on to the neighbours that have not had it.
    pub fn pass_on(&mut self, cx: &mut Context, from: Peer, broadcast: &Broadcast) {
        // If a loss ends the step here, the other nodes need not each report it to srun.
        let is_loss = matches!(broadcast, Broadcast::NeverConnected(..) | Broadcast::NodeLost { .. });
        if is_loss && cx.status.is_failing() {
            return;
        }
        for neighbour in cx.tree.neighbours().into_iter().filter(|&peer| peer != from) {
            cx.send(neighbour, Message::Broadcast(broadcast.clone()));
        }
    }

    pub fn forward(&mut self, cx: &mut Context, from: Peer, to: Peer, hops: u8, message: Routed) {
        if hops < MOST_HOPS && to.step == cx.me.step && !cx.tree.is_dead(to) {
            cx.send(cx.tree.next_hop(to), Message::Routed { from, to, hops: hops + 1, message });
        }
    }

    pub fn tasks_ended(&mut self, cx: &mut Context) {
        // Slurm may see the end of a task that has been given up.
        if self.completion.is_some() {
            return;
        }
        let check_interval = FIRST_COMPLETION_CHECK;
        self.completion = Some(Completion { told: None, check_interval, has_been_alone: false });
        cx.timers.set(Timer::Completion, cx.now + check_interval);
        self.report_done(cx);
    }

    pub fn child_done(&mut self, cx: &mut Context, child: Peer) {
        cx.tree.mark_done(child);
        self.report_done(cx);
    }

    /// The ends of the tasks add up along the tree, and the head announces the last.
    fn report_done(&mut self, cx: &mut Context) {
        let Some(completion) = self.completion.as_mut().filter(|_| cx.tree.busy_child().is_none()) else {
            return;
        };
        match cx.tree.parent() {
            None => cx.broadcast(Broadcast::Over),
            Some(parent) if completion.told.replace(parent) != Some(parent) => cx.send(parent, Message::Done),
            Some(_) => {}
        }
    }

    /// `scancel` cannot reach a node that has no tasks, so the node checks that its wait still has a point.
    pub fn check_completion(&mut self, cx: &mut Context) {
        let mut awaited = cx.tree.neighbours();
        awaited.retain(|&peer| !cx.tree.is_done(peer));
        for &peer in &awaited {
            self.watch(cx, peer, Reason::Completion);
        }
        let Some(completion) = &mut self.completion else { return };
        let lost = awaited.iter().filter(|&&peer| cx.silence(peer) >= cx.settings.timeout).count();
        if lost == 0 {
            if awaited.iter().any(|&peer| !cx.silence(peer).is_zero()) {
                cx.output(Output::AskIfOver);
            }
        } else if lost == awaited.len() && mem::replace(&mut completion.has_been_alone, true) {
            // The neighbours that replaced the silent ones are silent too, so the fault is this node's.
            cx.emit(Event::CutOff);
        }
        cx.timers.set(Timer::Completion, cx.now + completion.check_interval);
        completion.check_interval =
            (completion.check_interval * 2).min(cx.settings.timeout / 4).min(LONGEST_CHECK_INTERVAL);
    }

    /// A node that leaves before the step is over says so, or it would be taken for lost.
    pub fn announce_leaving(&mut self, cx: &mut Context) {
        for neighbour in cx.tree.neighbours() {
            cx.send(neighbour, Message::Broadcast(Broadcast::NodeLost { peer: cx.me, had_finished: true }));
        }
    }
}

/// A new neighbour may have missed the broadcasts that were passing through the dead node.
fn bring_up_to_date(cx: &mut Context, neighbour: Peer) {
    cx.output(Output::KeepLink(neighbour));
    let nodes = cx.tree.dead().map(|peer| cx.tree.broadcast_of_death(peer));
    let ranks = cx.losses.iter().map(|(proc, loss)| Broadcast::RankLost(proc, loss));
    let abort = cx.status.is_aborted().then_some(Broadcast::Abort);
    for broadcast in nodes.chain(ranks).chain(abort).collect::<Vec<_>>() {
        cx.send(neighbour, Message::Broadcast(broadcast));
    }
}
