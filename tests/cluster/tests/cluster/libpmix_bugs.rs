//! Legal programs that meet bugs in libpmix's timers and in its handling of lost ranks.

use std::ops::RangeInclusive;
use std::thread::sleep;
use std::time::Duration;

use fenceline_cluster_tests::{Cluster, Outcome};

type Versions = RangeInclusive<[u32; 3]>;

const CONNECT_TIMER_IS_ARMED_AGAIN: Versions = [4, 2, 0]..=[6, 1, 0];
const FENCE_ERROR_REACHES_ONE_RANK: Versions = [4, 2, 3]..=[6, 1, 0];
const GROUP_TIMER_IS_BROKEN: Versions = [4, 2, 0]..=[4, 2, 2];

fn cluster(nodes: usize) -> Cluster {
    Cluster::builder(nodes).scrambling_freed_memory().mpi_conf("PMIxTimeout=10").start()
}

fn has_bug(cluster: &Cluster, versions: &Versions) -> bool {
    let numbers: Vec<_> =
        cluster.libpmix_version().split('.').map(|number| number.parse().unwrap()).collect();
    versions.contains(&numbers.try_into().unwrap())
}

/// Where libpmix has the bug, the step may end instead, with a line that offers a remedy.
#[track_caller]
fn assert_passed_or_explained(cluster: &Cluster, outcome: &Outcome, ranks: usize, bug: &Versions) {
    if outcome.code != 0 && has_bug(cluster, bug) {
        let library = format!("(libpmix {}", cluster.libpmix_version());
        outcome.assert_report(&["the PMIx server on n", &library, "; "]);
    } else {
        outcome.assert_code(0).assert_ranks_ok(0..ranks);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_connects_timeout_passes_after_it_has_succeeded() {
    let cluster = cluster(2);
    let outcome = cluster.srun("-N2 --ntasks-per-node=2").program("timers", "connect").run();
    assert_passed_or_explained(&cluster, &outcome, 4, &CONNECT_TIMER_IS_ARMED_AGAIN);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_groups_timeout_passes_after_it_has_succeeded() {
    let cluster = cluster(2);
    let outcome = cluster.srun("-N2 --ntasks-per-node=2").program("timers", "group").run();
    assert_passed_or_explained(&cluster, &outcome, 4, &GROUP_TIMER_IS_BROKEN);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_group_times_out_within_a_node() {
    let cluster = cluster(1);
    let outcome = cluster.srun("-N1 -n2").program("timers", "late-group").run();
    assert_passed_or_explained(&cluster, &outcome, 2, &GROUP_TIMER_IS_BROKEN);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_dies_just_before_a_fence_times_out() {
    let cluster = cluster(2);
    for milliseconds in ["1850", "1980"] {
        let job = cluster.srun("-N2 --ntasks-per-node=3").env("SLURM_PMIX_RECOVER", "1");
        let outcome = job.program("timers", "death").arg(milliseconds).run();
        if has_bug(&cluster, &FENCE_ERROR_REACHES_ONE_RANK) {
            assert!(
                outcome.assert_failed().stderr.contains("cannot tell that to several ranks"),
                "{outcome}"
            );
        } else {
            outcome.assert_ranks_ok([0, 2, 3, 4, 5]);
        }
        assert!(outcome.stderr.contains("rank 1 on n0 was killed by SIGKILL"), "{outcome}");
        assert!(!outcome.stderr.contains("the PMIx server"), "{outcome}");
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_connect_ends_about_when_it_times_out() {
    let cluster = cluster(2);
    for milliseconds in ["950", "990", "1010", "1500"] {
        let outcome = cluster.srun("-N2 -n2").program("timers", "late-connect").arg(milliseconds).run();
        outcome.assert_code(0).assert_ranks_ok(0..2);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_connects_answer_and_its_timeout_reach_the_server_together() {
    let cluster = cluster(2);
    let running = cluster.srun("-N2 -n2").program("timers", "paced-connect").spawn();
    running.wait_for_lines(2, "waits");
    let server = cluster.server("n0");
    cluster.on("n0", &format!("sleep 0.3; kill -STOP {server}; touch go; sleep 4; kill -CONT {server}"));
    running.wait().assert_code(0).assert_ranks_ok(0..2);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_connects_answer_comes_after_libpmix_has_given_up_on_it() {
    let cluster = cluster(2);
    let running = cluster.srun("-N2 --ntasks-per-node=2").program("timers", "paced-connect").spawn();
    running.wait_for_lines(4, "waits");
    // Rank 0 is in the next fence when the answer comes, and its neighbour is not yet.
    let stepd = format!("$(ps -o ppid= {})", cluster.server("n0"));
    cluster
        .on("n0", &format!("sleep 0.3; kill -STOP {stepd}; sleep 4; kill -CONT {stepd}; sleep 1; touch go"));
    running.wait().assert_code(0).assert_ranks_ok(0..4);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn two_ranks_die_together_in_a_fence_within_their_node() {
    let cluster = cluster(2);
    for (layout, survivors) in [("-w n0 -n4", &[0, 1][..]), ("-N2 --ntasks-per-node=4", &[0, 1, 4, 5, 6, 7])]
    {
        let running = cluster.srun(layout).env("SLURM_PMIX_RECOVER", "1").program("two_victims", "").spawn();
        let process = |rank| {
            let line = running.wait_for_lines(1, &format!("rank {rank} is process ")).remove(0);
            line.rsplit(' ').next().unwrap().to_owned()
        };
        let (waiting, late, server) = (process(2), process(3), cluster.server("n0"));
        sleep(Duration::from_secs(1));
        // The server finds both sockets closed when it wakes, first that of the rank which is not in the fence.
        let deaths = format!("kill -KILL {late}; sleep 0.2; kill -KILL {waiting}; sleep 0.2");
        cluster.on("n0", &format!("kill -STOP {server}; {deaths}; kill -CONT {server}"));
        let outcome = running.wait();
        outcome.assert_ranks_ok(survivors.iter().copied());
        assert!(!outcome.stderr.contains("the PMIx server"), "{outcome}");
        cluster.assert_clean();
    }
}
