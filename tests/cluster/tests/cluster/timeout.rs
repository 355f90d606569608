//! A rank that never arrives ends the step, by name.

use fenceline_cluster_tests::Cluster;

use crate::variant::in_every_variant;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_timeout_names_a_rank_that_never_arrives() {
    in_every_variant(|v| {
        let job = v.srun().env("SLURM_PMIX_TIMEOUT", "2");
        let outcome = job.program("straggler", "connected").run();
        let culprit = format!("{} on n3", v.ranks - 1);
        outcome.assert_failed().assert_report(&["timed out after 2 s", &culprit, "(connected)"]);
        assert!(!outcome.stdout.contains("passed the fence"), "{outcome}");
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_timeout_tells_that_a_rank_never_connected() {
    let cluster = Cluster::start(4);
    let job = cluster.srun("-N4 -n4").env("SLURM_PMIX_TIMEOUT", "2");
    let outcome = job.program("straggler", "unconnected").run();
    outcome.assert_failed().assert_report(&["all 4 ranks", "rank 3 on n3", "not yet in PMIx_Init"]);
    cluster.assert_clean();
}
