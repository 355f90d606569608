//! What a site decides for its jobs, and what it may leave broken or unchanged.

use std::fs;

use fenceline_cluster_tests::{Cluster, Job, Outcome, wait_for};

fn spawning(job: Job<'_>) -> Outcome {
    job.within("-n2").program("visitor", "spawned").run()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn spawn_is_on_unless_the_site_turns_it_off() {
    let cluster = Cluster::start(1);
    spawning(cluster.srun("-n1")).assert_ranks_ok([0]).assert_unreported();
    let has_run = || cluster.work().join("spawned").exists();
    wait_for(|| if has_run() { Ok(()) } else { Err("the child has not run".into()) });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn no_job_overrules_a_site_that_turns_spawn_off() {
    let cluster = Cluster::builder(1).mpi_conf("PMIxSpawn=no").start();
    let insisting = cluster.srun("-n1").env("SLURM_PMIX_SPAWN", "yes").env("PMIxSpawn", "yes");
    for job in [cluster.srun("-n1"), insisting] {
        spawning(job).assert_code(0).assert_line(&["could not spawn"]).assert_report(&["PMIxSpawn"]);
    }
    cluster.assert_clean();
    assert!(!cluster.work().join("spawned").exists());
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_failed_topology_discovery_is_remembered_and_jobs_still_run() {
    let cluster = Cluster::start(1);
    let runs = cluster.work().join("discoveries");
    let failing =
        format!("#!/bin/sh\n{{ echo discovery \"$@\"; export -p; }} >>{}\nexit 1\n", runs.display());
    fs::copy(cluster.write("failing", &failing), cluster.dir().join("plugin/fenceline-topology")).unwrap();

    for (program, arguments) in [("fence", "data 1"), ("mpi_exchange", "")] {
        cluster.srun("-n2").env("HWLOC_FROM_THE_JOB", "1").program(program, arguments).run().assert_ok(2);
    }
    let runs = fs::read_to_string(runs).unwrap();
    assert_eq!(runs.lines().filter(|line| line.starts_with("discovery")).count(), 1, "{runs}");
    assert!(!runs.contains("FROM_THE_JOB") && !runs.contains("SLURM_JOB"), "{runs}");
    assert!(cluster.spool("n0").join("fenceline.topology").exists());
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn settings_that_have_no_meaning_are_accepted() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxDirectStore=no").mpi_conf("PMIxShareThread=no").start();
    let job = cluster.srun("-N2 -n4").env("SLURM_PMIX_SHARE_THREAD", "yes");
    job.program("fence", "data 1024").run().assert_ok(4);
}
