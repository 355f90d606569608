//! One failure at a time, with the words that the user reads.

use crate::checks;
use crate::simulator::{Fault, Fence, History, Op, Plan, ms, nth_engine, peer, run, secs};
use fenceline::engine::{Input, Output};
use fenceline::step::{Exit, Failure, NodeId, Rank, RankSet, limits};
use fenceline::wire::{Message, Report};
use std::time::Instant;

/// A step in which `late` does `delay` before it joins the others in one fence.
fn with_latecomer(nodes: u32, late: usize, delay: impl FnOnce(&mut Vec<Op>)) -> Plan {
    let mut plan = Plan::new(nodes, 1);
    delay(&mut plan.programs[late]);
    plan.fence(Fence::over(0..nodes));
    plan
}

fn slow_rank(seconds: u64) -> Plan {
    with_latecomer(4, 2, |program| program.push(Op::Pause(secs(seconds))))
}

pub fn successes(history: &History) -> usize {
    history.calls.iter().filter_map(|call| call.success()).count()
}

#[track_caller]
pub fn assert_lines(history: &History, lines: &[&[&str]]) {
    let matches = |(line, parts): (&String, &&[&str])| parts.iter().all(|part| line.contains(part));
    let printed = &history.printed;
    assert!(printed.len() == lines.len() && printed.iter().zip(lines).all(matches), "{printed:#?}");
}

#[test]
fn many_nodes_exchange_data_by_each_algorithm() {
    // A ring's messages grow with the square of its length.
    for (algorithm, nodes) in [("mixed", 1000), ("tree", 1000), ("ring", 250), ("bruck", 1000)] {
        let mut plan = Plan::new(nodes, 2);
        plan.set_for_job("SLURM_PMIX_FENCE", algorithm);
        plan.fence(Fence { bytes: 4, ..Fence::over(0..2 * nodes) });
        let history = run(&plan);
        assert_eq!(
            (checks::all(&plan, &history), successes(&history)),
            (Ok(()), nodes as usize),
            "{algorithm}"
        );
    }
}

#[test]
fn a_killed_rank_ends_the_step_within_three_seconds() {
    let mut plan = slow_rank(100);
    plan.faults.push((secs(5), Fault::LoseRank(Rank(2), Exit::Signal(11))));
    let history = run(&plan);
    assert_lines(&history, &[&["rank 2 on n2 was killed by SIGSEGV"]]);
    assert_eq!((history.exit_code, successes(&history)), (Some(139), 0));
    assert!(history.killed_at.unwrap() < secs(8));
}

#[test]
fn a_rank_that_exits_before_init_ends_the_step() {
    let history =
        run(&Plan { programs: vec![vec![Op::Connect, Op::Pause(secs(60))], vec![]], ..Plan::new(2, 1) });
    assert_lines(&history, &[&["rank 1 on n1 exited with code 0 before PMIx_Init"]]);
    assert!(history.exit_code == Some(1) && history.killed_at.unwrap() < secs(3));
}

#[test]
fn a_fence_that_needs_a_finished_rank_ends_the_step() {
    let mut plan = Plan::new(4, 1);
    plan.fence(Fence::over(0..4));
    plan.programs[3].pop();
    let history = run(&plan);
    assert_lines(&history, &[&["rank 3 on n3 finalized and exited", "a fence over all 4 ranks needs it"]]);
    assert!(history.killed_at.unwrap() < secs(3));
}

#[test]
fn a_step_without_pmix_is_left_alone() {
    let programs = (0..4).map(|node| vec![Op::Pause(secs(node * 200))]).collect();
    let history = run(&Plan { programs, ..Plan::new(4, 2) });
    assert_eq!((history.printed.len(), history.killed_at), (0, None));
}

#[test]
fn survivors_learn_which_node_died() {
    let mut plan = with_latecomer(37, 5, |program| program.push(Op::Pause(secs(10))));
    plan.set_for_job("SLURM_PMIX_RECOVER", 1);
    plan.faults.push((secs(1), Fault::Crash(NodeId(5))));
    let history = run(&plan);
    let failures: Vec<_> = history.calls.iter().filter_map(|call| call.failure()).collect();
    assert_eq!(failures, [&Failure::NodeLost(peer(NodeId(5))); 36]);
    assert_lines(&history, &[&["node n5 is lost"]]);
    assert_eq!(history.killed_at, None);
}

#[test]
fn a_silent_node_is_named_and_ends_the_step_after_the_timeout() {
    for silent in 0..4 {
        let mut plan = with_latecomer(4, silent as usize, |program| program.push(Op::Pause(secs(10))));
        plan.faults.push((ms(500), Fault::Freeze(NodeId(silent))));
        let (history, name) = (run(&plan), format!("n{silent} (silent)"));
        assert_lines(&history, &[&["has waited", &name], &["timed out after 300 s", &name]]);
        assert!((secs(300)..secs(330)).contains(&history.killed_at.unwrap()));
    }
}

#[test]
fn a_late_node_is_reported_once_and_the_fence_completes() {
    let mut plan = with_latecomer(4, 3, |_| {});
    plan.starts[3] = secs(45);
    let history = run(&plan);
    assert_lines(&history, &[&["has waited 30 s for rank 3 on n3 (not started)"]]);
    assert_eq!(successes(&history), 4);
}

#[test]
fn the_sites_timeout_spares_a_rank_that_is_merely_slow() {
    assert_lines(&run(&slow_rank(290)), &[]);
    let history = run(&slow_rank(3600));
    assert_lines(&history, &[&["has waited 300 s for rank 2 on n2 (connected)"]]);
    assert_eq!((successes(&history), history.killed_at), (4, None));
}

#[test]
fn the_sites_timeout_ends_a_start_up_that_hangs() {
    let mut plan = with_latecomer(4, 2, |program| program.insert(0, Op::Pause(secs(3600))));
    plan.set_for_site("PMIxTimeout", 20);
    assert_lines(&run(&plan), &[&["timed out after 20 s", "rank 2 on n2 (not yet in PMIx_Init)"]]);
}

#[test]
fn the_jobs_timeout_bounds_every_wait() {
    let mut plan = slow_rank(3600);
    plan.set_for_job("SLURM_PMIX_TIMEOUT", 2);
    let history = run(&plan);
    assert_lines(&history, &[&["timed out after 2 s", "rank 2 on n2 (connected)"]]);
    assert!((secs(2)..secs(3)).contains(&history.killed_at.unwrap()));
}

fn impatient_callers(ranks_each: u32) -> Plan {
    let mut plan = Plan { fence_errors_reach_all: false, ..Plan::new(3, ranks_each) };
    plan.programs[1].push(Op::Pause(secs(2)));
    plan.fence(Fence { timeout: Some(secs(1)), ..Fence::over(plan.everyone()) });
    plan
}

#[test]
fn a_retry_after_a_callers_timeout_meets_the_latecomer() {
    let history = run(&impatient_callers(1));
    let failures: Vec<_> = history.calls.iter().filter_map(|call| call.failure()).collect();
    assert_eq!((failures, successes(&history)), (vec![&Failure::Timeout; 2], 3));
    assert_lines(&history, &[]);
}

#[test]
fn an_error_that_cannot_reach_all_ranks_ends_the_step() {
    let history = run(&impatient_callers(2));
    assert_lines(&history, &[&["PMIX_TIMEOUT passed", "so the step ends"]]);
    assert!(history.calls.iter().all(|call| call.failure() == Some(&Failure::Ending)));
}

#[test]
fn nodes_that_disagree_about_collecting_are_named() {
    let mut plan = Plan::new(4, 1);
    plan.fence(Fence::over(0..4));
    plan.programs[2][1] = Op::Fence(Fence { collect: false, bytes: 0, ..Fence::over(0..4) });
    let history = run(&plan);
    assert_lines(&history, &[&["the nodes disagree: n0 collects data", "n2 does not"]]);
    assert!(history.calls.iter().all(|call| matches!(call.failure(), Some(Failure::CollectMismatch { .. }))));
}

#[test]
fn a_cycle_of_waits_is_a_likely_deadlock() {
    let mut plan = Plan::new(4, 1);
    plan.set_for_job("SLURM_PMIX_TIMEOUT", 60);
    for (rank, program) in (0..).zip(&mut plan.programs) {
        let with = |other| Op::Fence(Fence::over(RankSet::from_iter([Rank(rank), Rank(other % 4)])));
        program.extend([with(rank + 1), with(rank + 3)]);
    }
    let cycle =
        "likely deadlock: rank 3 on n3 -> rank 0 on n0 -> rank 1 on n1 -> rank 2 on n2 -> rank 3 on n3";
    assert_lines(&run(&plan), &[&["has waited 30 s", cycle], &["timed out after 60 s", cycle]]);
}

#[test]
fn a_fence_over_a_rank_that_does_not_exist_is_refused() {
    let mut plan = Plan::new(1, 1);
    plan.fence(Fence::over(0..2));
    assert!(matches!(run(&plan).calls[0].failure(), Some(Failure::NoSuchRank(proc)) if proc.rank == Rank(1)));
}

#[test]
fn too_many_early_rounds_are_refused_by_name() {
    let mut plan = Plan::new(2, 17);
    plan.programs[0].push(Op::Pause(ms(500)));
    for subset in 1..=limits::EARLY_ROUNDS as u32 + 1 {
        let ranks = (0..17).filter(|bit| subset >> bit & 1 == 1).chain([17]).map(Rank);
        let fence = Fence { blocking: false, ..Fence::over(RankSet::from_iter(ranks)) };
        plan.programs[1].push(Op::Fence(fence));
    }
    // Ends the step before the fences that were let in are looked into.
    plan.faults.push((ms(400), Fault::LoseRank(Rank(0), Exit::Code(1))));
    plan.weather.longest_delay = ms(0);
    let history = run(&plan);
    assert_lines(&history, &[&["n0 is past its limit of 65536 collectives"], &["rank 0 on n0 exited"]]);
    let refusal = Failure::TooManyEarlyRounds(peer(NodeId(0)));
    assert_eq!(history.calls.iter().filter(|call| call.failure() == Some(&refusal)).count(), 1);
}

#[test]
fn a_stuck_get_names_the_silent_node_on_its_route() {
    let mut plan = Plan::new(7, 1);
    plan.set_for_job("SLURM_PMIX_TREE_WIDTH", 2);
    plan.programs[2].extend([Op::Pause(secs(1)), Op::Get { rank: Rank(5), refresh: false }]);
    plan.faults.push((ms(500), Fault::Stall(NodeId(4), secs(60))));
    let history = run(&plan);
    assert_lines(&history, &[&["a get has waited 30 s for rank 5 on n5, and n4 is silent"]]);
    assert_eq!(successes(&history), 1);
}

#[test]
fn a_get_from_a_rank_that_never_commits_is_reported_and_fails() {
    let mut plan = Plan::new(3, 1);
    plan.programs[1].push(Op::Get { rank: Rank(2), refresh: false });
    plan.programs[2].insert(0, Op::Pause(secs(400)));
    let history = run(&plan);
    assert_lines(
        &history,
        &[&["30 s for rank 2 on n2, which has committed no data"], &["300 s", "it fails"]],
    );
    assert_eq!(history.calls[0].failure(), Some(&Failure::Timeout));
}

#[test]
fn a_finished_node_blames_its_silent_child_and_serves_on() {
    let mut plan = Plan::new(3, 1);
    plan.set_for_job("SLURM_PMIX_RECOVER", 1);
    plan.programs[1].push(Op::Pause(secs(10)));
    plan.programs[2].extend([Op::Pause(secs(1000)), Op::Get { rank: Rank(0), refresh: false }]);
    plan.faults.push((secs(1), Fault::Freeze(NodeId(1))));
    let history = run(&plan);
    assert_lines(&history, &[&["node n1 is lost"]]);
    assert_eq!(successes(&history), 1);
}

#[test]
fn a_rank_that_a_failed_fence_released_is_not_blamed_for_leaving() {
    let mut plan = with_latecomer(3, 1, |program| program.push(Op::Pause(secs(100))));
    plan.set_for_job("SLURM_PMIX_RECOVER", 1);
    plan.faults.push((ms(100), Fault::Stall(NodeId(2), secs(5))));
    plan.faults.push((ms(200), Fault::LoseRank(Rank(1), Exit::Code(3))));
    assert_lines(&run(&plan), &[&["rank 1 on n1 exited with code 3"]]);
}

#[test]
fn a_report_without_a_launcher_goes_to_a_parent_that_has_just_been_pinged() {
    let (mut engine, start) = (nth_engine(&Plan::new(2, 1), 1), Instant::now());
    engine.handle(start, Input::PeerUp(peer(NodeId(0))));
    engine.handle(start, Input::TasksEnded);
    engine.handle(start + secs(1), Input::Tick);
    engine.handle(start + secs(1), Input::Undelivered(Report::once("news")));
    let last = std::iter::from_fn(|| engine.poll_output()).last();
    assert!(matches!(last, Some(Output::Send(_, Message::Print { .. }))), "{last:?}");
}
