//! Groups, their context ids, and MPI Sessions.

use std::collections::{BTreeMap, BTreeSet};

use fenceline_cluster_tests::{Cluster, Libpmix, Outcome, Suite};

/// Asserts that all members of a group printed the same context id, and that no other group has that id.
#[track_caller]
fn assert_ids(outcome: &Outcome, groups: usize) {
    let mut ids = BTreeMap::new();
    for (name, id) in outcome.stdout.lines().filter_map(|line| line.strip_prefix("group ")?.split_once(' ')) {
        assert_eq!(*ids.entry(name).or_insert(id), id, "{name}{outcome}");
    }
    assert_eq!((ids.len(), BTreeSet::from_iter(ids.values()).len()), (groups, groups), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn members_share_an_id_that_no_other_group_has() {
    let cluster = Cluster::start(3);
    assert_ids(cluster.srun("-N3 --ntasks-per-node=2").program("groups", "ids").run().assert_ok(6), 3);
    assert_ids(
        cluster.srun("-N3 --ntasks-per-node=2").program("groups", "overlap 20").run().assert_ok(6),
        60,
    );
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_group_brings_data_and_info_and_numbers_its_members() {
    let cluster = Cluster::start(3);
    for mode in ["data", "ranks", "info"] {
        cluster.srun("-N3 --ntasks-per-node=2").program("groups", mode).run().assert_ok(6);
    }
    cluster.srun("-N1 -n3").program("groups", "local").run().assert_ok(3);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ids_return_and_each_misuse_has_its_own_error() {
    let cluster = Cluster::start(3);
    let with_two_ids = |mode| {
        cluster
            .srun("-N3 --ntasks-per-node=2")
            .env("SLURM_PMIX_MAX_GROUPS", "2")
            .program("groups", mode)
            .run()
    };
    with_two_ids("cycles 200").assert_ok(6);
    with_two_ids("twice").assert_code(0).assert_ranks_ok(0..6);
    with_two_ids("run-out").assert_code(0).assert_ranks_ok(0..6).assert_report(&["third"]);
    let disputed = cluster.srun("-N3 -n3").program("groups", "disagree").run();
    disputed.assert_code(0).assert_ranks_ok(0..3).assert_report(&["disagree about its members"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "trixie", ignore = "libpmix 5 keeps no record of a group that is made by invitation")]
fn a_group_made_by_invitation_is_destructed_once() {
    Cluster::start(2).srun("-N2 --ntasks-per-node=2").program("groups", "invite").run().assert_ok(4);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_group_made_by_invitation_is_destructed_once_with_libpmix_6() {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Conda("6.1.0")).start();
    let enter = format!("env LD_PRELOAD={}", cluster.libpmix(Libpmix::Conda("6.1.0")));
    let outcome = cluster.srun("-N2 --ntasks-per-node=2").args(&enter).program("groups", "invite").run();
    // libpmix prints a line at the second destruct.
    outcome.assert_code(0).assert_unreported().assert_ranks_ok(0..4);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_that_listens_as_mpich_does_hears_of_its_applications_process_set() {
    let cluster = Cluster::start(2);
    let program = cluster.program("process_sets");
    let conf = cluster.write("two.conf", &format!("0,3 {program}\n1-2,4 {program}\n"));
    let outcome = cluster.srun("-N2 -n5 --multi-prog").arg(&conf).run();
    outcome.assert_ok(5);
    for (rank, app) in [0, 1, 1, 0, 1].into_iter().enumerate() {
        outcome.assert_line(&[&format!("rank {rank} is in slurm://app/{app}: {}.", ["0 3", "1 2 4"][app])]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Open MPI 4 has no Sessions")]
fn every_process_set_that_open_mpi_lists_makes_a_communicator() {
    let cluster = Cluster::start(2);
    let program = cluster.program("mpi_listed_sets");
    let conf = cluster.write("two.conf", &format!("0-1 {program}\n2 {program}\n"));
    let outcome = cluster.srun("-N2 -n3 --multi-prog").arg(&conf).run();
    outcome.assert_ok(3).assert_line(&["rank 0: mpi://WORLD has 3"]);
    // Open MPI 5 cannot read the number of the host's sets, and would overrun its memory with their members.
    let lists_applications = outcome.stdout.contains("rank 0: slurm://app/0 has 2");
    assert_eq!(lists_applications, Suite::current() == Suite::Forky, "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Open MPI 4 has no Sessions")]
fn mpi_sessions_make_communicators() {
    let cluster = Cluster::start(3);
    for (layout, ranks) in [("-N3 --ntasks-per-node=2", 6), ("-N2 -n2", 2), ("-N1 -n4", 4)] {
        cluster.srun(layout).program("mpi_sessions", "").run().assert_ok(ranks);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Open MPI 4 has no Sessions")]
#[cfg_attr(suite = "trixie", ignore = "Open MPI 5 cannot use a host's process sets")]
fn mpi_sessions_see_each_application_as_a_process_set() {
    let cluster = Cluster::start(3);
    let program = cluster.program("mpi_sessions");
    let conf =
        cluster.write("two.conf", &format!("0-2 {program} slurm://app/0 3\n3-4 {program} slurm://app/1 2\n"));
    cluster.srun("-N3 -n5 --multi-prog").arg(&conf).run().assert_ok(5);
}
