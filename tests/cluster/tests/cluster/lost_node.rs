//! Nodes that die, fall silent, pause or start late.

use std::time::Instant;

use fenceline_cluster_tests::{Cluster, PROMPTLY, wait_for};

use crate::paused_job::{PausedJob, firewall, print_time};

/// Slurm itself may wait long for a node that is gone, so this watches Fenceline's line and the other nodes.
fn assert_names_and_ends(cluster: &Cluster, job: &PausedJob, victim: usize, what: &str) -> String {
    let since = Instant::now();
    let report = job.running.wait_for_report();
    print_time(what, since.elapsed().as_secs_f64());
    for survivor in (0..3).filter(|&node| node != victim) {
        let stepd = job.stepd(survivor);
        wait_for(|| {
            match cluster.on(&format!("n{survivor}"), &format!("ps -o pid= --ppid {stepd} || true")).trim() {
                "" => Ok(()),
                tasks => Err(format!("n{survivor} still runs {tasks}")),
            }
        });
    }
    report
}

fn kill_stepd(victim: usize, direct_links: bool) {
    let cluster = Cluster::start(3);
    let srun = cluster.srun("-N3 -n3");
    let job = PausedJob::start(
        &cluster,
        if direct_links { srun } else { srun.env("SLURM_PMIX_DIRECT_CONN", "no") },
        3,
    );
    let death = cluster.on(&format!("n{victim}"), &format!("date +%s.%N; kill -9 {}", job.stepd(victim)));
    // Without a link that closes, the death is noticed only when a waiting node next probes this one.
    if direct_links {
        job.running.assert_reported_within(PROMPTLY, &death);
    }
    let report =
        assert_names_and_ends(&cluster, &job, victim, &format!("the killed slurmstepd of n{victim}"));
    assert!(report.contains(&format!("node n{victim} is lost with rank {victim}")), "{report}");
    let since = Instant::now();
    job.running.wait().assert_failed().assert_report(&["is lost"]);
    print_time("srun to end after that", since.elapsed().as_secs_f64());
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_killed_slurmstepd_at_a_leaf() {
    kill_stepd(2, true);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_killed_slurmstepd_at_the_root() {
    kill_stepd(0, true);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_killed_slurmstepd_without_direct_links() {
    kill_stepd(2, false);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_node_off_the_network_is_named_at_the_sites_timeout() {
    for victim in [2, 0] {
        let cluster = Cluster::builder(3).mpi_conf("PMIxTimeout=10").start();
        let job = PausedJob::start(&cluster, cluster.srun("-N3 -n3"), 3);
        let node = format!("n{victim}");
        cluster.on(&node, "ip link set eth0 down");
        let report =
            assert_names_and_ends(&cluster, &job, victim, &format!("the silence of {node}, timeout 10 s"));
        assert!(report.contains(&format!("rank {victim} on {node} (silent)")), "{report}");
        cluster.on(&node, "ip link set eth0 up");
        job.running.wait().assert_failed();
        cluster.assert_clean();
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_node_that_pauses_for_ten_seconds_is_waited_for() {
    let cluster = Cluster::start(3);
    let job = PausedJob::start(&cluster, cluster.srun("-N3 -n3"), 3);
    cluster.on("n0", &format!("kill -STOP {}", job.stepd(0)));
    firewall(&cluster, "n1", "drop");
    job.release();
    cluster.on("n0", &format!("sleep 10; kill -CONT {}", job.stepd(0)));
    firewall(&cluster, "n1", "");
    job.finish().assert_ok(3);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_node_with_a_long_prolog_is_waited_for() {
    let prolog = "#!/bin/sh\n[ \"$SLURMD_NODENAME\" != n1 ] || sleep 45\n";
    let cluster =
        Cluster::builder(3).slurm_conf("Prolog=/run/prolog").slurm_conf("MessageTimeout=60").start();
    let prolog = cluster.write("prolog", prolog);
    for node in cluster.nodes() {
        cluster.on(&node, &format!("cp {prolog} /run/prolog"));
    }
    let outcome = cluster.srun("-N3 -n6").limit(150).program("fence", "data 1024").run();
    outcome.assert_code(0).assert_ranks_ok(0..6);
    // Whether the other nodes start meanwhile, and so have a stall to report, is up to Slurm.
    assert!(outcome.reports().iter().all(|line| line.ends_with("on n1 (not started)")), "{outcome}");
}

/// The glue takes ENOENT and ECONNREFUSED, and nothing else, to mean that a step is gone from a node.
#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn slurm_tells_a_missing_listener_from_a_dead_slurmd() {
    let cluster = Cluster::builder(2).slurm_conf("MessageTimeout=5").start();
    let socket = cluster.spool("n1").join("stepd.fenceline.1.0");
    let command = format!("{} n1 {} text", cluster.program("forward.py"), socket.display());
    let forward = |case: &str| {
        let since = Instant::now();
        let code: i32 = cluster.run(&command).trim().parse().unwrap();
        print_time(&format!("slurm_forward_data to return {code} for {case}"), since.elapsed().as_secs_f64());
        code
    };
    assert_eq!(forward("a missing socket"), 2);
    let job = PausedJob::start(&cluster, cluster.srun("-N2 -n2"), 2);
    assert_eq!(forward("a live step"), 0);
    cluster.on("n1", &format!("kill -9 {}", job.stepd(1)));
    job.running.wait_for_report();
    assert_eq!(forward("a dead slurmstepd"), 111);
    cluster.on("n1", &format!("kill -9 $(cat {}/n1/slurmd.pid)", cluster.dir().display()));
    assert!(![0, 2, 111].contains(&forward("a dead slurmd")));
}
