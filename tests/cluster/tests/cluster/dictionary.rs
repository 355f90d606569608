//! Fenceline stands in front of libpmix 5's search of its keys, and of no other version's.

use std::process::Command;

use fenceline_cluster_tests::{Cluster, Suite};

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn keys_are_remembered_on_libpmix_5_alone() {
    let cluster = Cluster::builder(1).slurm_conf("SlurmdDebug=debug").start();
    cluster.srun("-n1").arg("true").run().assert_code(0);
    let log = cluster.log("n0");
    assert_eq!(log.contains("libpmix's keys are remembered"), Suite::current() == Suite::Trixie, "{log}");
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn the_commands_client_leaves_the_search_to_libpmix() {
    let program = Suite::current().plugin().join("fenceline-rank");
    let exports = Command::new("nm").args(["--dynamic", "--defined-only"]).arg(program).output().unwrap();
    assert!(exports.status.success(), "{exports:?}");
    assert!(!String::from_utf8_lossy(&exports.stdout).contains("pmix_"), "{exports:?}");
}
