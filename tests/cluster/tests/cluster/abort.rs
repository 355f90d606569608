//! srun exits with an aborting rank's code, and prints its message once.

use fenceline_cluster_tests::{Cluster, Outcome};

fn abort(cluster: &Cluster, rank: &str, code: i32) -> Outcome {
    let job = cluster.srun("-N4 -n8 --ntasks-per-node=2");
    job.program("abort", &format!("{rank} {code}")).arg("the mesh is tangled").run()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn srun_exits_with_the_ranks_code() {
    let cluster = Cluster::start(4);
    for code in [1, 7, 255] {
        abort(&cluster, "5", code).assert_code(code);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_abort_with_code_zero_is_a_success() {
    let cluster = Cluster::start(4);
    abort(&cluster, "5", 0).assert_code(0).assert_report(&["aborted with code 0"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_message_names_the_rank_and_its_node() {
    let cluster = Cluster::start(4);
    for (rank, who) in [("0", "rank 0 on n0"), ("2", "rank 2 on n1"), ("7", "rank 7 on n3")] {
        abort(&cluster, rank, 7).assert_report(&[who, "aborted with code 7", "the mesh is tangled"]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn one_line_is_printed_when_every_rank_aborts() {
    let cluster = Cluster::start(4);
    abort(&cluster, "all", 9).assert_code(9).assert_report(&["aborted with code 9"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_death_outranks_an_abort_that_is_reported_first() {
    let cluster = Cluster::start(2);
    let outcome = cluster.srun("-N2 -n4 --ntasks-per-node=2").program("provoked_abort", "").run();
    outcome.assert_code(139).assert_report(&["rank 3 on n1 was killed by SIGSEGV"]);
    cluster.assert_clean();
}
