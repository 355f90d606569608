//! Resets and firewalls between live nodes, and steps that cannot reach srun.

use std::fs;

use fenceline_cluster_tests::{Cluster, wait_for};

use crate::paused_job::{PausedJob, firewall};

const PORT_RANGE: &str = "SrunPortRange=20000-20099";
const FROM_NODES: &str = "ip saddr 10.77.0.0/24 tcp dport 20000-20099";

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_reset_link_is_made_again() {
    let cluster = Cluster::start(3);
    let job = PausedJob::start(&cluster, cluster.srun("-N3 -n6"), 6);
    let links = || cluster.on("n0", "ss -Htn state established dst 10.77.0.4 | awk '{print $3, $4}'");
    for _ in 0..3 {
        let before = wait_for(|| Some(links()).filter(|links| !links.is_empty()).ok_or("no link".into()));
        // Not every kernel lets ss destroy a socket, but a firewall can always answer with a reset.
        cluster.on("n0", "ss -K dst 10.77.0.4");
        firewall(
            &cluster,
            "n2",
            "ip saddr 10.77.0.2 tcp sport != 6818 tcp dport != 6818 tcp flags & syn == 0 reject with tcp reset",
        );
        wait_for(|| (links() != before).then_some(()).ok_or("the link was not reset".into()));
        firewall(&cluster, "n2", "");
    }
    let outcome = job.finish();
    outcome.assert_code(0).assert_ranks_ok(0..6);
    assert!(outcome.reports().iter().all(|line| line.contains("goes through Slurm")), "{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn seconds_of_resets_on_every_port_lose_no_node() {
    let cluster = Cluster::start(3);
    let job = PausedJob::start(&cluster, cluster.srun("-N3 -n3"), 3);
    firewall(&cluster, "n0", "ip saddr { 10.77.0.3, 10.77.0.4 } meta l4proto tcp reject with tcp reset");
    job.release();
    cluster.on("n0", "sleep 4");
    firewall(&cluster, "n0", "");
    let outcome = job.running.wait();
    outcome.assert_code(0).assert_ranks_ok(0..3);
    assert!(outcome.reports().iter().all(|line| line.contains("goes through Slurm")), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_link_that_stops_carrying_frames_falls_back_to_slurm() {
    let cluster = Cluster::builder(3).slurm_conf(PORT_RANGE).start();
    for verdict in ["drop", "reject"] {
        let job = PausedJob::start(&cluster, cluster.srun("-N3 -n3"), 3);
        for node in cluster.nodes() {
            firewall(&cluster, &node, &format!("{FROM_NODES} {verdict}"));
        }
        let outcome = job.finish();
        outcome.assert_code(0).assert_ranks_ok(0..3);
        assert!(outcome.reports().iter().all(|line| line.contains("goes through Slurm")), "{outcome}");
        for node in cluster.nodes() {
            firewall(&cluster, &node, "");
        }
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_blocked_port_gives_one_warning_and_traffic_goes_through_slurm() {
    let cluster = Cluster::builder(3).slurm_conf(PORT_RANGE).start();
    for verdict in ["drop", "reject with tcp reset"] {
        for node in cluster.nodes() {
            firewall(&cluster, &node, &format!("{FROM_NODES} {verdict}"));
        }
        let job = PausedJob::start(&cluster, cluster.srun("-N3 -n6"), 6);
        job.running.wait_for_report();
        let outcome = job.finish();
        outcome.assert_code(0).assert_ranks_ok(0..6);
        outcome.assert_report(&["cannot connect to", " at 10.77.0.", ":200", "traffic goes through Slurm"]);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_failure_is_printed_though_the_launchers_port_is_blocked() {
    let cluster = Cluster::start(3);
    let job = PausedJob::start(&cluster, cluster.srun("-N3 -n3"), 3);
    // Of srun's ports, only Fenceline's also listens on IPv6, which ss shows as `*:PORT`.
    let port = cluster.on("head", r#"ss -Hltnp | awk '/"srun"/ && sub(/^\*:/, "", $4) {print $4}'"#);
    firewall(&cluster, "head", &format!("tcp dport {} drop", port.trim()));
    cluster.on("n1", &format!("kill -SEGV $(ps -o pid= --ppid {})", job.stepd(1)));
    job.running.wait().assert_failed().assert_report(&["rank 1 on n1 was killed by SIGSEGV"]);
    assert!(cluster.log("n1").contains("cannot reach srun"), "{}", cluster.log("n1"));
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn steps_work_and_fail_aloud_after_srun_has_gone() {
    let cluster = Cluster::start(3);
    let expect = |job: u32, text: &str, count: usize| {
        wait_for(|| {
            let read = |rank| fs::read_to_string(cluster.work().join(format!("{job}.{rank}.out")));
            let output: String = (0..3).flat_map(read).collect();
            (output.matches(text).count() == count).then_some(()).ok_or(format!("the output is {output:?}"))
        })
    };
    let orphan = |job: u32| {
        let running = cluster.srun("-N3 -n3 -o %A.%t.out").program("paced", &format!("go{job}")).spawn();
        expect(job, " waits under ", 3);
        // srun's child would cancel the step when srun dies.
        cluster.run(&format!(
            "srun=$(scontrol show step {job}.0 | sed -n 's/.*SrunHost:Pid=[^:]*:\\([0-9]*\\).*/\\1/p')
             kill -9 $(ps -o pid= --ppid $srun) $srun"
        ));
        running
    };
    let _srun = orphan(1);
    cluster.write("go1", "");
    expect(1, " ok\n", 3);

    let _srun = orphan(2);
    cluster.on("n1", "kill -SEGV $(ps -o pid= --ppid $(awk '{print $5}' 2.1.out))");
    expect(2, "fenceline: rank 1 on n1 was killed by SIGSEGV", 1);
    cluster.run("scancel 1 2");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn two_nodes_that_cannot_reach_each_other_talk_through_a_third() {
    let cluster = Cluster::builder(3).mpi_conf("PMIxTimeout=8").start();
    for verdict in ["drop", "reject with tcp reset"] {
        let job = PausedJob::start(&cluster, cluster.srun("-N3 -n3").env("SLURM_PMIX_RECOVER", "1"), 3);
        firewall(&cluster, "n0", &format!("ip saddr 10.77.0.4 meta l4proto tcp {verdict}"));
        firewall(&cluster, "n2", &format!("ip saddr 10.77.0.2 meta l4proto tcp {verdict}"));
        let outcome = job.finish();
        outcome.assert_code(0).assert_ranks_ok(0..3);
        assert!(outcome.reports().iter().all(|line| !line.contains("lost")), "{outcome}");
        firewall(&cluster, "n0", "");
        firewall(&cluster, "n2", "");
    }
}
