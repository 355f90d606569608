//! What must hold of every run of a correct program.

use crate::generate::SETTLING_TIME;
use crate::service_checks::keeps_its_head;
use crate::simulator::history::{Said, contribution, read_rank_data};
use crate::simulator::{Call, Fate, Fault, Fence, History, Op, Plan, node_name, secs};
use bytes::{Buf, Bytes};
use fenceline::engine::Reply;
use fenceline::step::{Failure, Kind, NodeId, RankSet, StepId, hostlist};
use std::collections::{BTreeMap, BTreeSet};

pub type Verdict = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($complaint:tt)*) => {
        if !$condition {
            return Err(format!($($complaint)*));
        }
    };
}

pub(crate) use require;

pub fn all(plan: &Plan, history: &History) -> Verdict {
    require!(!history.stormed, "messages multiplied without end");
    let series = Series::new(history);
    answered_once(history)?;
    results_are_whole(plan, history)?;
    nobody_leaves_early(plan, &series)?;
    gets_are_fresh(plan, history, &series)?;
    blame_is_fair(plan, history)?;
    crate::service_checks::all(plan, history, &series)?;
    nothing_is_left(plan, history)
}

fn fence_of(call: &Call) -> Option<&Fence> {
    match &call.op {
        Op::Fence(fence) => Some(fence),
        _ => None,
    }
}

/// Each node's calls on each set, without the withdrawn ones, so the n-th calls make the n-th round.
pub struct Series<'a>(pub BTreeMap<(&'a Kind, &'a RankSet), BTreeMap<NodeId, Vec<&'a Call>>>);

impl<'a> Series<'a> {
    fn new(history: &'a History) -> Self {
        let mut series = Self(BTreeMap::new());
        for call in history.calls.iter().filter(|call| call.failure() != Some(&Failure::Timeout)) {
            if let Some(fence) = fence_of(call) {
                series
                    .0
                    .entry((&fence.kind, &fence.ranks))
                    .or_default()
                    .entry(call.node)
                    .or_default()
                    .push(call);
            }
        }
        series
    }
}

fn answered_once(history: &History) -> Verdict {
    for call in &history.calls {
        let owed = matches!(history.fates[call.node.index()], Fate::Finished { .. });
        require!(call.answers.len() <= 1, "answered twice: {call:?}");
        require!(call.answers.len() == 1 || !owed, "never answered: {call:?}");
    }
    Ok(())
}

fn results_are_whole(plan: &Plan, history: &History) -> Verdict {
    // The members of a round that is known to be whole must all get those same bytes.
    let mut result_of = BTreeMap::<usize, Bytes>::new();
    for (ticket, call) in history.calls.iter().enumerate() {
        let (Some(fence), Some((_, Reply::Collective { data, .. }))) = (fence_of(call), call.success())
        else {
            continue;
        };
        let data = data.joined();
        if let Some(result) = result_of.get(&ticket) {
            require!(*result == data, "call {ticket} got another result than the rest of its round");
            continue;
        }
        let tickets = split_result(history, data.clone()).ok_or(format!("call {ticket} got corrupt data"))?;
        require!(fence.bytes == 0 || tickets.contains(&ticket), "call {ticket} lacks its own data");
        let mut missing: BTreeSet<_> = plan.hosts(&fence.ranks).into_iter().collect();
        let on_set = |other: &Call| {
            fence_of(other).is_some_and(|other| other.kind == fence.kind && other.ranks == fence.ranks)
        };
        for part in tickets {
            let other = &history.calls[part];
            require!(
                on_set(other) && missing.remove(&other.node),
                "call {ticket} got call {part}'s data as an extra"
            );
            require!(other.failure() != Some(&Failure::Timeout), "call {part} timed out, yet is in a result");
            require!(*result_of.entry(part).or_insert(data.clone()) == data, "call {part} is in two rounds");
        }
        for other in
            history.calls.iter().filter(|other| fence_of(other).is_some_and(|fence| fence.bytes == 0))
        {
            if on_set(other) {
                missing.remove(&other.node);
            }
        }
        require!(missing.is_empty(), "call {ticket} succeeded without the data of {missing:?}");
    }
    Ok(())
}

/// The tickets of the contributions that make up `data`, if it is exactly those.
fn split_result(history: &History, mut data: Bytes) -> Option<Vec<usize>> {
    let mut tickets = Vec::new();
    while !data.is_empty() {
        let ticket = (&data[..]).try_get_u32().ok()? as usize;
        let expected = contribution(ticket, fence_of(history.calls.get(ticket)?)?.bytes);
        if expected.is_empty() || !data.starts_with(&expected) {
            return None;
        }
        data.advance(expected.len());
        tickets.push(ticket);
    }
    Some(tickets)
}

fn nobody_leaves_early(plan: &Plan, series: &Series) -> Verdict {
    for ((_, ranks), by_node) in &series.0 {
        let hosts = plan.hosts(ranks);
        let entered = |node, round: usize| Some(by_node.get(node)?.get(round)?.made_at);
        let all_entered: Vec<_> = (0..)
            .map_while(|round| {
                hosts.iter().try_fold(secs(0), |last, node| Some(last.max(entered(node, round)?)))
            })
            .collect();
        for (node, calls) in by_node {
            for (round, (left, _)) in calls.iter().filter_map(|call| call.success()).enumerate() {
                let in_time = all_entered.get(round).is_some_and(|&entered| entered <= left);
                require!(in_time, "n{node} left round {round} over {ranks} before all had entered");
            }
        }
    }
    Ok(())
}

fn gets_are_fresh(plan: &Plan, history: &History, series: &Series) -> Verdict {
    for get in &history.calls {
        let (&Op::Get { rank, .. }, Some((_, Reply::Data(data)))) = (&get.op, get.success()) else {
            continue;
        };
        let Some((_, version)) = read_rank_data(&data.joined()).filter(|(owner, _)| *owner == rank) else {
            return Err(format!("another rank's data: {get:?}"));
        };
        for (_, by_node) in series.0.iter().filter(|((_, ranks), _)| ranks.contains(rank)) {
            let own = by_node.get(&get.node).into_iter().flatten();
            let passed = own.map(|call| {
                let blocked =
                    fence_of(call).is_some_and(|fence| fence.blocking) && call.version <= get.version;
                call.success().is_some_and(|(left, _)| left < get.made_at || (left == get.made_at && blocked))
            });
            let theirs = by_node.get(&plan.node_of[rank.index()]).into_iter().flatten();
            let promised =
                theirs.take(passed.filter(|&passed| passed).count()).map(|call| call.version).max();
            require!(
                Some(version) >= promised,
                "version {version} is older than a fence's {promised:?}: {get:?}"
            );
        }
    }
    Ok(())
}

/// The nodes that did what a job need not survive in silence.
pub fn culprits(plan: &Plan) -> BTreeSet<NodeId> {
    let lost = plan.faults.iter().filter_map(|(_, fault)| match *fault {
        Fault::Crash(node) | Fault::Freeze(node) => Some(node),
        Fault::LoseRank(rank, _) => Some(plan.node_of[rank.index()]),
        Fault::Stall(..) | Fault::Partition(..) | Fault::Cancel(..) => None,
    });
    lost.chain(plan.nodes().filter(|node| plan.starts[node.index()] >= secs(30))).collect()
}

fn named_nodes(text: &str) -> Vec<String> {
    let words = text.split(' ').map(|word| word.trim_end_matches([',', ';', ':']));
    words.filter(|word| word.starts_with('n')).filter_map(hostlist::expand).flatten().collect()
}

/// Under recovery a step may also rightly run to its end once a loss has failed its calls.
fn has_cause_to_end(plan: &Plan, history: &History, culprits: &BTreeSet<NodeId>, step: StepId) -> bool {
    let ran_out = |node: NodeId| matches!(history.fates[node.index()], Fate::Finished { .. });
    history.kills.contains_key(&step)
        || plan.nodes_of(step).any(|node| culprits.contains(&node))
        || (!culprits.is_empty() && plan.nodes_of(step).all(ran_out))
}

fn is_fair(plan: &Plan, history: &History, culprits: &BTreeSet<NodeId>, said: &Said) -> bool {
    let text = &said.report.text;
    let named = named_nodes(text);
    // At the site's timeout, ranks that a culprit holds up elsewhere are rightly said to be slow.
    let held_up = said.at >= secs(300)
        && text.contains("has waited")
        && (text.ends_with("(connected)") || text.contains("someone to publish"));
    // Calls that do not block can look like a cycle while a culprit holds them up.
    let may_queue = history.calls.iter().filter_map(fence_of).any(|fence| !fence.blocking);
    let excused = held_up || (may_queue && said.at >= secs(30) && text.contains("likely deadlock"));
    // A step that has ended is forgotten, and with it the names of its nodes.
    let names_only = |step: StepId| {
        let cause = text.split(" failed: ").nth(1);
        cause.is_some_and(|cause| cause.contains(&format!(" of step {step} ")) && !cause.contains(" on "))
    };
    let blames = |step| {
        text.contains(&format!("step {step} has ended")) || text.starts_with(&format!("step {step}, which"))
    };
    culprits
        .iter()
        .any(|&node| excused || named.contains(&node_name(node)) || names_only(plan.step_of[node.index()]))
        || plan.steps().any(|step| blames(step) && has_cause_to_end(plan, history, culprits, step))
}

/// Steps are joined by their heads, so to the others a step that loses its head has ended.
fn steps_have_parted(plan: &Plan, history: &History) -> bool {
    plan.steps().count() > 1 && plan.nodes().any(|node| !keeps_its_head(plan, history, node))
}

fn blame_is_fair(plan: &Plan, history: &History) -> Verdict {
    let culprits = culprits(plan);
    if steps_have_parted(plan, history) {
        return Ok(());
    }
    let before_the_kill = |at| history.killed_at.is_none_or(|killed| at <= killed);
    for said in history.reports.iter().filter(|said| before_the_kill(said.at)) {
        let fair = is_fair(plan, history, &culprits, said);
        require!(fair, "n{} blames the innocent at {:?}: {}", said.node, said.at, said.report.text);
    }
    require!(
        history.killed_at.is_none() || !history.reports.is_empty(),
        "the step was killed without a word"
    );
    for call in &history.calls {
        let Some((at, Err(failure))) = call.answers.first().filter(|answer| before_the_kill(answer.0)) else {
            continue;
        };
        let fair = match (failure, &call.op) {
            (Failure::Timeout, Op::Fence(fence)) => {
                fence.timeout.is_some_and(|time| call.made_at + time <= *at)
            }
            (Failure::RankLost(proc, _), Op::Fence(fence)) => {
                let rank = plan.rank(*proc);
                fence.ranks.contains(rank) && culprits.contains(&plan.node_of[rank.index()])
            }
            (Failure::StepGone(step), _) => has_cause_to_end(plan, history, &culprits, *step),
            // The checks on names judge these.
            (Failure::NotFound | Failure::Timeout, Op::Lookup { .. })
            | (Failure::NotFound, Op::Unpublish { .. })
            | (Failure::DuplicateName, Op::Publish { .. }) => true,
            (Failure::NodeLost(peer), _) => plan.node(*peer).is_some_and(|node| culprits.contains(&node)),
            (Failure::NotFound, Op::Get { rank, .. }) => {
                let (host, step) = (plan.node_of[rank.index()], plan.proc(*rank).step);
                culprits.contains(&host) || (step != plan.step_of[call.node.index()] && !culprits.is_empty())
            }
            (Failure::Timeout, Op::Get { .. } | Op::Publish { .. } | Op::Unpublish { .. })
            | (Failure::Ending, _) => !culprits.is_empty(),
            _ => false,
        };
        require!(fair, "failed without cause: {call:?}");
    }
    Ok(())
}

fn nothing_is_left(plan: &Plan, history: &History) -> Verdict {
    let settles = |node: NodeId| matches!(plan.programs[node.index()].last(), Some(Op::Pause(SETTLING_TIME)));
    let culprits = culprits(plan);
    let vanished = history.fates.iter().any(|fate| matches!(fate, Fate::Frozen | Fate::Crashed));
    let settled = history.killed_at.is_none()
        && !steps_have_parted(plan, history)
        && plan.nodes().any(|node| settles(node) && !culprits.contains(&node))
        && (!vanished || history.calls.iter().all(|call| call.failure() != Some(&Failure::Ending)));
    for (node, fate) in plan.nodes().zip(&history.fates) {
        require!(*fate != Fate::Running, "n{node} never finished");
        require!(
            !settled
                || plan.steps().count() > 1 && (!settles(node) || culprits.contains(&node))
                || *fate != Fate::Finished { idle: false },
            "n{node} still held something at the end"
        );
    }
    Ok(())
}
