//! Ranks' events and log texts.

use fenceline_cluster_tests::{Cluster, Suite};

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn events_reach_their_range_once_and_end_nothing() {
    Cluster::start(3).srun("-N3 --ntasks-per-node=2").program("events", "ranges").run().assert_ok(6);
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn a_log_text_reaches_the_stream_that_it_names() {
    let outcome = Cluster::start(2).srun("-N2 -n4").program("query", "log").run();
    outcome.assert_code(0).assert_ranks_ok(0..4);
    assert_eq!(outcome.stdout.matches("logged %s to stdout\n").count(), 1, "{outcome}");
    assert_eq!(outcome.stderr, "logged to stderr\n", "{outcome}");
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn open_mpis_help_text_is_shown_once() {
    let cluster = Cluster::start(2);
    // On a busy machine a rank may exit before it has sent its text, so there are many.
    let job = cluster.srun("-N2 -n12");
    let outcome = job.env("OMPI_MCA_btl", "self,nosuch").program("mpi_exchange", "").run();
    let shown = outcome.assert_failed().stderr.matches("A requested component was not found").count();
    // Open MPI 4 prints its texts itself, in every rank.
    let prints_itself = Suite::current() == Suite::Bookworm;
    assert!(shown == 1 || (prints_itself && shown > 1), "{outcome}");
}
