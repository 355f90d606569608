//! Values of every type, through fences.

use fenceline_cluster_tests::Cluster;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn values_of_many_types_are_overwritten() {
    let cluster = Cluster::start(2);
    // With several ranks on a node, libpmix 4 and 5 put the keys in a table.
    for ranks in [1, 3] {
        cluster
            .srun(&format!("-N2 --ntasks-per-node={ranks}"))
            .program("values", "20")
            .run()
            .assert_ok(2 * ranks);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn data_may_be_packed_as_in_a_debug_build() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxEnv=PMIX_MCA_bfrops_base_default_type=2").start();
    cluster.srun("-N2 --ntasks-per-node=2").program("values", "2").run().assert_ok(4);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_value_may_return_to_an_earlier_one() {
    let cluster = Cluster::start(4);
    for ranks in [4, 12] {
        cluster.srun(&format!("-N4 -n{ranks}")).program("repeats", "").run().assert_ok(ranks);
    }
}
