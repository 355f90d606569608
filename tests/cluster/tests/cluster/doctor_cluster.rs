//! `fenceline doctor --cluster`.

use fenceline_cluster_tests::{Cluster, Outcome};

use crate::{command::fenceline, paused_job::firewall};

fn doctor(cluster: &Cluster, arguments: &str) -> Outcome {
    cluster.attempt(
        "nobody",
        &format!("SLURM_PMIX_TIMEOUT=7 {} doctor --cluster {arguments}", fenceline(cluster)),
    )
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn nodes_that_agree_are_folded_and_the_others_named() {
    let cluster = Cluster::builder(5).mpi_conf("PMIxTimeout=100").start();
    let outcome = doctor(&cluster, "");
    outcome.assert_code(0).assert_line(&["n[0-4] pmix_rs 0.1.0", "PMIxTimeout=100"]);
    outcome.assert_line(&["ok links n[0-4] reach each other"]).assert_line(&["0 faults and 0 warnings"]);
    assert!(outcome.stderr.contains("asked 5 of 5 nodes"), "{outcome}");
    doctor(&cluster, "--nodes n9").assert_code(3).assert_report(&["no node n9"]);

    doctor(&cluster, "-- --partition=none").assert_code(1).assert_line(&["Slurm refused the step: n[0-4]"]);

    // Only the node whose slurmd has been restarted has the new value.
    cluster.on("head", "sed -i s/=100/=200/ $(dirname $SLURM_CONF)/mpi.conf");
    cluster.restart("n3");
    cluster.on("head", "scontrol update nodename=n4 state=drain reason=test");
    firewall(&cluster, "n1", "ip saddr 10.77.0.0/24 tcp dport 61000-65535 reject with tcp reset");
    let outcome = doctor(&cluster, "");
    outcome.assert_code(1).assert_line(&["PMIxTimeout is \"200\" on n3, and \"100\" on n[0-2]"]);
    outcome
        .assert_line(&["not asked, since drained: n4"])
        .assert_line(&["FAULT links n[0,2-3] cannot connect to n1"]);
}
