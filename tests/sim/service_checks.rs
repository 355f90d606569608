//! What must hold of groups, names, events, the process table and the news of losses.

use crate::checks::{Series, Verdict, require};
use crate::rules::Run;
use crate::simulator::{Call, Fate, Fault, History, Op, Plan, secs};
use fenceline::engine::Reply;
use fenceline::step::{Failure, Kind, NodeId, Rank};
use fenceline::wire::{Persistence, Range, RankState};
use std::collections::{BTreeMap, BTreeSet};
use std::{sync::Arc, time::Duration};

/// Longer than all of a plan's stalls and partitions together.
const SPREADING_TIME: Duration = secs(60);

pub fn all(run: &Run, series: &Series) -> Verdict {
    context_ids_are_distinct(run, series)?;
    found_names_are_real(run)?;
    lasting_names_are_kept(run)?;
    events_come_once(run)?;
    losses_are_told_once(run)?;
    tables_are_whole(run)
}

fn context_ids_are_distinct(run: &Run, series: &Series) -> Verdict {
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
    // A leader holds an id only while a group that it has entered is not destructed.
    for &leader in &run.history.group_leaders {
        let calls = |kind: Kind| {
            run.history.calls.iter().filter(move |call| {
                call.node == leader && matches!(&call.op, Op::Fence(fence) if fence.kind == kind)
            })
        };
        let is_alive = |name: &Arc<str>| {
            calls(Kind::Construct(name.clone())).next().is_some()
                && calls(Kind::Destruct(name.clone())).all(|call| call.success().is_none())
        };
        let mut names = series
            .0
            .keys()
            .filter_map(|(kind, _)| if let Kind::Construct(name) = kind { Some(name) } else { None });
        require!(names.any(is_alive), "n{leader} kept a destructed group's id");
    }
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

fn withdrawals<'a>(history: &'a History, publish: &'a Call, key: u32) -> impl Iterator<Item = &'a Call> {
    let later = history.calls.iter().skip_while(move |call| !std::ptr::eq(*call, publish));
    later.filter(move |call| {
        call.rank == publish.rank && matches!(call.op, Op::Unpublish { key: other } if other == key)
    })
}

fn found_names_are_real(run: &Run) -> Verdict {
    let Run { plan, history, .. } = run;
    let mut read = BTreeSet::new();
    for lookup in &history.calls {
        let (&Op::Lookup { key, .. }, Some((at, Reply::Names(names)))) = (&lookup.op, lookup.success())
        else {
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
        require!(publish.failure() != Some(&Failure::DuplicateName), "a refused name was found: {lookup:?}");
        let withdrawn =
            withdrawals(history, publish, key).filter_map(Call::success).any(|(at, _)| at < lookup.made_at);
        require!(!withdrawn || !same_step(plan, publish, lookup), "a withdrawn name was found: {lookup:?}");
        let rebuilds = [publish, lookup].iter().any(|call| run.rebuilds_names(run.step_of(call.node), at));
        let is_first = read.insert((ticket, plan.step_of[lookup.node.index()]));
        require!(
            is_first || persistence != Persistence::FirstRead || rebuilds,
            "read twice in one step: {publish:?}"
        );
    }
    Ok(())
}

fn lasting_names_are_kept(run: &Run) -> Verdict {
    let Run { plan, history, .. } = run;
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
                && !run.rebuilds_names(run.step_of(publish.node), *at)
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
                    || run.culprits.contains(&call.node)
                    || history.kills.contains_key(&run.step_of(call.node))
            }
            _ => true,
        };
        require!(right, "a wrong answer about a name: {call:?}");
    }
    Ok(())
}

fn runs_until(run: &Run, node: NodeId, time: Duration) -> bool {
    !run.history.kills.contains_key(&run.step_of(node))
        && run.history.tasks_ended.get(&node).is_some_and(|&ended| ended > time)
}

fn events_come_once(run: &Run) -> Verdict {
    let Run { plan, history, .. } = run;
    let heard: BTreeSet<_> = history.events.iter().copied().collect();
    require!(heard.len() == history.events.len(), "an event came twice: {:?}", history.events);

    for (ticket, call) in history.calls.iter().enumerate() {
        let Op::Notify { whole_job } = call.op else { continue };
        for node in plan.nodes() {
            let meant = node != call.node
                && (whole_job || plan.step_of[node.index()] == plan.step_of[call.node.index()]);
            let time = call.made_at + SPREADING_TIME;
            let (from, to) = (run.step_of(call.node), run.step_of(node));
            let may_miss = run.are_parted(from, to, time)
                || [from, to].iter().any(|&step| run.may_drop_event(step, call.made_at, SPREADING_TIME));
            let owed = meant && !may_miss && runs_until(run, node, time) && runs_until(run, call.node, time);
            let came = heard.contains(&(node, ticket));
            require!(came || !owed, "n{node} missed {call:?}");
            require!(meant || !came, "n{node} is outside the range of {call:?}");
        }
    }
    Ok(())
}

fn losses_are_told_once(run: &Run) -> Verdict {
    let Run { plan, history, .. } = run;
    let told: BTreeSet<_> = history.losses.iter().copied().collect();
    let culprits = &run.culprits;
    require!(told.len() == history.losses.len(), "a loss was told twice: {:?}", history.losses);
    for &(node, rank) in &told {
        let (host, step) = (plan.node_of[rank.index()], plan.proc(rank).step);
        // A step that fails is lost as a whole.
        let own_step = run.step_of(node);
        let has_failed = plan.nodes_of(step).any(|node| culprits.contains(&node));
        let foreign = step != own_step
            && (has_failed
                || run.are_parted(own_step, step, Duration::MAX)
                || run.may_miss_end(own_step, step, Duration::MAX));
        require!(
            foreign || culprits.contains(&host) || history.kills.contains_key(&step),
            "n{node} was told that rank {rank} is lost"
        );
    }
    for &(at, fault) in plan.faults.iter().filter(|_| plan.recovers()) {
        let Fault::LoseRank(rank, _) = fault else { continue };
        let host = plan.node_of[rank.index()];
        let struck = history.calls.iter().any(|call| call.node == host && call.made_at < at)
            && matches!(history.fates[host.index()], Fate::Finished { .. })
            && runs_until(run, host, at + SPREADING_TIME);
        for node in plan.nodes_of(plan.step_of[host.index()]).filter(|_| struck) {
            let owed = runs_until(run, node, at + secs(900))
                && !culprits.contains(&node)
                && !run.may_be_cut_off(node);
            require!(!owed || told.contains(&(node, rank)), "n{node} never heard that rank {rank} is lost");
        }
    }
    Ok(())
}

fn tables_are_whole(run: &Run) -> Verdict {
    let Run { plan, history, .. } = run;
    let calm = plan.faults.iter().all(|(_, fault)| matches!(fault, Fault::LoseRank(..)))
        && plan.starts.iter().all(Duration::is_zero);
    for call in &history.calls {
        let Some((_, Reply::Tasks(tasks))) = call.success() else { continue };
        let size = plan.ranks_of(plan.step_of[call.node.index()]).len() as u32;
        require!(tasks.iter().map(|task| task.rank).eq((0..size).map(Rank)), "a table lacks rows: {call:?}");
        let any_silent = tasks.iter().any(|task| matches!(task.state, RankState::Silent(_)));
        require!(!any_silent || !calm, "a table calls a sound node silent: {call:?}");
    }
    Ok(())
}
