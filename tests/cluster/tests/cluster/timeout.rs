//! A rank that never arrives ends the step, by name, and one that is only late does not.

use fenceline_cluster_tests::Cluster;

use crate::paused_job::PausedJob;
use crate::variant::in_every_variant;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_timeout_names_a_rank_that_never_arrives() {
    in_every_variant(|v| {
        let job = v.srun().env("SLURM_PMIX_TIMEOUT", "2");
        let outcome = job.program("straggler", "connected").run();
        // A node's only rank is known to be late.
        let state = if v.ranks == 4 { "connected" } else { "likely late" };
        let culprit = format!("waiting for rank {} on n3 ({state})", v.ranks - 1);
        outcome.assert_failed().assert_report(&["timed out after 2 s", &culprit]);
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

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn raising_the_timeout_does_not_end_a_job_that_the_sites_lets_finish() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxTimeout=5").start();
    let job = cluster.srun("-N2 -n2").env("SLURM_PMIX_TIMEOUT", "6");
    job.program("mpi_late_finalize", "10").run().assert_code(0).assert_ranks_ok(0..2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn suspended_time_does_not_count() {
    let cluster = Cluster::start(2);
    let job = PausedJob::start(&cluster, cluster.srun("-N2 -n4").env("SLURM_PMIX_TIMEOUT", "10"), 4);
    cluster.on("head", "scontrol suspend 1; sleep 18; scontrol resume 1");
    job.finish().assert_code(0).assert_unreported().assert_ranks_ok(0..4);

    // The clock runs again afterwards.
    let job = PausedJob::start(&cluster, cluster.srun("-N2 -n4").env("SLURM_PMIX_TIMEOUT", "5"), 4);
    cluster.on("head", "scontrol suspend 2; sleep 4; scontrol resume 2");
    job.running.wait().assert_failed().assert_report(&["timed out after 5 s"]);
    cluster.assert_clean();
}
