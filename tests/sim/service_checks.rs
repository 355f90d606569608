//! What must hold of groups, names, events, the process table and the news of losses.

use crate::checks::{Series, Verdict, culprits, require};
use crate::simulator::{Call, Fate, Fault, History, Op, Plan, secs};
use fenceline::engine::Reply;
use fenceline::step::{Failure, Kind, NodeId, Rank};
use fenceline::wire::{Persistence, Range, RankState};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Longer than all of a plan's stalls and partitions together.
const SPREADING_TIME: Duration = secs(60);

pub fn all(plan: &Plan, history: &History, series: &Series) -> Verdict {
    context_ids_are_distinct(plan, history, series)?;
    found_names_are_real(plan, history)?;
    lasting_names_are_kept(plan, history)?;
    events_come_once(plan, history)?;
    losses_are_told_once(plan, history)?;
    tables_are_whole(plan, history)
}

fn context_ids_are_distinct(plan: &Plan, history: &History, series: &Series) -> Verdict {
    let mut group_of = BTreeMap::new();
    for (group, by_node) in series.0.iter().filter(|((kind, _), _)| matches!(kind, Kind::Construct(_))) {
        let id = |call: &&Call| match call.success()? {
            (_, Reply::Collective { context_id, .. }) => Some(*context_id),
            _ => Some(None),
        };
        let ids: BTreeSet<_> = by_node.values().flatten().filter_map(id).collect();
        require!(ids.len() <= 1 && !ids.contains(&None), "{group:?} got the ids {ids:?}");
        for id in ids {
            require!(group_of.insert(id, group).is_none(), "{group:?} got another group's id");
        }
    }
    let leaders = &history.group_leaders;
    require!(leaders.is_empty() || !culprits(plan).is_empty(), "{leaders:?} kept a destructed group's id");
    Ok(())
}

fn same_step(plan: &Plan, one: &Call, other: &Call) -> bool {
    plan.step_of[one.node.index()] == plan.step_of[other.node.index()]
}

fn in_range(plan: &Plan, range: Range, one: &Call, other: &Call) -> bool {
    match range {
        Range::Process => one.rank == other.rank,
        Range::Node => one.node == other.node,
        Range::Step => same_step(plan, one, other),
        Range::Job => true,
    }
}

/// A new head makes the directory again from the publishers' records, which takes a moment.
pub fn keeps_its_head(plan: &Plan, history: &History, node: NodeId) -> bool {
    let mut nodes = plan.nodes_of(plan.step_of[node.index()]);
    let vanished = |node: NodeId| matches!(history.fates[node.index()], Fate::Crashed | Fate::Frozen);
    // With switches, any node may be the head.
    !if plan.switches.is_empty() { nodes.next().is_some_and(vanished) } else { nodes.any(vanished) }
}

fn withdrawals<'a>(history: &'a History, publish: &'a Call, key: u32) -> impl Iterator<Item = &'a Call> {
    let later = history.calls.iter().skip_while(move |call| !std::ptr::eq(*call, publish));
    later.filter(move |call| {
        call.rank == publish.rank && matches!(call.op, Op::Unpublish { key: other } if other == key)
    })
}

fn found_names_are_real(plan: &Plan, history: &History) -> Verdict {
    let mut read = BTreeSet::new();
    for lookup in &history.calls {
        let (&Op::Lookup { key, .. }, Some((_, Reply::Names(names)))) = (&lookup.op, lookup.success()) else {
            continue;
        };
        require!(names.len() == 1, "one key found {names:?}");
        let ticket: usize =
            String::from_utf8_lossy(&names[0].value).parse().map_err(|_| "a corrupt value")?;
        let publish = &history.calls[ticket];
        let Op::Publish { key: published, range, persistence } = publish.op else {
            return Err(format!("a name that nobody published: {lookup:?}"));
        };
        require!(published == key && in_range(plan, range, publish, lookup), "{lookup:?} saw {publish:?}");
        if !keeps_its_head(plan, history, publish.node) || !keeps_its_head(plan, history, lookup.node) {
            continue;
        }
        require!(publish.failure() != Some(&Failure::DuplicateName), "a refused name was found: {lookup:?}");
        let withdrawn =
            withdrawals(history, publish, key).filter_map(Call::success).any(|(at, _)| at < lookup.made_at);
        require!(!withdrawn || !same_step(plan, publish, lookup), "a withdrawn name was found: {lookup:?}");
        let is_first = read.insert((ticket, plan.step_of[lookup.node.index()]));
        require!(is_first || persistence != Persistence::FirstRead, "read twice in one step: {publish:?}");
    }
    Ok(())
}

fn lasting_names_are_kept(plan: &Plan, history: &History) -> Verdict {
    let on_key = |key| {
        history
            .calls
            .iter()
            .filter(move |call| matches!(call.op, Op::Publish { key: other, .. } if other == key))
    };
    for call in &history.calls {
        let Some((at, result)) = call.answers.first() else { continue };
        let (Op::Publish { key, .. } | Op::Lookup { key, .. }) = call.op else { continue };
        let lasts = |publish: &&Call| {
            matches!(publish.op, Op::Publish { persistence: Persistence::Step, range, .. } if in_range(plan, range, publish, call))
                && publish.success().is_some_and(|(at, _)| at < call.made_at)
                && same_step(plan, publish, call)
                && withdrawals(history, publish, key).next().is_none()
                && keeps_its_head(plan, history, publish.node)
        };
        let mut lasting = on_key(key).filter(lasts);
        let right = match (&call.op, result) {
            (Op::Publish { range, .. }, Ok(_)) => !lasting
                .any(|other| matches!(other.op, Op::Publish { range: theirs, .. } if theirs == *range)),
            (_, Err(Failure::DuplicateName)) => on_key(key).filter(|other| other.made_at <= *at).count() > 1,
            (Op::Lookup { timeout, .. }, Err(Failure::Timeout)) => {
                timeout.is_some_and(|time| call.made_at + time <= *at) && lasting.next().is_none()
            }
            // The lookup of a rank that has gone is answered so.
            (Op::Lookup { wait, .. }, Err(Failure::NotFound)) => {
                (!wait && lasting.next().is_none())
                    || culprits(plan).contains(&call.node)
                    || history.killed_at.is_some()
            }
            _ => true,
        };
        require!(right, "a wrong answer about a name: {call:?}");
    }
    Ok(())
}

fn runs_until(history: &History, node: NodeId, time: Duration) -> bool {
    history.killed_at.is_none() && history.tasks_ended.get(&node).is_some_and(|&ended| ended > time)
}

fn events_come_once(plan: &Plan, history: &History) -> Verdict {
    let heard: BTreeSet<_> = history.events.iter().copied().collect();
    require!(heard.len() == history.events.len(), "an event came twice: {:?}", history.events);
    let vanished = history.fates.iter().any(|fate| matches!(fate, Fate::Crashed | Fate::Frozen));
    for (ticket, call) in history.calls.iter().enumerate() {
        let Op::Notify { whole_job } = call.op else { continue };
        for node in plan.nodes() {
            let meant = node != call.node
                && (whole_job || plan.step_of[node.index()] == plan.step_of[call.node.index()]);
            let time = call.made_at + SPREADING_TIME;
            let owed =
                meant && !vanished && runs_until(history, node, time) && runs_until(history, call.node, time);
            let came = heard.contains(&(node, ticket));
            require!(came || !owed, "n{node} missed {call:?}");
            require!(meant || !came, "n{node} is outside the range of {call:?}");
        }
    }
    Ok(())
}

fn losses_are_told_once(plan: &Plan, history: &History) -> Verdict {
    let (told, culprits): (BTreeSet<_>, _) = (history.losses.iter().copied().collect(), culprits(plan));
    require!(told.len() == history.losses.len(), "a loss was told twice: {:?}", history.losses);
    for &(node, rank) in &told {
        let (host, step) = (plan.node_of[rank.index()], plan.proc(rank).step);
        // A step that fails is lost as a whole.
        let foreign = step != plan.step_of[node.index()] && !culprits.is_empty();
        require!(
            foreign || culprits.contains(&host) || history.killed_at.is_some(),
            "n{node} was told that rank {rank} is lost"
        );
    }
    for &(at, fault) in plan.faults.iter().filter(|_| plan.recovers()) {
        let Fault::LoseRank(rank, _) = fault else { continue };
        let host = plan.node_of[rank.index()];
        let struck = history.calls.iter().any(|call| call.node == host && call.made_at < at)
            && matches!(history.fates[host.index()], Fate::Finished { .. })
            && runs_until(history, host, at + SPREADING_TIME);
        for node in plan.nodes_of(plan.step_of[host.index()]).filter(|_| struck) {
            // A frozen node holds news back, and is noticed only once something waits for it.
            let may_be_cut_off =
                history.fates.contains(&Fate::Frozen) && !told.iter().any(|told| told.0 == node);
            let owed =
                runs_until(history, node, at + secs(900)) && !culprits.contains(&node) && !may_be_cut_off;
            require!(!owed || told.contains(&(node, rank)), "n{node} never heard that rank {rank} is lost");
        }
    }
    Ok(())
}

fn tables_are_whole(plan: &Plan, history: &History) -> Verdict {
    let calm = plan.faults.is_empty() && plan.starts.iter().all(Duration::is_zero);
    for call in &history.calls {
        let Some((_, Reply::Tasks(tasks))) = call.success() else { continue };
        let size = plan.ranks_of(plan.step_of[call.node.index()]).len() as u32;
        require!(tasks.iter().map(|task| task.rank).eq((0..size).map(Rank)), "a table lacks rows: {call:?}");
        let any_silent = tasks.iter().any(|task| matches!(task.state, RankState::Silent(_)));
        require!(!any_silent || !calm, "a table calls a sound node silent: {call:?}");
    }
    Ok(())
}
