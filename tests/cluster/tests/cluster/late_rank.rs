//! Which of a node's ranks a hung fence waits for.

use fenceline_cluster_tests::{Cluster, Job};

use crate::status::status_with;

fn bounded<'a>(cluster: &'a Cluster, options: &str) -> Job<'a> {
    cluster.srun(options).env("SLURM_PMIX_TIMEOUT", "4")
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_timeout_names_the_late_rank_on_a_full_node() {
    let cluster = Cluster::builder(2).cpus(128).start();
    let job = cluster.srun("-N2 --ntasks-per-node=128").env("SLURM_PMIX_TIMEOUT", "20").limit(120);
    let outcome = job.program("hang", "late 200").run();
    outcome
        .assert_failed()
        .assert_report(&["timed out after 20 s, waiting for rank 200 on n1 (likely late)"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_late_rank_is_named_where_no_node_has_entered() {
    let cluster = Cluster::builder(2).cpus(8).start();
    let outcome = bounded(&cluster, "-N1 -n8").program("hang", "late 5").run();
    outcome
        .assert_failed()
        .assert_report(&["a call of ranks 0-4,6-7 on n0 timed out", "needs rank 5 on n0 (likely late)"]);

    let job = cluster.srun("-N2 --ntasks-per-node=4").program("hang", "late 1 6").spawn();
    status_with(&cluster, "nobody", "2", "WAITS FOR").assert_line(&["1,6 n[0-1] likely late"]);
    status_with(&cluster, "nobody", "", "has waited")
        .assert_line(&["2.0 2 8", "for 1,6 on n[0-1] (likely late)"]);
    cluster.run("scancel 2");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_fence_that_needs_a_rank_which_has_finalized_and_exited_is_reported() {
    let cluster = Cluster::start(1);
    let job = cluster.srun("-n3").program("hang", "exited 1").spawn();
    let line = job.wait_for_report();
    assert!(line.ends_with("likely in a fence that needs rank 1 on n0 (finalized and exited)"), "{line}");
    cluster.run("scancel 1");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_deadlock_names_ranks_and_not_their_nodes() {
    let cluster = Cluster::start(2);
    let outcome = bounded(&cluster, "-N2 --ntasks-per-node=3").program("hang", "cycle").run();
    outcome.assert_failed().assert_report(&["likely deadlock: ", "rank 0 on n0 -> rank 3 on n1"]);
    let outcome = bounded(&cluster, "-N1 -n3").program("hang", "crossed").run();
    outcome.assert_failed().assert_report(&["a call of ranks 0-2 on n0 timed out", "likely deadlock"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_rank_that_mpi_finalize_waits_for_is_named() {
    let cluster = Cluster::start(1);
    let outcome = bounded(&cluster, "-n4").program("mpi_hang", "sleep finalize").run();
    outcome.assert_failed().assert_report(&["needs rank 2 on n0 (likely late)"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_that_wait_for_no_server_outlive_the_jobs_timeout() {
    let cluster = Cluster::start(1);
    for senders in ["idle 0", "idle 0 1 2"] {
        bounded(&cluster, "-n3").program("hang", senders).run().assert_ok(3);
    }
    let job = bounded(&cluster, "-n4").program("mpi_hang", "sleep").spawn();
    job.wait_for_lines(4, "waits");
    cluster.run("sleep 6; touch go");
    job.wait().assert_ok(4);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_late_rank_of_a_pmi_barrier_is_named() {
    let cluster = Cluster::start(1);
    let lines = cluster.program("pmi_lines.py");
    let script =
        format!("[ $PMI_RANK = 1 ] && exec python3 {lines} WAIT; exec python3 {lines} cmd=barrier_in");
    let outcome = bounded(&cluster, "-n3").args("sh -c").arg(&script).run();
    outcome.assert_failed().assert_report(&["a call of ranks 0,2 on n0", "needs rank 1 on n0 (likely late)"]);
}
