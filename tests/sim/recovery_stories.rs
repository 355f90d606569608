//! Several losses at once, and outages that are no loss.

use crate::checks;
use crate::simulator::{Fault, Fence, Op, Plan, ms, run, secs};
use crate::stories::successes;
use fenceline::step::{NodeId, Rank};

#[test]
fn survivors_of_any_set_of_simultaneous_crashes_hear_of_all_and_go_on() {
    const NODES: u32 = 7;
    for victims in 1..(1 << NODES) - 1 {
        let (dead, alive): (Vec<_>, Vec<_>) = (0..NODES).partition(|node| victims >> node & 1 == 1);
        let mut plan = Plan::new(NODES, 1);
        plan.set_for_job("SLURM_PMIX_RECOVER", "yes");
        plan.set_for_job("SLURM_PMIX_TREE_WIDTH", 2);
        plan.fence(Fence::over(0..NODES));
        plan.programs.iter_mut().for_each(|program| program.push(Op::Pause(secs(10))));
        plan.fence(Fence::over(alive.iter().map(|&node| (node, node + 1)).collect::<Vec<_>>()));
        plan.faults.extend(dead.iter().map(|&node| (secs(1), Fault::Crash(NodeId(node)))));

        let mut history = run(&plan);
        assert_eq!(checks::all(&plan, &history), Ok(()), "{dead:?}");
        history.losses.sort();
        let expected =
            alive.iter().flat_map(|&node| dead.iter().map(move |&rank| (NodeId(node), Rank(rank))));
        assert_eq!(history.losses, Vec::from_iter(expected), "{dead:?}");
        assert!(history.tasks_ended.values().all(|&ended| ended < secs(12)), "{dead:?}");
    }
}

#[test]
fn a_network_outage_that_also_breaks_the_links_loses_no_node() {
    for seed in 0..20 {
        let mut plan = Plan { seed, ..Plan::new(4, 1) };
        plan.weather.resets = 0.5;
        for _ in 0..3 {
            plan.fence(Fence::over(0..4));
        }
        plan.faults.push((ms(seed), Fault::Partition(NodeId(seed as u32 % 4), secs(25))));
        let history = run(&plan);
        assert_eq!((successes(&history), history.killed_at), (12, None), "{:?}", history.printed);
    }
}

#[test]
fn two_nodes_that_cannot_reach_each_other_are_not_lost() {
    const NODES: u32 = 5;
    let pairs = (0..NODES).flat_map(|one| (0..one).map(move |other| (NodeId(one), NodeId(other))));
    for ((one, other), case) in pairs.flat_map(|pair| (0..16).map(move |case| (pair, case))) {
        let [rejects, recovers, is_early, is_large] = [1, 2, 4, 8].map(|bit| case & bit != 0);
        let mut plan = Plan::new(NODES, 1);
        plan.set_for_site("PMIxTimeout", 20);
        plan.set_for_job("SLURM_PMIX_RECOVER", recovers);
        plan.set_for_job("SLURM_PMIX_TREE_WIDTH", 2);
        plan.set_for_job("SLURM_PMIX_FENCE", if is_large { "bruck" } else { "mixed" });
        for _ in 0..3 {
            plan.fence(Fence { bytes: if is_large { 300_000 } else { 8 }, ..Fence::over(0..NODES) });
            plan.programs.iter_mut().for_each(|program| program.push(Op::Pause(secs(12))));
        }
        plan.faults.push((if is_early { ms(0) } else { secs(1) }, Fault::Sever(one, other, rejects)));

        let history = run(&plan);
        let context = format!("n{one} and n{other}, case {case}: {:?}", history.printed);
        assert_eq!((successes(&history), history.killed_at), (3 * NODES as usize, None), "{context}");
        assert_eq!(history.losses, [], "{context}");
        assert!(history.printed.iter().all(|line| !line.contains("lost")), "{context}");
    }
}
