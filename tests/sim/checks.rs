//! What must hold of every run of a correct program.

use crate::generate::SETTLING_TIME;
use crate::rules::Run;
use crate::simulator::history::{contribution, read_rank_data};
use crate::simulator::{Call, Fate, Fence, History, Op, Plan, secs};
use bytes::{Buf, Bytes};
use fenceline::engine::Reply;
use fenceline::step::{Failure, Kind, NodeId, RankSet};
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
    let run = Run::new(plan, history);
    crate::blame_checks::all(&run)?;
    crate::service_checks::all(&run, &series)?;
    nothing_is_left(&run)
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

/// A step that is not killed has settled once a healthy node of it has paused for longer than any timer.
fn nothing_is_left(run: &Run) -> Verdict {
    let Run { plan, history, culprits, .. } = run;
    let settles = |node: NodeId| {
        !culprits.contains(&node)
            && matches!(plan.programs[node.index()].last(), Some(Op::Pause(SETTLING_TIME)))
    };
    for (node, fate) in plan.nodes().zip(&history.fates) {
        require!(*fate != Fate::Running, "n{node} never finished");
        let step = run.step_of(node);
        let settled = !history.kills.contains_key(&step) && plan.nodes_of(step).any(settles);
        require!(
            !settled || *fate != Fate::Finished { idle: false } || run.is_awaited_by_parted_step(node),
            "n{node} still held something at the end"
        );
    }
    Ok(())
}
