//! However a step ends, its server goes with it. Slurm drains a node where one stays.

use fenceline_cluster_tests::{Cluster, wait_for};

use crate::site::{PausedStep, job_id, on_site, srun};

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn scancel_of_the_job_is_quiet() {
    on_site(|cluster| {
        let step = PausedStep::start(cluster, "");
        cluster.run(&format!("scancel {}", step.job));
        let outcome = step.running.wait();
        assert!(outcome.assert_failed().reports().is_empty(), "{outcome}");
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn scancel_of_a_suspended_job_is_quiet() {
    on_site(|cluster| {
        let step = PausedStep::start(cluster, "");
        cluster.on("head", &format!("scontrol suspend {0}; scancel {0}", step.job));
        let outcome = step.running.wait();
        assert!(outcome.assert_failed().reports().is_empty(), "{outcome}");
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_killed_rank_ends_the_step_with_one_line() {
    on_site(|cluster| {
        let step = PausedStep::start(cluster, "");
        let rank = step.rank(1);
        let outcome = step.lose(rank);
        outcome.assert_report(&["rank 1 on n1 was killed by SIGKILL"]);
        assert!(!outcome.stderr.contains("memory"), "{outcome}");
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_rank_over_the_memory_limit_ends_the_step_with_one_line() {
    on_site(|cluster| {
        // tail keeps a line in memory until it ends.
        let script =
            format!("[ $SLURM_PROCID = 0 ] || exec tail /dev/zero; exec {} go", cluster.program("paced"));
        let outcome = srun(cluster, "-N2 -n2 --mem=100 sh -c").arg(&script).run();
        outcome.assert_failed().assert_report(&["rank 1 on n1 was killed by SIGKILL", "ran out of memory"]);
        assert!(outcome.stderr.contains("oom_kill"), "{outcome}");
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_lack_of_memory_is_named_whenever_it_kills_a_rank() {
    on_site(|cluster| {
        let program = cluster.program("over_memory");
        for (command, fate) in [
            (format!("exec {program} connected"), "was killed by SIGKILL"),
            (format!("{program} connected; exit $?"), "without finalizing"),
            (format!("{program} early; exit $?"), "exited with code 137 before PMIx_Init"),
        ] {
            let outcome = srun(cluster, "-N2 -n2 --mem=100 sh -c").arg(&command).run();
            outcome.assert_failed().assert_report(&["rank 1 on n1", fate]);
            assert_eq!(outcome.reports()[0].matches("ran out of memory").count(), 1, "{outcome}");
        }
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_lack_of_memory_gets_no_line_in_a_step_without_pmix() {
    on_site(|cluster| {
        let outcome = srun(cluster, "-N1 -n1 --mem=100 tail /dev/zero").run();
        assert!(outcome.assert_failed().reports().is_empty(), "{outcome}");
        assert!(outcome.stderr.contains("oom_kill"), "{outcome}");
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_killed_server_ends_the_step_with_one_line() {
    on_site(|cluster| {
        let step = PausedStep::start(cluster, "");
        let server = step.server(1);
        step.lose(server).assert_report(&["the PMIx server on n1 (libpmix ", "was killed"]);
    });
}

/// Slurm sleeps for a second if it finds a process in the step's cgroup once the tasks have ended.
#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn the_server_can_be_gone_before_slurm_waits_for_it() {
    on_site(|cluster| {
        cluster.run("salloc -Q --no-shell -N1 -w n0");
        let job = job_id(cluster);
        // The shortest of several runs, because a busy machine only ever adds time.
        let (mut without, mut with) = (f64::INFINITY, f64::INFINITY);
        for _ in 0..4 {
            without = without.min(seconds_to_end(cluster, job, "none"));
            with = with.min(seconds_to_end(cluster, job, "pmix"));
        }
        eprintln!("measured: a step ends in {with:.2} s, and in {without:.2} s with --mpi=none");
        assert!(with < without + 0.7, "a step ends in {with} s, and in {without} s with --mpi=none");
        cluster.run(&format!("scancel {job}"));
    });
}

/// The time from a task's last act to slurmstepd's last line in the log.
fn seconds_to_end(cluster: &Cluster, job: u32, mpi: &str) -> f64 {
    let task = "sh -c 'echo $SLURM_STEP_ID; exec date +%s.%N'";
    let output = cluster.run(&format!("srun --jobid={job} --mpi={mpi} {task}"));
    let (step, task_ended) = output.trim().split_once('\n').expect(&output);
    let last_line = format!("] [{job}.{step}] done with step");
    let stamp = wait_for(|| {
        let log = cluster.log("n0");
        let stamp = log.lines().find_map(|line| line.strip_prefix('[')?.strip_suffix(&last_line));
        stamp.map(String::from).ok_or(format!("step {job}.{step} is not done"))
    });
    let step_ended = cluster.run(&format!("date -d {stamp} +%s.%N"));
    step_ended.trim().parse::<f64>().unwrap() - task_ended.parse::<f64>().unwrap()
}
