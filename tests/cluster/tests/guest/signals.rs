//! A step goes on after the signals and pauses that users and administrators give it.

use std::thread::sleep;
use std::time::Duration;

use fenceline_cluster_tests::Cluster;

use crate::site::{PausedStep, job_id, on_site, srun, wait_for_output};

/// Longer than a stuck server may take to end its step.
const PAUSE: Duration = Duration::from_secs(16);

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn the_server_outlives_signals_that_the_ranks_handle() {
    // HUP, INT, QUIT, ABRT, USR1, USR2, PIPE, ALRM, TERM, TSTP, URG, XCPU and a real-time signal.
    let signals = "1 2 3 6 10 12 13 14 15 20 23 24 40";
    on_site(|cluster| {
        let running = srun(cluster, "-N2 -n2").program("signals", signals).spawn();
        running.wait_for_lines(2, "expects signal");
        let job = job_id(cluster);
        for signal in signals.split(' ') {
            running.wait_for_lines(2, &format!("expects signal {signal}."));
            cluster.run(&format!("scancel --signal={signal} {job}.0"));
        }
        let outcome = running.wait();
        assert!(outcome.assert_code(0).assert_ranks_ok(0..2).reports().is_empty(), "{outcome}");
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_fence_completes_after_suspend_and_resume() {
    on_site(|cluster| {
        let step = PausedStep::start(cluster, "");
        cluster.on("head", &format!("scontrol suspend {}", step.job));
        wait_until_frozen(cluster, &step);
        sleep(PAUSE);
        cluster.on("head", &format!("scontrol resume {}", step.job));
        step.finish().assert_ok(2);
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_fence_completes_after_sigstop_and_sigcont() {
    on_site(|cluster| {
        let step = PausedStep::start(cluster, "");
        cluster.run(&format!("scancel --signal=STOP {}.0", step.job));
        wait_until_frozen(cluster, &step);
        cluster.run(&format!("scancel --signal=CONT {}.0", step.job));
        step.finish().assert_ok(2);
    });
}

/// Slurm stops tasks by freezing their cgroup, also when it is asked for SIGSTOP.
fn wait_until_frozen(cluster: &Cluster, step: &PausedStep) {
    let cgroup = format!("/sys/fs/cgroup$(cut -d: -f3 /proc/{}/cgroup)", step.rank(1));
    wait_for_output("frozen 1", || cluster.on("n1", &format!("grep frozen {cgroup}/cgroup.events")));
}
