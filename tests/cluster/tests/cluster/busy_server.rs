//! When a server is slow to read what its ranks send, they are not reported as lost, and their data is served.

use fenceline_cluster_tests::{Cluster, Libpmix, Suite};

const SPREAD: &str = "-N2 --ntasks-per-node=2";

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_finishes_while_its_neighbour_commits_many_keys() {
    let cluster = Cluster::start(2);
    // The suite's libpmix takes longer over this many keys than the 2 s that a rank waits for its finalize.
    let keys = if Suite::current() == Suite::Bookworm { "20000" } else { "8000" };
    for (layout, ranks) in [("-N1 -n2", 2), (SPREAD, 4)] {
        cluster
            .srun(layout)
            .limit(180)
            .program("server_faults", "many-keys")
            .arg(keys)
            .run()
            .assert_ok(ranks);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_that_leave_a_busy_server_are_not_lost_and_their_data_is_served() {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Faulty).start();
    for (layout, ranks) in [("-N1 -n2", 2), (SPREAD, 4)] {
        cluster.srun(layout).program("server_faults", "leave 6").run().assert_ok(ranks);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_later_commit_is_served_too_or_its_loss_is_told() {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Faulty).start();
    let rewrite = |seconds| cluster.srun("-N2 -n2").program("server_faults", "rewrite").arg(seconds).run();
    rewrite("0").assert_ok(2).assert_line(&["the second value is served"]);

    let outcome = rewrite("6");
    outcome.assert_code(0).assert_ranks_ok(0..2);
    if outcome.stdout.contains("the second value is served") {
        outcome.assert_quiet();
    } else {
        outcome.assert_report(&["rank 1"]);
    }
    cluster.assert_clean();
}
