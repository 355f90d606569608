//! A step that its user ends has lost nothing, so Fenceline says nothing, unless ranks run on.

use fenceline_cluster_tests::Cluster;

use crate::paused_job::PausedJob;

/// Runs each shell command against a waiting step. `$job` is its job, and `$srun` srun's process.
fn is_quiet_after(commands: &[&str]) {
    let cluster = Cluster::start(3);
    for command in commands {
        for (layout, ranks) in [("-N3 -n6", 6), ("-N1 -n2", 2)] {
            let job = PausedJob::start(&cluster, cluster.srun(layout), ranks);
            cluster.run(&format!(
                "job=$(squeue -h -t running -o %A)
                 srun=$(scontrol show step $job.0 | sed -n 's/.*SrunHost:Pid=[^:]*:\\([0-9]*\\).*/\\1/p')
                 {command}"
            ));
            let outcome = job.running.wait();
            assert!(outcome.assert_failed().reports().is_empty(), "after {command}{outcome}");
        }
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn scancel_of_the_job_or_the_step() {
    is_quiet_after(&["scancel $job", "scancel $job.0"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn control_c_twice_or_a_terminated_srun() {
    is_quiet_after(&["for _ in 1 2 3; do kill -INT $srun || break; sleep 0.2; done", "kill -TERM $srun"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn scancel_of_a_step_that_one_node_is_slow_to_end() {
    let cluster = Cluster::start(3);
    let job = PausedJob::start(&cluster, cluster.srun("-N3 -n3"), 3);
    cluster.on("n2", &format!("kill -STOP {}", job.stepd(2)));
    cluster.run("scancel 1.0 >/dev/null 2>&1 & sleep 3");
    cluster.on("n2", &format!("kill -CONT {}", job.stepd(2)));
    let outcome = job.running.wait();
    assert!(outcome.assert_failed().reports().is_empty(), "{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn scancel_that_kills_a_rank_before_init_and_misses_a_node() {
    let cluster = Cluster::start(2);
    let script = format!(
        "echo started; [ $SLURM_PROCID = 1 ] || exec sleep 100; exec {} go",
        cluster.program("paced")
    );
    let running = cluster.srun("-N2 -n2").args("sh -c").arg(&script).spawn();
    running.wait_for_lines(2, "started");
    let slurmd = format!("$(cat {}/n1/slurmd.pid)", cluster.dir().display());
    cluster.on("n1", &format!("kill -STOP {slurmd}"));
    cluster.run("scancel 1.0 >/dev/null 2>&1 & sleep 4");
    cluster.on("n1", &format!("kill -CONT {slurmd}"));
    running
        .wait()
        .assert_failed()
        .assert_report(&["rank 0 on n0 was killed by SIGKILL after a signal from Slurm"]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_kill_in_a_step_that_has_outlived_a_sigterm_is_reported() {
    let cluster = Cluster::start(2);
    let ignore_signals = cluster.write("deaf", "#!/bin/sh\ntrap '' TERM\nexec \"$@\"\n");
    let job = PausedJob::start(&cluster, cluster.srun("-N2 -n2").arg(&ignore_signals), 2);
    cluster.run("scancel --signal=TERM 1.0; sleep 1");
    cluster.on("n1", &format!("kill -KILL $(ps -o pid= --ppid {})", job.stepd(1)));
    job.running.wait().assert_code(137).assert_report(&["rank 1 on n1 was killed by SIGKILL"]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn scancel_of_a_job_that_recovers_from_losses() {
    let cluster = Cluster::start(3);
    for (job, target) in [(1, ""), (2, ".0")] {
        let paused = PausedJob::start(&cluster, cluster.srun("-N3 -n6").env("SLURM_PMIX_RECOVER", "1"), 6);
        cluster.run(&format!("scancel {job}{target}"));
        let outcome = paused.running.wait();
        assert!(outcome.assert_failed().reports().is_empty(), "{outcome}");
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_cancel_that_reaches_the_server_before_the_ranks() {
    let cluster = Cluster::start(1);
    // The ranks outlive Slurm's signal, and then exit by themselves because their server has gone.
    let ignore_signals = cluster.write("deaf", "#!/bin/sh\ntrap '' TERM\nexec \"$@\"\n");
    let job = PausedJob::start(&cluster, cluster.srun("-n3").arg(&ignore_signals), 3);
    cluster.run("scancel --signal=TERM 1.0; sleep 1");
    cluster.on("n0", &format!("kill -KILL {}; touch go", cluster.server("n0")));
    job.running.wait().assert_failed().assert_unreported();
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_steps_time_limit_that_reaches_one_node_late() {
    let cluster = Cluster::start(2);
    let job = PausedJob::start(&cluster, cluster.srun("-N2 -n2 --time=1").within("-N2 -n2"), 2);
    let task = |rank| format!("$(cut -d ' ' -f 1 /proc/{0}/task/{0}/children)", job.stepd(rank));
    let (slurmd, dead) =
        (format!("$(cat {}/n0/slurmd.pid)", cluster.dir().display()), cluster.work().join("dead"));
    let in_background = |node, script: String| cluster.on(node, &format!("({script}) >/dev/null 2>&1 &"));
    // Rank 0 fails because rank 1 has gone, before Slurm's signal reaches its node.
    let dead = dead.display();
    in_background("n1", format!("task={}; while kill -0 $task; do sleep 0.05; done; touch {dead}", task(1)));
    in_background(
        "n0",
        format!(
            "sleep 55; kill -STOP {slurmd}; until [ -e {dead} ]; do sleep 0.05; done
             kill -USR1 {}; sleep 1; kill -CONT {slurmd}",
            task(0)
        ),
    );
    let outcome = job.running.wait();
    assert!(outcome.assert_failed().reports().is_empty(), "{outcome}");
    assert!(outcome.stderr.contains("User defined signal 1"), "{outcome}");
}
