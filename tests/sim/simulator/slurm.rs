//! Plays srun and the controller.

use super::history::Said;
use super::{Cluster, Event, Fate, NodeEvent, Op, ms};
use fenceline::engine::{EndOutcome, Input, Ticket};
use fenceline::step::{NodeId, Rank, StepDescriptor, StepId};
use fenceline::wire::{Introduction, Report, Spawned};
use rand::Rng;
use std::sync::Arc;

impl Cluster {
    pub(super) fn say(&mut self, node: NodeId, report: Report) {
        self.record(node, &report);
        if !self.plan.has_launcher {
            self.give_soon(node, Input::Undelivered(report));
        } else if report.topic.is_none_or(|topic| self.topics.insert(topic)) {
            self.history.printed.push(report.text);
        }
    }

    pub(super) fn end(&mut self, node: NodeId, report: Report, code: u8, unless_cancelled: bool) {
        let delivery = if unless_cancelled && self.is_killed(node) {
            EndOutcome::Cancelled
        } else if self.plan.has_launcher {
            EndOutcome::Printed
        } else {
            EndOutcome::Undelivered
        };
        if delivery != EndOutcome::Cancelled {
            self.record(node, &report);
        }
        if delivery == EndOutcome::Printed && self.history.exit_code.is_none() {
            self.history.exit_code = Some(code);
            self.history.printed.push(report.text);
        }
        self.give_soon(node, Input::EndReported(delivery));
    }

    fn record(&mut self, node: NodeId, report: &Report) {
        self.history.reports.push(Said { node, at: self.agenda.now(), report: report.clone() });
    }

    pub(super) fn kill_step(&mut self, step: StepId) {
        if self.history.kills.contains_key(&step) {
            return;
        }
        self.history.kills.insert(step, self.agenda.now());
        self.history.killed_at.get_or_insert(self.agenda.now());
        for node in self.plan.nodes_of(step) {
            if self.plan.starts[node.index()] > self.agenda.now() {
                self.history.fates[node.index()] = Fate::NeverStarted;
            }
            let delay = ms(self.chance(("kill", node)).random_range(1..100));
            self.agenda.after(delay, Event::Node(node, NodeEvent::SlurmSignals(9)));
        }
    }

    fn is_killed(&self, node: NodeId) -> bool {
        self.history.kills.contains_key(&self.plan.step_of[node.index()])
    }

    /// Slurm forwards the descriptor to the first node of each step that takes it.
    pub(super) fn introduce(&mut self, node: NodeId, descriptor: Arc<StepDescriptor>, known: &[StepId]) {
        let mut reached = Vec::new();
        for step in self.plan.steps().filter(|step| !known.contains(step)) {
            let listens = |other: &NodeId| {
                self.is_running(*other) && self.plan.starts[other.index()] <= self.agenda.now()
            };
            if let Some(other) = self.plan.nodes_of(step).find(listens) {
                let introduction =
                    Introduction { job: 1, head: self.plan.peer(node), descriptor: descriptor.clone() };
                self.give_through_slurm(other, Input::Introduced(introduction));
                reached.push(step);
            }
        }
        self.give_through_slurm(node, Input::IntroductionsSent(reached));
    }

    pub(super) fn spawn(&mut self, node: NodeId, ticket: Ticket, rank: Rank) {
        let Op::Spawn(step) = self.history.calls[ticket.0 as usize].op else {
            panic!("no spawn was asked for")
        };
        let mut result = Err("there is no room".into());
        for child in self.plan.nodes_of(step) {
            self.history.fates[child.index()] = Fate::Running;
            let parent = Input::SpawnedBy { parent: self.plan.step_of[node.index()], it_waits: false };
            self.agenda.at(self.agenda.now(), Event::Node(child, NodeEvent::Input(parent)));
            self.agenda.at(self.agenda.now(), Event::Node(child, NodeEvent::Start));
            result = Ok(Spawned { step, namespace: format!("sim.{step}") });
        }
        self.give_through_slurm(node, Input::Spawned { ticket, rank, result });
    }

    fn give_through_slurm(&mut self, node: NodeId, input: Input) {
        let delay = ms(self.chance(("forward", node)).random_range(1..20));
        self.agenda.after(delay, Event::Node(node, NodeEvent::Input(input)));
    }

    pub(super) fn ask_if_over(&mut self, node: NodeId) {
        if self.is_killed(node) {
            self.give_soon(node, Input::StepOver);
        }
    }
}
