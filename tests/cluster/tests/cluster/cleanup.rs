//! However a step ends, no process, socket or directory stays.

use fenceline_cluster_tests::Cluster;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn after_success() {
    let cluster = Cluster::start(4);
    cluster.srun("-N4 -n8").program("fence", "data 1024").run().assert_ok(8);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn after_a_program_that_does_not_use_pmix() {
    let cluster = Cluster::start(4);
    cluster.srun("-N4 -n8 true").run().assert_code(0).assert_quiet();
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn after_an_abort() {
    let cluster = Cluster::start(4);
    cluster.srun("-N4 -n8").program("abort", "2 7 enough").run().assert_code(7);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn after_scancel_during_a_fence() {
    let cluster = Cluster::start(4);
    let job = cluster.srun("-N4 -n8").program("straggler", "connected").spawn();
    job.wait_for_lines(8, "waits");
    for node in cluster.nodes() {
        let directory = cluster.spool(&node).join("pmix.1.0");
        assert!(directory.is_dir(), "a running step has no {directory:?}");
    }
    cluster.run("scancel 1");
    job.wait().assert_failed();
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn after_a_missing_program() {
    let cluster = Cluster::start(4);
    let outcome = cluster.srun("-N4 -n8 /no/such/program").run();
    outcome.assert_failed();
    assert!(outcome.stderr.contains("No such file or directory"), "{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn after_no_node_could_make_its_directory() {
    let cluster = Cluster::start(4);
    let job = cluster.srun("-N4 -n8").env("SLURM_PMIX_TMPDIR", "/dev/null/scratch");
    let outcome = job.program("fence", "data 1").run();
    outcome.assert_failed().assert_report(&["cannot start on n", "/dev/null/scratch"]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn after_one_node_could_not_make_its_directory() {
    let cluster = Cluster::start(4);
    for node in ["n0", "n1", "n3"] {
        cluster.on(node, "mkdir -m 1777 /tmp/scratch");
    }
    cluster.on("n2", "touch /tmp/scratch");
    let job = cluster.srun("-N4 -n8").env("SLURM_PMIX_TMPDIR", "/tmp/scratch");
    let outcome = job.program("fence", "data 1").run();
    outcome.assert_failed().assert_report(&["cannot start on n2", "/tmp/scratch"]);

    cluster.on("n2", "rm /tmp/scratch");
    for node in ["n0", "n1", "n3"] {
        // rmdir succeeds only once the step's directory in it is gone.
        cluster.on(node, "timeout 30 sh -c 'until rmdir /tmp/scratch; do sleep 0.1; done'");
    }
    cluster.assert_clean();
}
