//! A fence's data goes straight into libpmix's store.

use fenceline_cluster_tests::{Cluster, Suite};

const ROUNDS: usize = 100;
/// Half of what losing each reply would give.
const MOST_LOST: f64 = (ROUNDS / 4) as f64;

/// Returns by how many replies slurmstepd grew in the second half of the rounds.
fn replies_lost(cluster: &Cluster, ranks_on_a_node: usize) -> f64 {
    let job = cluster.srun(&format!("-N2 --ntasks-per-node={ranks_on_a_node}"));
    let outcome = job.program("values", &ROUNDS.to_string()).run();
    outcome.assert_code(0).assert_ranks_ok(0..2 * ranks_on_a_node);
    let mib = outcome.stdout.lines().find_map(|line| line.strip_prefix("grew by ")).unwrap();
    mib.parse::<f64>().unwrap() / ranks_on_a_node as f64
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn values_of_many_types_are_overwritten_and_slurmstepd_keeps_no_old_reply() {
    let cluster = Cluster::start(2);
    // With several ranks on a node, libpmix 4 and 5 put the keys in a table.
    for ranks in [1, 3] {
        let lost = replies_lost(&cluster, ranks);
        assert!(lost < MOST_LOST, "{lost} with {ranks} ranks on a node");
    }
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn a_site_can_leave_the_storing_to_libpmix() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxDirectStore=no").start();
    let lost = replies_lost(&cluster, 1);
    // Its leak shows that libpmix did the work.
    assert_eq!(lost > MOST_LOST, Suite::current() != Suite::Forky, "{lost}");
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn data_that_is_packed_as_in_a_debug_build_is_left_to_libpmix() {
    let builder = Cluster::builder(2).slurm_conf("SlurmdDebug=debug");
    let cluster = builder.mpi_conf("PMIxEnv=PMIX_MCA_bfrops_base_default_type=2").start();
    cluster.srun("-N2 --ntasks-per-node=2").program("values", "2").run().assert_code(0).assert_ranks_ok(0..4);
    let log = cluster.log("n0");
    assert_eq!(log.contains("a fence's data was not understood"), Suite::current() != Suite::Forky, "{log}");
}
