//! A server that fails costs one step, which ends with one line.

use std::time::{Duration, Instant};

use fenceline_cluster_tests::{Cluster, Libpmix, Running};

use crate::paused_job::{PausedJob, note_time};

/// srun's options. The last rank is on n1.
const LAYOUTS: [&str; 3] = ["-N2 --ntasks-per-node=2", "-N2 -n2", "-w n1 -n2"];

const PROMPTLY: Duration = Duration::from_secs(15);

/// Call as the fault begins.
#[track_caller]
fn assert_ends_promptly(cluster: &Cluster, running: Running, cause: &str) {
    let began = Instant::now();
    let outcome = running.wait();
    let time = began.elapsed();
    note_time(&outcome.command, time.as_secs_f64());
    let server = format!("the PMIx server on n1 (libpmix {})", cluster.libpmix_version());
    outcome.assert_failed().assert_report(&[&format!("{server} {cause}")]).assert_ranks_ok([]);
    assert!(time < PROMPTLY, "the step ended after {time:?}{outcome}");
    cluster.assert_clean();
}

#[track_caller]
fn assert_next_step_runs(cluster: &Cluster) {
    cluster.srun("-N2 -n2").program("fence", "data 1").run().assert_ok(2);
}

fn fault_ends_the_step(fault: &str, cause: &str) {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Faulty).start();
    for layout in LAYOUTS {
        let running = cluster.srun(layout).program("server_faults", fault).spawn();
        running.wait_for_lines(1, "the fault begins");
        assert_ends_promptly(&cluster, running, cause);
    }
    assert_next_step_runs(&cluster);
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn a_killed_server_ends_the_step_even_under_recovery() {
    let cluster = Cluster::start(2);
    for (layout, ranks) in LAYOUTS.into_iter().zip([4, 2, 2]) {
        for recover in ["no", "yes"] {
            let job =
                PausedJob::start(&cluster, cluster.srun(layout).env("SLURM_PMIX_RECOVER", recover), ranks);
            cluster.on("n1", &format!("kill -KILL {}", cluster.server("n1")));
            assert_ends_promptly(&cluster, job.running, "was killed");
        }
    }
    assert_next_step_runs(&cluster);
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn a_crashed_server_ends_the_step() {
    fault_ends_the_step("crash", "crashed with SIGSEGV");
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn a_stuck_server_ends_the_step() {
    fault_ends_the_step("block 1000", "is stuck");
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn a_busy_server_is_reported_and_waited_for() {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Faulty).mpi_conf("PMIxStallReport=3").start();
    // For longer than a stuck server is given.
    let outcome = cluster.srun(LAYOUTS[0]).program("server_faults", "spin 16").run();
    outcome
        .assert_code(0)
        .assert_ranks_ok(0..4)
        .assert_report(&["the PMIx server on n1", "has been busy for "]);
    cluster.assert_clean();
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn a_server_that_stays_busy_ends_the_step_at_the_sites_timeout() {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Faulty).mpi_conf("PMIxTimeout=5").start();
    for layout in [LAYOUTS[0], LAYOUTS[2]] {
        let running = cluster.srun(layout).program("server_faults", "spin 1000").spawn();
        running.wait_for_lines(1, "the fault begins");
        assert_ends_promptly(&cluster, running, "was still busy after ");
    }
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn a_stopped_server_is_not_stuck() {
    let cluster = Cluster::start(2);
    let job = PausedJob::start(&cluster, cluster.srun(LAYOUTS[0]), 4);
    let (server, seconds) = (cluster.server("n1"), PROMPTLY.as_secs() + 1);
    cluster.on("n1", &format!("kill -STOP {server}; touch go; sleep {seconds}; kill -CONT {server}"));
    job.finish().assert_ok(4);
    cluster.assert_clean();
}
