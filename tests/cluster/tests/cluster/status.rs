//! `fenceline status`, against steps that are stuck.

use fenceline_cluster_tests::{Cluster, Outcome, wait_for};

use crate::command::fenceline;

pub fn status(cluster: &Cluster, user: &str, arguments: &str) -> Outcome {
    cluster.attempt(user, &format!("{} status {arguments}", fenceline(cluster)))
}

/// Asks until the answer has `text`: a wait shows only once it has lasted a second.
pub fn status_with(cluster: &Cluster, user: &str, arguments: &str, text: &str) -> Outcome {
    wait_for(|| {
        let outcome = status(cluster, user, arguments);
        if outcome.stdout.contains(text) { Ok(outcome) } else { Err(outcome.to_string()) }
    })
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_owner_and_root_see_who_is_late_and_nobody_else_does() {
    let cluster = Cluster::builder(4).slurm_conf("SrunPortRange=50000-50100").start();
    let job =
        cluster.srun("-N4 -n8 --ntasks-per-node=2").user("alice").program("straggler", "unconnected").spawn();
    job.wait_for_lines(7, "waits");

    let table = status_with(&cluster, "alice", "1", "WAITS FOR");
    table.assert_code(0).assert_quiet().assert_line(&["Step 1.0: 4 of 4 nodes answered"]);
    table.assert_line(&["0-6 n[0-3] connected"]).assert_line(&["7 n3 not yet in PMIx_Init"]);
    let late = r#""waiting_for":[{"state":"not yet in PMIx_Init","ranks":"7","nodes":"n3"}]"#;
    status(&cluster, "root", "1.0 --json").assert_code(0).assert_line(&[late]);

    let refused = status(&cluster, "bob", "1.0");
    refused.assert_code(4).assert_report(&["job 1 belongs to alice"]);
    assert_eq!(refused.stdout, "");
    status(&cluster, "alice", "1.5").assert_code(3).assert_report(&["no running step 5"]);
    status(&cluster, "alice", "99").assert_code(3).assert_report(&["job 99"]);

    // A stopped slurmstepd takes the request, and never answers.
    let stepd = cluster.on("n2", "pgrep -x slurmstepd");
    cluster.on("n2", &format!("kill -STOP {}", stepd.trim()));
    let partial = status(&cluster, "alice", "1 --timeout 3");
    cluster.on("n2", &format!("kill -CONT {}", stepd.trim()));
    partial.assert_code(1).assert_line(&["3 of 4 nodes"]).assert_line(&["No answer from n2", "head:500"]);

    cluster.on("head", "scancel 1");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn steps_of_arrays_and_heterogeneous_jobs_are_found() {
    let cluster = Cluster::start(3);
    let straggler = format!("{} connected", cluster.program("straggler"));
    cluster.run(&format!("sbatch --array=5-6 -N2 --wrap 'srun --mpi=pmix {straggler}'"));
    for task in ["1_5", "1_6.0"] {
        let outcome = status_with(&cluster, "nobody", task, "WAITS FOR");
        outcome.assert_code(0).assert_line(&["2 of 2 nodes"]);
        assert_eq!(outcome.stdout.matches("Step ").count(), 1, "{outcome}");
    }
    cluster.run("scancel 1");

    let job = cluster.srun(&format!("-w n0 {straggler} : -N2 -w n[1-2] {straggler}")).spawn();
    job.wait_for_lines(3, "waits");
    for name in ["3", "3+1", "4.0"] {
        status(&cluster, "nobody", name).assert_code(0).assert_line(&["Step 3.0: 3 of 3 nodes"]);
    }
    cluster.run("scancel 3");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_step_without_pmix_is_told_apart() {
    let cluster = Cluster::start(2);
    cluster.run("sbatch -N2 --wrap 'srun --mpi=none sleep 100'");
    let outcome = status_with(&cluster, "nobody", "1", "0 of 2 nodes");
    outcome.assert_code(1).assert_line(&["No answer from n[0-1]", "another --mpi"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_callers_steps_are_listed_and_their_ranks_described_and_watched() {
    let cluster = Cluster::start(2);
    status(&cluster, "alice", "").assert_code(0).assert_line(&["No step is running"]);
    let job = cluster.srun("-N2 --ntasks-per-node=2").user("alice").program("mpi_hang", "spin").spawn();
    job.wait_for_lines(4, "waits");
    status(&cluster, "alice", "").assert_code(0).assert_line(&["1.0 2 4 4 connected"]);
    status(&cluster, "bob", "").assert_code(0).assert_line(&["No step is running"]);

    let report = json(&status(&cluster, "alice", "1 --ranks --json"));
    let row = &report["steps"][0]["rank_details"][2];
    assert_eq!([&row["node"], &row["kernel_state"]], ["n1", "running"], "{report}");
    assert!(row["cpu_percent"].is_u64(), "{report}");
    let environment = cluster.on("n1", &format!("cat /proc/{}/environ", row["pid"]));
    assert!(environment.contains("\0PMIX_RANK=2\0"), "{report}");

    let watch = format!("{} status --watch=1 1 >watched &", fenceline(&cluster));
    let watched = "until [ $(grep -c Step watched) -ge 2 ]; do sleep 0.2; done; touch go; wait $!";
    cluster
        .attempt("alice", &format!("touch watched; {watch} {watched}"))
        .assert_code(0)
        .assert_report(&["no running step"]);
    job.wait().assert_ok(4);
}

#[track_caller]
pub fn json(outcome: &Outcome) -> serde_json::Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|error| panic!("{error}{outcome}"))
}
