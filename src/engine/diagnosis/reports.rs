//! Gets lines to the user: through srun, or through a node's log if srun does not take them.

use crate::engine::{context::Context, io::Output};
use crate::wire::{Message, Report, Topics};

/// A node says nothing on further topics, so that a job cannot flood the log.
const MOST_TOPICS: usize = 4096;

#[derive(Default)]
pub struct Reports {
    sent: Topics,
    printed: Topics,
}

impl Reports {
    pub fn send(&mut self, cx: &mut Context, report: Report) {
        if cx.status.allows_reports() && self.sent.count() < MOST_TOPICS && self.sent.is_first(&report) {
            cx.output(Output::Report(report));
        }
    }

    /// A node's log reaches the user only while its tasks run. The report climbs to the head, and descends
    /// to the first such node, so that one node sees all reports and can drop repeats.
    pub fn print(&mut self, cx: &mut Context, report: Report, descending: bool) {
        let parent =
            cx.tree.parent().filter(|&parent| !descending && cx.liveness.is_answering(parent, cx.now));
        if let Some(parent) = parent {
            cx.send(parent, Message::Print { report, descending });
        } else if (report.topic.is_none() || self.printed.count() < MOST_TOPICS)
            && self.printed.is_first(&report)
        {
            match cx.tree.busy_child().filter(|_| !cx.ranks.any_running()) {
                Some(child) => cx.send(child, Message::Print { report, descending: true }),
                None => cx.output(Output::Print(report)),
            }
        }
    }
}
