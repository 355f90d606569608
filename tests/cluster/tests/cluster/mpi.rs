//! Real MPI programs.

use fenceline_cluster_tests::Cluster;

use crate::variant::in_every_variant;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn open_mpi_runs_in_c() {
    in_every_variant(|v| {
        v.srun().program("mpi_exchange", "").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn mpi4py_runs() {
    let cluster = Cluster::start(4);
    for ranks in [4, 8] {
        cluster.srun(&format!("-N4 -n{ranks}")).program("mpi_gather.py", "").run().assert_ok(ranks);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn mpi_abort_sets_the_exit_code() {
    let cluster = Cluster::start(4);
    let outcome = cluster.srun("-N4 -n4").program("mpi_exchange", "42").run();
    outcome.assert_code(42).assert_report(&["rank 3 on n3", "aborted with code 42"]);
}
