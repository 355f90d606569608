//! Who is at fault in a run, and the rules of the product that allow what a check would otherwise reject.
//!
//! Each rule has the name under which the user docs state it, under "Rules after a loss" in
//! `docs/features.md` for one step, and in `docs/dynamic-jobs.md` for several.

use crate::simulator::{self, Call, Fate, Fault, History, Op, Plan, secs};
use fenceline::collective::Shape;
use fenceline::engine::Config;
use fenceline::step::{Failure, Kind, NodeId, StepId, settings};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// The default of `PMIxStallReport`.
pub const STALL_REPORT: Duration = secs(30);
/// The default of `PMIxTimeout`.
pub const SITE_TIMEOUT: Duration = secs(300);

/// The nodes that crash, freeze, lose a rank, or start too late to go unreported.
pub fn culprits(plan: &Plan) -> BTreeSet<NodeId> {
    let lost = plan.faults.iter().filter_map(|(_, fault)| match *fault {
        Fault::Crash(node) | Fault::Freeze(node) => Some(node),
        Fault::LoseRank(rank, _) => Some(plan.node_of[rank.index()]),
        Fault::Stall(..) | Fault::Partition(..) | Fault::Sever(..) | Fault::Cancel(..) => None,
    });
    lost.chain(plan.nodes().filter(|node| plan.starts[node.index()] >= STALL_REPORT)).collect()
}

/// A plan and its history, with what follows from the two.
pub struct Run<'a> {
    pub plan: &'a Plan,
    pub history: &'a History,
    pub culprits: BTreeSet<NodeId>,
    /// When each step that loses its head, the root of its tree, does so.
    headless: BTreeMap<StepId, Duration>,
}

impl<'a> Run<'a> {
    pub fn new(plan: &'a Plan, history: &'a History) -> Self {
        let mut run = Self { plan, history, culprits: culprits(plan), headless: BTreeMap::new() };
        run.headless =
            plan.steps().filter_map(|step| Some((step, run.lost_at(head_of(plan, step))?))).collect();
        run
    }

    pub fn step_of(&self, node: NodeId) -> StepId {
        self.plan.step_of[node.index()]
    }

    /// When the node crashed or froze, if it did.
    pub fn lost_at(&self, node: NodeId) -> Option<Duration> {
        if !matches!(self.history.fates[node.index()], Fate::Crashed | Fate::Frozen) {
            return None;
        }
        let strikes =
            |fault: &Fault| matches!(*fault, Fault::Crash(victim) | Fault::Freeze(victim) if victim == node);
        self.plan.faults.iter().filter(|(_, fault)| strikes(fault)).map(|(at, _)| *at).min()
    }

    fn has_frozen_node(&self, step: StepId) -> bool {
        self.plan.nodes_of(step).any(|node| self.history.fates[node.index()] == Fate::Frozen)
    }

    fn is_headless(&self, step: StepId, time: Duration) -> bool {
        self.headless.get(&step).is_some_and(|&lost| lost <= time)
    }

    fn is_killed_by(&self, step: StepId, time: Duration) -> bool {
        self.history.kills.get(&step).is_some_and(|&killed| killed <= time)
    }

    /// A step whose tasks have all ended is not killed, though it has failed.
    fn has_failed_by(&self, step: StepId, time: Duration) -> bool {
        self.is_killed_by(step, time) || (self.has_culprit(step) && self.have_tasks_ended(step, time))
    }

    fn has_culprit(&self, step: StepId) -> bool {
        self.plan.nodes_of(step).any(|node| self.culprits.contains(&node))
    }

    fn have_tasks_ended(&self, step: StepId, time: Duration) -> bool {
        self.plan
            .nodes_of(step)
            .all(|node| self.history.tasks_ended.get(&node).is_some_and(|&ended| ended <= time))
    }

    /// Whether the step had ended by that time, or a fault of its own gives it cause to.
    pub fn has_ended(&self, step: StepId, time: Duration) -> bool {
        self.is_killed_by(step, time) || self.has_culprit(step) || self.have_tasks_ended(step, time)
    }

    /// The node's calls that were open at some moment of the last `span` before `time`.
    fn calls_open(&self, node: NodeId, time: Duration, span: Duration) -> impl Iterator<Item = &Call> {
        self.history.calls.iter().filter(move |call| {
            call.node == node
                && call.made_at <= time
                && call.answers.first().is_none_or(|(answered, _)| time <= *answered + span)
        })
    }

    /// Rule "Killed ranks": once Slurm has killed a step, a call that needs one of its ranks may fail with that
    /// rank's name. Within the step, the rank's node may be called lost instead.
    pub fn has_killed_ranks(&self, node: NodeId, time: Duration) -> bool {
        self.is_killed_by(self.step_of(node), time)
    }

    /// Rule "Parted steps": once either of two steps has lost its head, each may count the other as ended.
    pub fn are_parted(&self, one: StepId, other: StepId, time: Duration) -> bool {
        one != other && (self.is_headless(one, time) || self.is_headless(other, time))
    }

    /// Rule "Parted steps" too: a step that has not noticed the parting goes on waiting for this node, and probing it.
    pub fn is_awaited_by_parted_step(&self, node: NodeId) -> bool {
        let Some(&end) = self.history.tasks_ended.get(&node) else { return false };
        let needs_node = |call: &Call| matches!(&call.op, Op::Fence(fence) if self.plan.hosts(&fence.ranks).contains(&node));
        self.plan.nodes().any(|other| {
            self.are_parted(self.step_of(node), self.step_of(other), end)
                && self.calls_open(other, end, PROBE_AGE).any(needs_node)
        })
    }

    /// Rule "Parted steps" again: the side that has not noticed reports its wait at the site's timeout, or when
    /// a rank of the other side finalizes and exits. That side's call has failed with the end of a step from which
    /// it is parted.
    pub fn is_waited_for_in_vain(&self, node: NodeId, time: Duration) -> bool {
        let is_parted = |failure: &Failure| matches!(*failure, Failure::StepGone(step) if self.are_parted(self.step_of(node), step, time));
        time >= SITE_TIMEOUT
            && self
                .history
                .calls
                .iter()
                .any(|call| call.node == node && call.failure().is_some_and(is_parted))
    }

    /// Rule "Unannounced end": the news that a step has ended leaves through its head, and passes no frozen node
    /// of either step. Nor may it leave a step that fails before it has connected. A node that
    /// misses it finds the ended step's nodes silent.
    pub fn may_miss_end(&self, observer: StepId, ended: StepId, time: Duration) -> bool {
        let is_cut_off = self.are_parted(observer, ended, time)
            || self.has_frozen_node(observer)
            || self.has_frozen_node(ended);
        let connects = |call: &Call| {
            self.step_of(call.node) == ended
                && call.success().is_some()
                && matches!(&call.op, Op::Fence(fence) if fence.kind == Kind::Connect)
        };
        let never_met = self.has_failed_by(ended, time) && !self.history.calls.iter().any(connects);
        observer != ended && (is_cut_off || never_met) && self.has_ended(ended, time)
    }

    /// Rule "Late warning": a node that reads a message from Slurm after its sender has exited cannot connect to the
    /// sender, and may warn of that.
    pub fn has_exited(&self, node: NodeId, time: Duration) -> bool {
        self.history.tasks_ended.get(&node).is_some_and(|&ended| ended <= time)
            && matches!(self.history.fates[node.index()], Fate::Finished { .. })
    }

    /// Rule "Indirect waits": at the site's timeout, a report names a healthy node if that is itself held up in
    /// another call.
    pub fn waits_indirectly(&self, node: NodeId, time: Duration) -> bool {
        time >= SITE_TIMEOUT && self.calls_open(node, time, PROBE_AGE).next().is_some()
    }

    /// Rule "Apparent cycles": nodes that are all in collectives, some of which do not block, can be reported as a
    /// likely deadlock.
    pub fn is_apparent_cycle(&self, nodes: &[NodeId], time: Duration) -> bool {
        let fences = |node| {
            self.calls_open(node, time, PROBE_AGE).filter_map(|call| match &call.op {
                Op::Fence(fence) => Some(fence),
                _ => None,
            })
        };
        time >= STALL_REPORT
            && nodes.iter().all(|&node| fences(node).next().is_some())
            && nodes.iter().any(|&node| fences(node).any(|fence| !fence.blocking))
    }

    /// Rule "Names after a lost head": the new head rebuilds the step's names from their publishers' records.
    /// A name may be missing meanwhile, and one that was read once may come back.
    pub fn rebuilds_names(&self, step: StepId, time: Duration) -> bool {
        self.is_headless(step, time)
    }

    /// Rule "Events in transit": an event that crosses this step is not sent again if a node of the step crashes
    /// before the crash is known to all, which takes up to `detection`, or if one is frozen.
    pub fn may_drop_event(&self, step: StepId, raised: Duration, detection: Duration) -> bool {
        // A node that crashes before any link to it is up closes nothing, and so is like a frozen one.
        let is_unnoticed = |node| !self.history.linked.contains(&node);
        let drops =
            |node| self.lost_at(node).is_some_and(|lost| raised < lost + detection || is_unnoticed(node));
        self.has_frozen_node(step) || self.plan.nodes_of(step).any(drops)
    }

    /// Rule "News behind a frozen node": a frozen node passes on no news of a loss, and is itself noticed only once
    /// something waits for it. A node that has been told of any loss is no longer behind it.
    pub fn may_be_cut_off(&self, node: NodeId) -> bool {
        self.has_frozen_node(self.step_of(node)) && self.history.losses.iter().all(|&(told, _)| told != node)
    }
}

/// A report rests on a stall probe, whose answers may be this old.
const PROBE_AGE: Duration = secs(5);

fn head_of(plan: &Plan, step: StepId) -> NodeId {
    let descriptor = simulator::descriptor(plan, step);
    let settings = settings::resolve(&plan.conf, &plan.job_env).settings;
    let members = Config::members(&descriptor, &Shape::new(&settings, &descriptor.layout, &plan.switches));
    plan.node(members.peers()[0]).expect("the head is a node of the step")
}
