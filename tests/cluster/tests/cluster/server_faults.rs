//! A server that fails costs one step, which ends with one line.

use std::time::Duration;

use fenceline_cluster_tests::{Cluster, Libpmix, PROMPTLY, Running, time_since};

use crate::paused_job::PausedJob;

/// srun's options. The last rank is on n1.
const LAYOUTS: [&str; 3] = ["-N2 --ntasks-per-node=2", "-N2 -n2", "-w n1 -n2"];

/// The step ends within this time of any fault of its server. A stuck server is first given 8 s to answer.
const LONGEST_END: Duration = Duration::from_secs(15);

/// Waits until the program `server_faults` causes its fault, and returns the time of that.
fn fault_time(running: &Running) -> String {
    const PREFIX: &str = "the fault begins at ";
    running.wait_for_lines(1, PREFIX)[0].replace(PREFIX, "")
}

#[track_caller]
fn assert_ends(cluster: &Cluster, running: Running, fault_time: &str, cause: &str) {
    let outcome = running.wait();
    let time = time_since(fault_time);
    let server = format!("the PMIx server on n1 (libpmix {})", cluster.libpmix_version());
    outcome.assert_failed().assert_report(&[&format!("{server} {cause}")]).assert_ranks_ok([]);
    assert!(time < LONGEST_END, "the step ended after {time:?}{outcome}");
    cluster.assert_clean();
}

#[track_caller]
fn assert_next_step_runs(cluster: &Cluster) {
    cluster.srun("-N2 -n2").program("fence", "data 1").run().assert_ok(2);
}

fn fault_ends_the_step(fault: &str, cause: &str, reported_within: Duration) {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Faulty).start();
    for layout in LAYOUTS {
        let running = cluster.srun(layout).program("server_faults", fault).spawn();
        let began = fault_time(&running);
        running.assert_reported_within(reported_within, &began);
        assert_ends(&cluster, running, &began, cause);
    }
    assert_next_step_runs(&cluster);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_killed_server_ends_the_step_even_under_recovery() {
    let cluster = Cluster::start(2);
    for (layout, ranks) in LAYOUTS.into_iter().zip([4, 2, 2]) {
        for recover in ["no", "yes"] {
            let job =
                PausedJob::start(&cluster, cluster.srun(layout).env("SLURM_PMIX_RECOVER", recover), ranks);
            let death = cluster.on("n1", &format!("date +%s.%N; kill -KILL {}", cluster.server("n1")));
            job.running.assert_reported_within(PROMPTLY, &death);
            assert_ends(&cluster, job.running, &death, "was killed");
        }
    }
    assert_next_step_runs(&cluster);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_crashed_server_ends_the_step() {
    fault_ends_the_step("crash", "crashed with SIGSEGV", PROMPTLY);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_stuck_server_ends_the_step() {
    fault_ends_the_step("block 1000", "is stuck", LONGEST_END);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_busy_server_is_reported_and_waited_for() {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Faulty).mpi_conf("PMIxStallReport=3").start();
    // It stays busy for longer than a stuck server would be waited for.
    let outcome = cluster.srun(LAYOUTS[0]).program("server_faults", "spin 16").run();
    outcome
        .assert_code(0)
        .assert_ranks_ok(0..4)
        .assert_report(&["the PMIx server on n1", "has been busy for "]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_server_that_waits_for_a_disk_or_for_its_own_thread_is_not_stuck() {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Faulty).start();
    for fault in ["disk 16", "wait 16"] {
        cluster.srun(LAYOUTS[0]).program("server_faults", fault).run().assert_ok(4);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_server_that_stays_busy_ends_the_step_at_the_sites_timeout() {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Faulty).mpi_conf("PMIxTimeout=5").start();
    for layout in [LAYOUTS[0], LAYOUTS[2]] {
        let running = cluster.srun(layout).program("server_faults", "spin 1000").spawn();
        let began = fault_time(&running);
        assert_ends(&cluster, running, &began, "was still busy after ");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_stopped_server_is_not_stuck() {
    let cluster = Cluster::start(2);
    let job = PausedJob::start(&cluster, cluster.srun(LAYOUTS[0]), 4);
    let (server, seconds) = (cluster.server("n1"), LONGEST_END.as_secs() + 1);
    cluster.on("n1", &format!("kill -STOP {server}; touch go; sleep {seconds}; kill -CONT {server}"));
    job.finish().assert_ok(4);
    cluster.assert_clean();
}
