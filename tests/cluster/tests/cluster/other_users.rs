//! Only a step's owner gets in, even if another user of the node has read a task's whole environment.

use std::time::{Duration, Instant};

use fenceline_cluster_tests::{Cluster, Running, wait_for};

const ALICE: u32 = 64101;
const BOB: u32 = 64102;

/// Starts alice's step. Its ranks leave their environment in a file, and connect once `go` exists.
fn alices_step(cluster: &Cluster) -> Running {
    let script = r#"#!/bin/sh
        umask 022
        export -p >environment.$SLURM_PROCID
        echo waits
        until [ -e go ]; do sleep 0.1; done
        exec "$@""#;
    let job =
        cluster.srun("-n2").within("-n4").user("alice").limit(120).arg(&cluster.write("waiting", script));
    let running = job.program("fence", "data 1024").spawn();
    running.wait_for_lines(2, "waits");
    running
}

/// Runs a command on the node, outside the step, with the environment of rank 1.
fn with_environment(cluster: &Cluster, user: u32, command: &str) -> String {
    let become_user = format!("setpriv --reuid={user} --regid={user} --clear-groups");
    cluster.on("n0", &format!("{become_user} sh -c '. ./environment.1; {command}'"))
}

fn ranks_port(cluster: &Cluster) -> String {
    with_environment(cluster, BOB, "echo ${PMIX_SERVER_URI4##*:}").trim().into()
}

#[track_caller]
fn assert_undisturbed(cluster: &Cluster, running: Running) {
    let began = Instant::now();
    cluster.write("go", "");
    let outcome = running.wait();
    outcome.assert_ok(2);
    assert!(began.elapsed() < Duration::from_secs(15), "the step took {:?}{outcome}", began.elapsed());
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn another_user_can_neither_join_nor_spawn() {
    let cluster = Cluster::start(1);
    let (visitor, running) = (cluster.program("visitor"), alices_step(&cluster));
    // In a user namespace, bob's libpmix states alice's ids in good faith.
    for enter in ["", &format!("unshare --map-user={ALICE} --map-group={ALICE}")] {
        let said =
            with_environment(&cluster, BOB, &format!("{enter} {visitor} spawned || echo could not join"));
        assert_eq!(said, "could not join\n");
    }
    assert!(!cluster.work().join("spawned").exists());
    // The environment is all that the owner needs.
    assert_eq!(with_environment(&cluster, ALICE, &visitor), "joined\nrank 1 ok\n");
    assert_undisturbed(&cluster, running);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn another_users_idle_connections_hold_up_no_rank() {
    let cluster = Cluster::start(1);
    let running = alices_step(&cluster);
    let callers = format!("{} 3000 {}", cluster.program("idle_callers.py"), ranks_port(&cluster));
    with_environment(&cluster, BOB, &format!("{callers} >callers.log 2>&1 &"));
    let is_calling = || cluster.work().join("calling").exists();
    wait_for(|| if is_calling() { Ok(()) } else { Err(cluster.run("cat callers.log")) });
    assert_undisturbed(&cluster, running);
    cluster.write("leave", "");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn libpmixs_own_port_is_out_of_reach() {
    let cluster = Cluster::start(1);
    let running = alices_step(&cluster);
    let (listeners, owner) = (cluster.on("n0", "ss -Hltnp"), format!("pid={},", cluster.server("n0")));
    let servers: Vec<_> = listeners.lines().filter(|line| line.contains(&owner)).collect();
    let addresses: Vec<_> = servers.iter().filter_map(|line| line.split_whitespace().nth(3)).collect();
    assert_eq!(addresses, [format!("127.0.0.1:{}", ranks_port(&cluster))], "{listeners}");
    assert_undisturbed(&cluster, running);
}
