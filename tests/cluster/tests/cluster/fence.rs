//! Fences carry the right bytes to the right ranks, and hold every rank until all have come.

use fenceline_cluster_tests::Cluster;

use crate::variant::{in_every_variant, list};

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn every_rank_reads_every_ranks_exact_bytes() {
    in_every_variant(|v| {
        v.srun().program("fence", "data 1 100 4096 65537 1000000").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn two_hundred_fences_overwrite_one_key() {
    in_every_variant(|v| {
        v.srun().limit(180).program("fence", "overwrite 200").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn nobody_leaves_before_a_late_rank_enters() {
    in_every_variant(|v| {
        v.srun().program("fence", "late").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn two_listed_ranks_on_two_nodes_meet() {
    let cluster = Cluster::start(2);
    cluster.srun("-N2 -n2").program("fence", "sets 0,1").run().assert_ok(2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn odd_and_even_ranks_fence_at_once() {
    in_every_variant(|v| {
        let [even, odd] = [0, 1].map(|first| list((first..v.ranks).step_by(2)));
        v.srun().program("fence", &format!("sets {even} {odd}")).run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn sets_may_leave_nodes_out() {
    in_every_variant(|v| {
        // Placed cyclically, rank r is on node r % 4.
        let without_first_node = list((0..v.ranks).filter(|rank| rank % 4 != 0));
        let sets = format!("sets 0,1 3,1 {without_first_node} 2 0,3");
        v.srun().args("-m cyclic").program("fence", &sets).run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_wildcard_meets_the_full_list() {
    in_every_variant(|v| {
        v.srun().program("fence", "spellings").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn non_blocking_fences_with_both_neighbours_complete() {
    in_every_variant(|v| {
        v.srun().program("fence", "neighbours").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn two_programs_run_one_after_the_other_in_one_step() {
    in_every_variant(|v| {
        v.srun().program("twice.sh", &v.cluster.program("fence")).run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_step_on_one_node_fences() {
    let cluster = Cluster::start(1);
    for ranks in [1, 3] {
        cluster.srun(&format!("-n{ranks}")).program("fence", "data 1024").run().assert_ok(ranks);
    }
}
