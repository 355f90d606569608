//! Queries, and what is not offered.

use fenceline_cluster_tests::Cluster;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn queries_are_answered() {
    let cluster = Cluster::start(3);
    for mode in ["namespaces", "table", "time"] {
        cluster.srun("-N3 -n5 --time=10").program("query", mode).run().assert_ok(5);
    }
    let program = cluster.program("query");
    let conf = cluster.write("two.conf", &format!("0-2 {program} sets 3\n3-4 {program} sets 3\n"));
    cluster.srun("-N3 -n5 --multi-prog").arg(&conf).run().assert_ok(5);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn what_is_not_offered_is_refused_at_once() {
    Cluster::start(2)
        .srun("-N2 -n2")
        .program("query", "not-offered")
        .run()
        .assert_code(0)
        .assert_ranks_ok(0..2);
}
