//! A rank that runs another PMIx program.

use fenceline_cluster_tests::Cluster;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_second_process_is_refused_and_the_rank_is_unharmed() {
    let cluster = Cluster::start(2);
    let child = format!("{} data 10", cluster.program("fence"));
    // Under recovery the ranks' bytes are relayed, and otherwise their sockets are handed to libpmix.
    for recover in ["no", "yes"] {
        let job = cluster.srun("-N2 -n4").env("SLURM_PMIX_RECOVER", recover);
        let outcome = job.program("nested", "").arg(&child).run();
        outcome.assert_code(0).assert_ranks_ok(0..4).assert_line(&["the command failed"]);
        outcome.assert_report(&["a second process tried to connect as rank 0 on n0"]);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_child_without_the_steps_variables_runs_by_itself() {
    let cluster = Cluster::start(2);
    let child =
        format!("env -i PATH=/usr/bin:/bin HOME=/tmp {} 0 >/dev/null", cluster.program("mpi_late_finalize"));
    let outcome = cluster.srun("-N2 -n2").program("nested", "").arg(&child).run();
    outcome.assert_code(0).assert_unreported().assert_ranks_ok(0..2).assert_line(&["the command succeeded"]);
}
