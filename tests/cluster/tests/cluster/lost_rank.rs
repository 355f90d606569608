//! A lost rank ends the step with one line, and ranks that merely finish do not.

use std::time::Duration;

use fenceline_cluster_tests::{Cluster, Job, Outcome, PROMPTLY, Suite, time_since};

use crate::paused_job::PausedJob;

/// srun's options, and how a report names the last rank, which is the one that is lost.
const LAYOUTS: [(&str, &str); 3] = [
    ("-N3 -n3", "rank 2 on n2"),
    ("-N3 -n6 --ntasks-per-node=2", "rank 5 on n2"),
    ("-w n1 -n3", "rank 2 on n1"),
];

const WRAPPER: &str = "#!/bin/sh\n\"$@\"\nexec sleep 100\n";

/// Shorter than the 15 s for which rank 0 of `mishap in-fence` sleeps, so a step that runs on is noticed.
const LONGEST_END: Duration = Duration::from_secs(14);

/// Runs the program `mishap`, whose last rank prints the time of its own death.
#[track_caller]
fn run_and_assert_prompt_report(job: Job<'_>, mishap: &str) -> Outcome {
    let running = job.program("mishap", mishap).spawn();
    let death = running.wait_for_lines(1, "goes at ")[0].replace("goes at ", "");
    running.assert_reported_within(PROMPTLY, &death);
    let outcome = running.wait();
    assert!(time_since(&death) < LONGEST_END, "the step ran on after the report{outcome}");
    assert!(!outcome.stdout.contains("passed the fence"), "{outcome}");
    outcome
}

/// Each of `mishaps` is the program's arguments, the cause that the report must name, and srun's exit code.
fn ends_the_step(layouts: &[(&str, &str)], mishaps: &[(&str, &str, i32)]) {
    ends_the_step_with(&[], layouts, mishaps);
}

fn ends_the_step_with(variables: &[(&str, &str)], layouts: &[(&str, &str)], mishaps: &[(&str, &str, i32)]) {
    let cluster = Cluster::start(3);
    for (mishap, cause, code) in mishaps {
        for (layout, culprit) in layouts {
            let job = variables.iter().fold(cluster.srun(layout), |job, (name, value)| job.env(name, value));
            let outcome = run_and_assert_prompt_report(job, mishap);
            outcome.assert_report(&[&format!("{culprit} {cause}")]).assert_code(*code);
        }
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_exit_before_init() {
    ends_the_step(
        &LAYOUTS,
        &[
            ("before-init 0", "exited with code 0 before PMIx_Init", 1),
            ("before-init 3", "exited with code 3 before PMIx_Init", 3),
        ],
    );
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_exit_without_finalizing() {
    ends_the_step(&LAYOUTS, &[("unfinalized 3", "exited with code 3 without finalizing", 3)]);
    ends_the_step_with(
        &[("SLURM_PMIX_END_ON_LOST_RANK", "yes")],
        &LAYOUTS,
        &[("unfinalized 0", "exited with code 0 without finalizing", 1)],
    );
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_exit_with_0_is_spared_unless_its_node_runs_on() {
    let cluster = Cluster::start(3);
    let program = cluster.program("together");
    let run = |layout: &str, script: &str| {
        cluster.srun(layout).args("sh -c").arg(&script.replace("PROGRAM", &program)).run()
    };
    for (layout, script) in [
        ("-N1 -n1", "exec PROGRAM 0"),
        ("-N3 -n6", "exec PROGRAM 0"),
        ("-N1 -n4", "exec PROGRAM 0 $((SLURM_PROCID * 600))"),
        ("-N2 -n2", "PROGRAM 0; sleep 0.6"),
    ] {
        let outcome = run(layout, script);
        assert!(outcome.assert_code(0).reports().iter().all(|line| line.ends_with("goes on")), "{outcome}");
    }
    let one_is_slow = "exec PROGRAM 0 $((SLURM_PROCID ? 0 : 6000))";
    run("-N3 -n3", one_is_slow)
        .assert_code(0)
        .assert_report(&["code 0 without finalizing; the step goes on"]);
    run("-N1 -n2", one_is_slow).assert_code(1).assert_report(&["rank 1 on n0 exited with code 0 without"]);
    run("-N2 -n2", "PROGRAM 0; sleep 0.6; exit 3")
        .assert_code(3)
        .assert_report(&["code 3 without finalizing"]);

    let outcome = cluster.srun("-N3 -n3").program("mishap", "unfinalized 0").run();
    assert_eq!(outcome.assert_code(0).stdout.matches("failed the fence").count(), 2, "{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_kill_before_or_in_a_fence() {
    ends_the_step(
        &LAYOUTS,
        &[("killed 11", "was killed by SIGSEGV", 139), ("in-fence 9", "was killed by SIGKILL", 137)],
    );
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_finished_rank_that_a_fence_needs() {
    // Within one node libpmix does not tell its host of such a fence.
    ends_the_step(&LAYOUTS[..2], &[("finalized 0", "finalized and exited with code 0; a fence over all", 1)]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_child_of_a_wrapper_that_runs_on() {
    let cluster = Cluster::start(3);
    let wrapper = cluster.write("wrapper", WRAPPER);
    for (layout, culprit) in LAYOUTS {
        let outcome = run_and_assert_prompt_report(cluster.srun(layout).arg(&wrapper), "killed 9");
        outcome.assert_failed().assert_report(&[culprit, "disconnected from PMIx without finalizing"]);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn with_the_rule_off_the_fence_fails_instead() {
    let cluster = Cluster::start(3);
    let job = |layout| cluster.srun(layout).env("SLURM_PMIX_END_ON_LOST_RANK", "no");
    let outcome = job("-N3 -n3").program("mishap", "unfinalized 0").run();
    outcome.assert_code(0).assert_ranks_ok(0..2).assert_report(&["rank 2 on n2", "needs it"]);
    assert_eq!(outcome.stdout.matches("failed the fence").count(), 2, "{outcome}");

    let outcome = job(LAYOUTS[1].0).program("mishap", "unfinalized 0").run();
    assert!(!outcome.stdout.contains("passed the fence"), "{outcome}");
    assert!(outcome.reports().iter().any(|line| line.contains("rank 5 on n2")), "{outcome}");
    // trixie's libpmix cannot give a fence's error to several ranks of a node, so there the step ends.
    if Suite::current() == Suite::Trixie {
        outcome.assert_failed();
    } else {
        outcome.assert_code(0).assert_ranks_ok(0..5);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_that_finish_apart_or_use_no_pmix_are_not_lost() {
    let cluster = Cluster::start(3);
    for ((layout, _), ranks) in LAYOUTS.into_iter().zip([3, 6, 3]) {
        cluster.srun(layout).program("discord", "staggered").run().assert_ok(ranks);
        let job =
            cluster.srun(layout).args("sh -c").arg("sleep $((SLURM_PROCID % 3)); echo rank $SLURM_PROCID ok");
        job.run().assert_ok(ranks);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn all_ranks_of_a_one_node_step_at_once() {
    let cluster = Cluster::builder(1).scrambling_freed_memory().start();
    for spelling in ["WILDCARD", "LISTED"] {
        let job = PausedJob::start(&cluster, cluster.srun("-N1 -n4").env(spelling, "1"), 4);
        // libpmix sees the sockets close together, first that of the rank which has not entered the fence.
        // slurmstepd is stopped too, so that it kills no rank meanwhile.
        let (stepd, server) = (job.stepd(0), cluster.server("n0"));
        let ranks = format!("$(tr ' ' '\\n' </proc/{stepd}/task/{stepd}/children | sort -rn)");
        let kills = format!("for rank in {ranks}; do kill -SEGV $rank; sleep 0.2; done");
        cluster.on("n0", &format!("sleep 1; kill -STOP {stepd} {server}; {kills}; kill -CONT {server}; sleep 0.2; kill -CONT {stepd}"));
        job.running.wait().assert_code(139).assert_report(&["on n0 was killed by SIGSEGV"]);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_death_that_libpmix_sees_together_with_the_last_arrival() {
    let cluster = Cluster::start(2);
    let job = cluster.srun("-N2 -n4 --ntasks-per-node=2").env("LATECOMERS", "2");
    let job = PausedJob::start(&cluster, job.arg(&cluster.write("wrapper", WRAPPER)), 4);
    let wrapper = job.stepd(3);
    let server = cluster.server("n1");
    cluster.on("n1", &format!("kill -STOP {server}; kill -KILL $(ps -o pid= --ppid {wrapper}); sleep 0.5"));
    job.release();
    cluster.on("n1", &format!("sleep 1; kill -CONT {server}"));
    let outcome = job.running.wait();
    outcome.assert_failed().assert_report(&["rank 3 on n1 disconnected from PMIx"]).assert_ranks_ok([]);
    assert!(!outcome.stderr.contains("get of rank"), "a rank passed the fence{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_lost_rank_ends_the_step_while_its_server_does_not_answer() {
    let cluster = Cluster::start(2);
    let job = PausedJob::start(&cluster, cluster.srun("-N2 -n4 --ntasks-per-node=2"), 4);
    let (stepd, server) = (job.stepd(3), cluster.server("n1"));
    let rank = format!("$(cut -d ' ' -f 1 /proc/{stepd}/task/{stepd}/children)");
    let death = cluster.on("n1", &format!("kill -STOP {server}; sleep 1; date +%s.%N; kill -SEGV {rank}"));
    job.running.assert_reported_within(PROMPTLY, &death);
    job.running.wait().assert_code(139).assert_report(&["on n1 was killed by SIGSEGV"]);
    cluster.assert_clean();
}
