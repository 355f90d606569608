//! Long waits, disagreements and deadlocks: what is said, and when the step ends.

use fenceline_cluster_tests::{Cluster, Suite};

const SEVERAL: &str = "-N3 -n6 --ntasks-per-node=2";

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_sites_timeout_bounds_start_up_but_not_finalize() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxTimeout=12").start();
    let outcome = cluster.srun("-N2 -n2").program("straggler", "unconnected").run();
    outcome.assert_failed().assert_report(&["timed out after 12 s", "rank 1 on n1 (not yet in PMIx_Init)"]);
    cluster.assert_clean();

    let outcome = cluster.srun("-N2 -n4").program("mpi_late_finalize", "16").run();
    outcome.assert_code(0).assert_ranks_ok(0..4);
    assert!(!outcome.stderr.contains("timed out"), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_callers_timeout_is_an_error_and_the_retry_meets_the_latecomer() {
    let cluster = Cluster::start(3);
    let outcome = cluster.srun("-N3 -n3").program("discord", "retry").run();
    outcome.assert_ok(3);
    assert_eq!(outcome.stdout.matches("timed out in the fence").count(), 2, "{outcome}");

    let outcome = cluster.srun(SEVERAL).program("discord", "retry").run();
    assert!(!outcome.stdout.contains("passed the fence"), "{outcome}");
    // trixie's libpmix cannot give a fence's error to several ranks of a node, so there the step ends.
    if Suite::current() == Suite::Trixie {
        outcome.assert_failed().assert_report(&["PMIX_TIMEOUT", "so the step ends"]);
    } else {
        outcome.assert_ok(6);
        assert_eq!(outcome.stdout.matches("timed out in the fence").count(), 4, "{outcome}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn nodes_that_disagree_about_collecting_are_named() {
    let cluster = Cluster::start(3);
    for (layout, ranks) in [("-N3 -n3", 3), (SEVERAL, 6)] {
        let outcome = cluster.srun(layout).program("discord", "collect").run();
        outcome.assert_report(&["the nodes disagree", "collects data", "n2 does not"]);
        assert!(!outcome.stdout.contains("passed the fence"), "{outcome}");
        if ranks > 3 && Suite::current() == Suite::Trixie {
            outcome.assert_failed();
        } else {
            assert_eq!(outcome.stdout.matches("failed the fence").count(), ranks, "{outcome}");
        }
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_cycle_is_listed_by_the_stall_report_and_by_the_timeout() {
    let cluster = Cluster::start(3);
    let job = cluster.srun("-N3 -n3").env("SLURM_PMIX_STALL_REPORT", "3").env("SLURM_PMIX_TIMEOUT", "10");
    let outcome = job.program("discord", "cycle").run();
    let [stall, timeout] = outcome.assert_failed().reports()[..] else {
        panic!("expected two lines{outcome}")
    };
    assert!(stall.contains("has waited") && timeout.contains("timed out after 10 s"), "{outcome}");
    for line in [stall, timeout] {
        let (_, cycle) = line.split_once("likely deadlock: ").unwrap_or_else(|| panic!("no cycle{outcome}"));
        assert!((0..3).all(|rank| cycle.contains(&format!("rank {rank} on n{rank} -> "))), "{outcome}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_stall_report_names_an_unconnected_rank_once_and_spares_a_slow_one() {
    let cluster = Cluster::start(3);
    let late = cluster.write("late", "#!/bin/sh\n[ $SLURM_PROCID != 2 ] || sleep 10\nexec \"$@\"\n");
    let job = |layout, seconds| cluster.srun(layout).env("SLURM_PMIX_STALL_REPORT", seconds);
    let outcome = job("-N3 -n3", "4").arg(&late).program("fence", "data 1").run();
    outcome.assert_code(0).assert_ranks_ok(0..3);
    outcome.assert_report(&["a fence over all 3 ranks has waited", "rank 2 on n2 (not yet in PMIx_Init)"]);
    job(SEVERAL, "4").program("discord", "slow").run().assert_ok(6);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_summary_gives_each_collective_and_who_came_last() {
    let cluster = Cluster::start(3);
    let outcome = cluster.srun(SEVERAL).env("SLURM_PMIX_SUMMARY", "yes").program("discord", "slow").run();
    outcome.assert_code(0).assert_ranks_ok(0..6);
    let [first, second, total] = outcome.reports()[..] else { panic!("expected three lines{outcome}") };
    assert!(first.contains("summary: 1. a fence over all 6 ranks: tree, "), "{outcome}");
    assert!(second.contains(" bytes, ") && second.ends_with(" ms, last to arrive n2"), "{outcome}");
    assert!(total.contains("summary: 2 collectives"), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_that_never_connects_is_named_on_a_step_of_one_node() {
    let cluster = Cluster::builder(1).mpi_conf("PMIxTimeout=3").mpi_conf("PMIxStallReport=2").start();
    let late = cluster.write("late", "#!/bin/sh\n[ $SLURM_PROCID != 2 ] || sleep 10\nexec \"$@\"\n");
    let outcome = cluster.srun("-N1 -n3").arg(&late).program("fence", "data 1").run();
    outcome.assert_code(0).assert_ranks_ok(0..3).assert_report(&["the start-up has waited"]);

    // Only a job's timeout that is below the site's ends this wait.
    let cluster = Cluster::builder(1).mpi_conf("PMIxStallReport=2").start();
    let outcome =
        cluster.srun("-N1 -n3").env("SLURM_PMIX_TIMEOUT", "6").program("straggler", "unconnected").run();
    let who = "rank 2 on n0 (not yet in PMIx_Init)";
    let [stall, timeout] = outcome.assert_failed().reports()[..] else {
        panic!("expected two lines{outcome}")
    };
    assert!(stall.contains("the start-up has waited") && stall.ends_with(who), "{outcome}");
    assert!(timeout.contains("timed out after 6 s") && timeout.ends_with(who), "{outcome}");
    cluster.assert_clean();
}
