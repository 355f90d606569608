//! Ranks' events and log texts.

use fenceline_cluster_tests::{Cluster, Outcome};

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn events_reach_their_range_once_and_end_nothing() {
    Cluster::start(3).srun("-N3 --ntasks-per-node=2").program("events", "ranges").run().assert_ok(6);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_log_text_reaches_the_stream_that_it_names() {
    let outcome = Cluster::start(2).srun("-N2 -n4").program("query", "log").run();
    outcome.assert_code(0).assert_ranks_ok(0..4);
    assert_eq!(outcome.stdout.matches("logged %s to stdout\n").count(), 1, "{outcome}");
    assert_eq!(outcome.stderr, "logged to stderr\n", "{outcome}");
}

const HELP_TEXT: &str = "A requested component was not found";

/// Runs a job in which every rank of Open MPI fails with the same help text.
fn job_with_a_help_text() -> Outcome {
    let cluster = Cluster::start(2);
    // On a busy machine a rank may exit before it has sent its text, so there are many. They are spread evenly,
    // since a rank that has a node to itself would end the step before the others have started.
    cluster
        .srun("-N2 --ntasks-per-node=6")
        .env("OMPI_MCA_btl", "self,nosuch")
        .program("mpi_exchange", "")
        .run()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn open_mpis_help_text_is_shown() {
    let outcome = job_with_a_help_text();
    assert!(outcome.assert_failed().stderr.contains(HELP_TEXT), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Open MPI 4 prints its help texts itself")]
fn open_mpis_help_text_is_shown_once() {
    let outcome = job_with_a_help_text();
    assert_eq!(outcome.assert_failed().stderr.matches(HELP_TEXT).count(), 1, "{outcome}");
}
