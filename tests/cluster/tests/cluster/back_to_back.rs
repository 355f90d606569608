//! Races at start-up show only over many launches. Tests start in the order of their names, so this
//! long one overlaps the rest.

use fenceline_cluster_tests::Cluster;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn two_hundred_launches_in_a_row_are_quiet() {
    let cluster = Cluster::start(4);
    for _ in 0..200 {
        // Open MPI 4.1's progress thread can crash in a lazy symbol look-up, before it reaches PMIx.
        cluster.srun("-N4 -n4").args("env LD_BIND_NOW=1").program("mpi_exchange", "").run().assert_ok(4);
    }
    cluster.assert_clean();
}
