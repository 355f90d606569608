//! Publish, lookup, connect and disconnect within a step.

use fenceline_cluster_tests::Cluster;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn names_keep_their_range_and_refuse_duplicates() {
    let cluster = Cluster::start(3);
    for mode in ["basic", "ranges", "refusals", "connect"] {
        cluster.srun("-N3 --ntasks-per-node=2").program("names", mode).run().assert_ok(6);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn names_connections_and_groups_outlive_the_first_node() {
    Cluster::start(3).srun("-N3 --ntasks-per-node=2").program("names", "after-first").run().assert_ok(6);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn mpi_halves_meet_through_a_published_port() {
    let cluster = Cluster::start(3);
    for (layout, ranks) in [("-N3 -n5", 5), ("-N1 -n2", 2)] {
        cluster.srun(layout).program("mpi_names", "").run().assert_ok(ranks);
    }
}
