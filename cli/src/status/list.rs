//! The caller's steps, a line each.

use super::{groups::parse_ranks, report::StepReport};
use crate::output;

pub const NO_STEP: &str = "No step is running.";

pub fn table(steps: &[StepReport]) -> String {
    if steps.is_empty() {
        return format!("{NO_STEP}\n");
    }
    let row = |step: &StepReport| {
        let ranks: usize = step.ranks.iter().map(|group| parse_ranks(&group.ranks).len()).sum();
        let ranks = if step.answered == step.nodes { ranks.to_string() } else { "-".into() };
        [format!("{}.{}", step.label, step.step), step.nodes.to_string(), ranks, summary(step)]
    };
    output::table(["STEP", "NODES", "RANKS", "STATE"], steps.iter().map(row))
}

fn summary(step: &StepReport) -> String {
    if step.answered == 0 {
        return "no answer: it uses another --mpi, or is starting or ending".into();
    }
    if let Some(state) = &step.paused {
        return state.clone();
    }
    let mut text = match step.waits.iter().max_by_key(|wait| wait.seconds) {
        Some(wait) if wait.likely_deadlock.is_some() => {
            format!("likely in a deadlock for {} s", wait.seconds)
        }
        Some(wait) => {
            let groups = wait
                .waiting_for
                .iter()
                .map(|group| format!("{} on {} ({})", group.ranks, group.nodes, group.state));
            format!("has waited {} s for {}", wait.seconds, Vec::from_iter(groups).join(", "))
        }
        None => {
            let counts =
                step.ranks.iter().map(|group| format!("{} {}", parse_ranks(&group.ranks).len(), group.state));
            Vec::from_iter(counts).join(", ")
        }
    };
    if step.answered < step.nodes {
        text += &format!("; only {} of the nodes answered", step.answered);
    }
    text
}
