//! Steps that go on without a rank or a node.

use fenceline_cluster_tests::{Cluster, Job, Running, wait_for};

use crate::paused_job::PausedJob;

fn recovering<'a>(cluster: &'a Cluster, layout: &str) -> Job<'a> {
    cluster.srun(layout).env("SLURM_PMIX_RECOVER", "1")
}

fn all_but(victim: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks).filter(move |&rank| rank != victim)
}

/// Kills the slurmd, the slurmstepd and the rank of node number `victim`, and returns the node's name.
fn kill_node(cluster: &Cluster, running: &Running, victim: usize) -> String {
    let line = running.wait_for_lines(1, "the victim runs under").remove(0);
    let words: Vec<_> = line.split(' ').collect();
    let node = format!("n{victim}");
    let slurmd = cluster.dir().join(&node).join("slurmd.pid");
    cluster.on(&node, &format!("kill -9 $(cat {}) {} {}", slurmd.display(), words[4], words[6]));
    cluster.on("head", &format!("scontrol update nodename={node} state=down reason=test"));
    node
}

/// The layout, its ranks, and the victim: first one among others, then one alone on the first node.
const LOSSES: [(&str, usize, usize); 2] = [("-N3 --ntasks-per-node=2", 6, 3), ("-N3 -n3", 3, 0)];

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn survivors_learn_of_a_lost_rank_and_go_on() {
    let cluster = Cluster::start(3);
    for (layout, ranks, victim) in LOSSES {
        let outcome = recovering(&cluster, layout).program("events", &format!("lose-rank {victim}")).run();
        outcome
            .assert_ranks_ok(all_but(victim, ranks))
            .assert_report(&[&format!("rank {victim} on"), "SIGKILL"]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn survivors_learn_of_a_lost_node_and_go_on() {
    for victim in [0, 2] {
        let cluster = Cluster::start(3);
        let running = recovering(&cluster, "-N3 -n3 --no-kill")
            .program("events", &format!("lose-node {victim}"))
            .spawn();
        let node = kill_node(&cluster, &running, victim);
        running.wait().assert_ranks_ok(all_but(victim, 3)).assert_report(&[&format!("node {node} is lost")]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Open MPI 4 has no ULFM")]
fn ulfm_shrinks_and_sums() {
    let cluster = Cluster::start(3);
    for (layout, ranks, victim) in LOSSES {
        let job = recovering(&cluster, layout).env("OMPI_MCA_mpi_ft_enable", "1");
        job.program("mpi_ulfm", &victim.to_string()).run().assert_ranks_ok(all_but(victim, ranks));
    }
    let job = recovering(&cluster, "-N3 -n3 --no-kill").env("OMPI_MCA_mpi_ft_enable", "1");
    let running = job.program("mpi_ulfm", "2 with-node").spawn();
    kill_node(&cluster, &running, 2);
    running.wait().assert_ranks_ok(0..2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn survivors_learn_of_the_head_and_another_node_that_die_together() {
    let cluster = Cluster::start(4);
    let job = recovering(&cluster, "-N4 -n4 --no-kill").env("LATECOMERS", "4");
    let job = PausedJob::start(&cluster, job, 4);
    // Both are stopped first, so that neither outlives the other.
    for signal in ["STOP", "KILL"] {
        for victim in [0, 1] {
            cluster.on(&format!("n{victim}"), &format!("kill -{signal} {}", job.stepd(victim)));
        }
    }
    wait_for(|| {
        let stderr = job.running.stderr();
        (stderr.contains("node n0 is lost") && stderr.contains("node n1 is lost")).then_some(()).ok_or(stderr)
    });
}
