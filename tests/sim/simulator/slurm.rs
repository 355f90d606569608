//! Plays srun and the controller.

use super::history::Said;
use super::{Cluster, Event, Fate, NodeEvent, ms};
use fenceline::engine::{Delivery, Input};
use fenceline::step::NodeId;
use fenceline::wire::Report;
use rand::Rng;

impl Cluster {
    pub(super) fn say(&mut self, node: NodeId, report: Report) {
        self.record(node, &report);
        if !self.plan.has_launcher {
            self.give_soon(node, Input::Unheard(report));
        } else if report.topic.is_none_or(|topic| self.topics.insert(topic)) {
            self.history.printed.push(report.text);
        }
    }

    pub(super) fn end(&mut self, node: NodeId, report: Report, code: u8, unless_cancelled: bool) {
        let delivery = if unless_cancelled && self.history.killed_at.is_some() {
            Delivery::Cancelled
        } else if self.plan.has_launcher {
            Delivery::Printed
        } else {
            Delivery::Unheard
        };
        if delivery != Delivery::Cancelled {
            self.record(node, &report);
        }
        if delivery == Delivery::Printed && self.history.exit_code.is_none() {
            self.history.exit_code = Some(code);
            self.history.printed.push(report.text);
        }
        self.give_soon(node, Input::EndReported(delivery));
    }

    fn record(&mut self, node: NodeId, report: &Report) {
        self.history.reports.push(Said { node, at: self.agenda.now(), report: report.clone() });
    }

    pub(super) fn kill_step(&mut self) {
        if self.history.killed_at.is_some() {
            return;
        }
        self.history.killed_at = Some(self.agenda.now());
        for node in self.plan.nodes() {
            if self.plan.starts[node.index()] > self.agenda.now() {
                self.history.fates[node.index()] = Fate::NeverStarted;
            }
            self.agenda.after(ms(self.rng.random_range(1..100)), Event::Node(node, NodeEvent::KillTasks));
        }
    }

    pub(super) fn ask_if_over(&mut self, node: NodeId) {
        if self.history.killed_at.is_some() {
            self.give_soon(node, Input::StepOver);
        }
    }
}
