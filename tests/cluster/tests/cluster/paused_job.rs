//! A job that waits in a fence until the test releases it, and helpers for causing faults meanwhile.

use std::fs;

use fenceline_cluster_tests::{Cluster, Job, Outcome, Running};

pub struct PausedJob<'a> {
    cluster: &'a Cluster,
    pub running: Running,
    lines: Vec<String>,
}

impl<'a> PausedJob<'a> {
    /// Returns once all ranks are past their first fence.
    pub fn start(cluster: &'a Cluster, job: Job<'_>, ranks: usize) -> Self {
        let _ = fs::remove_file(cluster.work().join("go"));
        let running = job.limit(240).program("paced", "go").spawn();
        let lines = running.wait_for_lines(ranks, " waits under ");
        Self { cluster, running, lines }
    }

    /// The id of a rank's slurmstepd, on its host.
    pub fn stepd(&self, rank: usize) -> &str {
        self.word(rank, 4)
    }

    /// The port that a rank connects to.
    pub fn ranks_port(&self, rank: usize) -> &str {
        self.word(rank, 6).rsplit(':').next().unwrap()
    }

    pub fn release(&self) {
        self.cluster.write("go", "");
    }

    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.release();
        self.running.wait()
    }

    fn word(&self, rank: usize, index: usize) -> &str {
        let line = self.lines.iter().find(|line| line.starts_with(&format!("rank {rank} "))).unwrap();
        line.split(' ').nth(index).unwrap()
    }
}

/// Replaces the rules for what comes in to one of the cluster's hosts.
pub fn firewall(cluster: &Cluster, host: &str, rules: &str) {
    let table =
        format!("table inet test {{ chain input {{ type filter hook input priority 0; {rules}\n }}; }}");
    cluster.on(host, &format!("nft flush ruleset; nft '{table}'"));
}

/// Prints a time that no test asserts. `--nocapture` shows it.
pub fn print_time(what: &str, seconds: f64) {
    eprintln!("measured: {seconds:.2} s for {what}");
}
