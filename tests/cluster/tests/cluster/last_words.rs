//! The user keeps the program's own error message, and their shell.

use fenceline_cluster_tests::Cluster;

const REASON: &str = "the input is malformed";

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_reason_that_is_printed_a_second_later_is_let_out() {
    let cluster = Cluster::start(2);
    cluster
        .srun("-N2 -n4")
        .program("last_words", "1")
        .run()
        .assert_code(1)
        .assert_line(&[REASON])
        .assert_report(&["exited with code 1"]);
    let outcome = cluster.srun("-N2 -n4").env("SLURM_PMIX_KILL_GRACE", "0").program("last_words", "8").run();
    assert!(!outcome.assert_code(1).stdout.contains(REASON), "{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn sruns_wait_is_the_grace() {
    let cluster = Cluster::start(2);
    for job in [cluster.srun("-N2 -n4 --wait=40"), cluster.srun("-N2 -n4").env("SLURM_WAIT", "40")] {
        // The step ends with its last task, long before the grace does.
        let outcome = job.limit(30).program("last_words", "5 finalize").run();
        outcome.assert_code(1).assert_line(&[REASON]);
        cluster.assert_clean();
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_job_that_asks_to_survive_a_bad_exit_does() {
    let cluster = Cluster::start(2);
    for job in [cluster.srun("-N2 -n4 -K0"), cluster.srun("-N2 -n4").env("SLURM_KILL_BAD_EXIT", "0")] {
        job.program("last_words", "5 finalize").run().assert_code(1).assert_unreported().assert_ranks_ok([0]);
    }
    // An srun in a task has options of its own.
    let outcome = cluster.srun("-n1 -K0 --wait=33 env").run();
    let passes_on = |name| outcome.stdout.contains(name);
    assert!(!["END_ON_LOST_RANK", "KILL_GRACE"].into_iter().any(passes_on), "{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_shell_on_a_terminal_outlives_its_programs() {
    let cluster = Cluster::start(1);
    let [mishap, abort, fence] =
        ["mishap", "mpi_abort", "mpi_late_finalize"].map(|name| cluster.program(name));
    let session = format!(
        "#!/bin/sh\n{mishap} killed 2; echo after the kill $?; sleep 2\n{abort}; echo after the abort $?; sleep 2\n{fence} 0\n"
    );
    let session = cluster.write("session", &session);
    // `script` gives srun the terminal that it needs.
    let srun = format!("timeout --foreground 60 srun --mpi=pmix --pty {session}");
    let outcome = cluster.attempt("alice", &format!("script -qec '{srun}; echo srun gave $?' /dev/null"));
    for line in ["after the kill 130", "aborted with code 7", "after the abort 7", "rank 0 ok", "srun gave 0"]
    {
        outcome.assert_line(&[line]);
    }
    cluster.assert_clean();
}
