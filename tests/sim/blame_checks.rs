//! Every report and every failed call has a cause in the plan, and names it.

use crate::checks::{Verdict, require};
use crate::rules::{Run, SITE_TIMEOUT};
use crate::simulator::{Call, Op, history::Said, node_name};
use fenceline::step::{Failure, Loss, NodeId, Rank, StepId, hostlist};
use std::time::Duration;

pub fn all(run: &Run) -> Verdict {
    let history = run.history;
    for said in &history.reports {
        require!(
            is_fair(run, said),
            "n{} blames the innocent at {:?}: {}",
            said.node,
            said.at,
            said.report.text
        );
    }
    require!(
        history.killed_at.is_none() || !history.reports.is_empty(),
        "the step was killed without a word"
    );
    for call in &history.calls {
        if let Some((at, Err(failure))) = call.answers.first() {
            require!(has_cause(run, call, failure, *at), "failed without cause: {call:?}");
        }
    }
    Ok(())
}

fn named_nodes(run: &Run, text: &str) -> Vec<NodeId> {
    let words = text.split(' ').map(|word| word.trim_end_matches([',', ';', ':']));
    let names: Vec<_> =
        words.filter(|word| word.starts_with('n')).filter_map(hostlist::expand).flatten().collect();
    run.plan.nodes().filter(|&node| names.contains(&node_name(node))).collect()
}

/// Whether `step` has ended, or one of the steps `observers` may count it as ended.
fn is_gone(run: &Run, observers: &[StepId], step: StepId, at: Duration) -> bool {
    run.has_ended(step, at) || observers.iter().any(|&observer| run.are_parted(observer, step, at))
}

/// A report is only text, so the text tells what it claims. The claim is then checked against the history.
fn is_fair(run: &Run, said: &Said) -> bool {
    let text = &said.report.text;
    let named = named_nodes(run, text);
    if text.contains(" cannot connect to ")
        && named.iter().any(|&node| node != said.node && run.has_exited(node, said.at))
    {
        return true;
    }
    if run.culprits.is_empty() {
        return false;
    }
    if named.iter().any(|node| run.culprits.contains(node)) {
        return true;
    }
    let own_step = run.step_of(said.node);
    if named.iter().any(|&node| run.step_of(node) == own_step && run.has_killed_ranks(node, said.at)) {
        return true;
    }
    let is_called_gone = |step: &StepId| {
        text.contains(&format!("step {step} has ended"))
            || text.starts_with(&format!("step {step}, which"))
            || text.starts_with(&format!("step {step} of this job does not answer"))
    };
    if let Some(step) = run.plan.steps().find(is_called_gone) {
        // Any step with a member in a collective may be the one that fails it.
        let takes_part = |step: &StepId| *step == own_step || text.contains(&format!(" of step {step} "));
        return is_gone(run, &Vec::from_iter(run.plan.steps().filter(takes_part)), step, said.at);
    }
    if text.contains(" was killed by SIGKILL") {
        return named.iter().any(|&node| run.has_killed_ranks(node, said.at)) || names_a_lost_rank(run, said);
    }
    if ["(silent)", " is silent", "(not started)", " is lost with "].iter().any(|claim| text.contains(claim))
        && named.iter().any(|&node| run.may_miss_end(own_step, run.step_of(node), said.at))
    {
        return true;
    }
    if let Some((_, cycle)) = text.split_once("likely deadlock: ") {
        return run.is_apparent_cycle(&named_nodes(run, cycle), said.at);
    }
    if text.contains("has waited") {
        let is_held_up =
            |&node: &NodeId| run.waits_indirectly(node, said.at) || run.is_waited_for_in_vain(node, said.at);
        return !named.is_empty() && named.iter().all(is_held_up);
    }
    if text.contains(" finalized and exited ") && text.ends_with(" needs it") && !named.is_empty() {
        return named.iter().all(|&node| run.is_waited_for_in_vain(node, said.at));
    }
    names_a_lost_rank(run, said)
}

/// The nodes of a step that has ended are forgotten, so a report may name one of its ranks without a node.
fn names_a_lost_rank(run: &Run, said: &Said) -> bool {
    let cause = said.report.text.split_once(" failed: ").map_or("", |(_, cause)| cause);
    run.plan.everyone().iter().any(|rank| {
        let proc = run.plan.proc(rank);
        cause.starts_with(&format!("rank {} of step {} ", proc.rank, proc.step))
            && may_be_lost(run, rank, said.at)
    })
}

fn may_be_lost(run: &Run, rank: Rank, at: Duration) -> bool {
    let host = run.plan.node_of[rank.index()];
    run.culprits.contains(&host) || run.has_killed_ranks(host, at)
}

fn has_cause(run: &Run, call: &Call, failure: &Failure, at: Duration) -> bool {
    let Run { plan, culprits, .. } = run;
    let own_step = run.step_of(call.node);
    match (failure, &call.op) {
        // `service_checks` judges these.
        (Failure::NotFound | Failure::Timeout, Op::Lookup { .. })
        | (Failure::NotFound, Op::Unpublish { .. })
        | (Failure::DuplicateName, Op::Publish { .. }) => true,
        (Failure::Timeout, Op::Fence(fence)) => fence.timeout.is_some_and(|time| call.made_at + time <= at),
        _ if culprits.is_empty() => false,
        (Failure::RankLost(proc, loss), Op::Fence(fence)) => {
            let rank = plan.rank(*proc);
            let has_left = matches!(loss, Loss::Finished(_))
                && run.is_waited_for_in_vain(plan.node_of[rank.index()], at);
            fence.ranks.contains(rank) && (may_be_lost(run, rank, at) || has_left)
        }
        (Failure::StepGone(step), Op::Fence(fence)) => {
            let members: Vec<_> =
                plan.hosts(&fence.ranks).into_iter().map(|node| run.step_of(node)).collect();
            members.contains(step) && is_gone(run, &members, *step, at)
        }
        (Failure::StepGone(step), _) => is_gone(run, &[own_step], *step, at),
        (Failure::NodeLost(peer), op) => plan.node(*peer).is_some_and(|node| {
            // Any step with a member in a collective may be the one that fails it.
            let observers =
                if let Op::Fence(fence) = op { plan.hosts(&fence.ranks) } else { vec![call.node] };
            culprits.contains(&node)
                || (peer.step == own_step && run.has_killed_ranks(node, at))
                || observers
                    .into_iter()
                    .any(|observer| run.may_miss_end(run.step_of(observer), peer.step, at))
        }),
        (Failure::NotFound, Op::Get { rank, .. }) => {
            let host = plan.node_of[rank.index()];
            let step = run.step_of(host);
            may_be_lost(run, *rank, at) || (step != own_step && is_gone(run, &[own_step], step, at))
        }
        (Failure::Timeout, Op::Get { .. } | Op::Publish { .. } | Op::Unpublish { .. }) => {
            let is_silent =
                |node| run.lost_at(node).is_some() || run.may_miss_end(own_step, run.step_of(node), at);
            SITE_TIMEOUT <= at && plan.nodes().any(is_silent)
        }
        (Failure::Ending, _) => run.has_ended(own_step, at),
        _ => false,
    }
}
