//! Slurm's kill reaches the nodes one by one, and no rank is blamed for it.

use crate::simulator::{Fate, Fault, Fence, Op, Plan, ms, run, secs};
use crate::stories::assert_lines;
use fenceline::step::{Failure, NodeId};
use rand::{Rng, SeedableRng, rngs::SmallRng};

/// Each node connects at its own time, and the last keeps the others waiting in a fence.
fn starting_step(rng: &mut SmallRng) -> Plan {
    let (nodes, ranks_each) = (rng.random_range(2..30), rng.random_range(1..3));
    let mut plan =
        Plan { seed: rng.random(), fence_errors_reach_all: rng.random(), ..Plan::new(nodes, ranks_each) };
    for program in &mut plan.programs {
        program.insert(0, Op::Pause(ms(rng.random_range(0..1000))));
    }
    plan.programs[nodes as usize - 1].push(Op::Pause(secs(20)));
    plan.fence(Fence::over(0..nodes * ranks_each));
    plan
}

#[test]
fn a_cancel_is_silent_whichever_node_it_reaches_first() {
    for seed in 0..300 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut plan = starting_step(rng);
        let signal = match seed % 3 {
            0 => 9,
            mode => {
                plan.set_for_job("SLURM_PMIX_RECOVER", 1);
                [9, 15][mode as usize - 1]
            }
        };
        plan.faults =
            plan.nodes().map(|node| (ms(rng.random_range(1..1900)), Fault::Cancel(node, signal))).collect();
        let history = run(&plan);
        assert_eq!(history.printed, [""; 0], "seed {seed}");
        assert!(history.fates.iter().all(|fate| matches!(fate, Fate::Finished { .. })), "seed {seed}");
    }
}

#[test]
fn ranks_that_a_cancel_misses_are_ended_too() {
    let mut plan = starting_step(&mut SmallRng::seed_from_u64(1));
    plan.faults.push((ms(1), Fault::Cancel(NodeId(0), 9)));
    let history = run(&plan);
    assert_lines(&history, &[&["on n0 was killed by SIGKILL after a signal from Slurm"]]);
    assert!(history.killed_at.unwrap() < secs(3));
    assert!(history.calls.iter().all(|call| call.failure() == Some(&Failure::Ending)));
}

#[test]
fn under_recovery_a_step_that_outlives_a_kill_reports_again() {
    let mut plan = Plan::new(3, 1);
    plan.set_for_job("SLURM_PMIX_RECOVER", 1);
    plan.programs[0].push(Op::Pause(secs(100)));
    plan.programs[2].insert(0, Op::Pause(secs(40)));
    plan.fence(Fence::over(1..3));
    plan.faults.push((secs(1), Fault::Cancel(NodeId(0), 9)));
    let history = run(&plan);
    assert_lines(&history, &[&["has waited 30 s for rank 2 on n2"]]);
    assert_eq!(history.killed_at, None);
}
