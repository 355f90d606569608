//! The cluster that the tests share, and ways to look at a step on it.

use std::fs;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use fenceline_cluster_tests::{Cluster, Job, Outcome, Running, wait_for};

/// The kernel cuts a process's name to 15 characters.
pub const SERVER: &str = "fenceline-serve";

/// Runs a test on two nodes with two CPUs each, which it must leave as it found them.
///
/// A cluster is slow to start under emulation, so it passes from test to test until one fails.
pub fn on_site(test: impl FnOnce(&Cluster)) {
    static SHARED: Mutex<Option<Cluster>> = Mutex::new(None);
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    let cluster = shared.take().unwrap_or_else(|| Cluster::builder(2).cgroups().start());
    let _ = fs::remove_file(cluster.work().join("go"));
    test(&cluster);
    assert_idle(&cluster);
    *shared = Some(cluster);
}

/// Waits until no node is busy or drained, or has a cgroup, process or file that belongs to a job.
pub fn assert_idle(cluster: &Cluster) {
    wait_for_output("2 idle none", || cluster.run("sinfo -h -o '%D %T %E'"));
    // At this depth an idle node has only the cgroups that slurmd makes for itself.
    let cgroups = "find /sys/fs/cgroup -mindepth 3 -type d ! -name system ! -name slurmd";
    for node in cluster.nodes() {
        wait_for_output("", || cluster.on(&node, cgroups));
    }
    cluster.assert_clean();
}

#[track_caller]
pub fn wait_for_output(expected: &str, command: impl Fn() -> String) {
    wait_for(|| match command().trim() {
        output if output == expected => Ok(()),
        output => Err(format!("expected {expected:?}, but the output is:\n{output}")),
    });
}

/// Both nodes share the guest's CPUs, so MPI's ranks must not spin.
pub fn srun<'a>(cluster: &'a Cluster, options: &str) -> Job<'a> {
    cluster.srun(options).env("OMPI_MCA_mpi_yield_when_idle", "1").limit(180)
}

/// The id of the one job that is running.
pub fn job_id(cluster: &Cluster) -> u32 {
    cluster.run("squeue -h -t running -o %A").trim().parse().expect("one running job")
}

/// A step with one rank on each node. Rank 0 waits in a fence, which rank 1 enters when it is told to.
pub struct PausedStep<'a> {
    cluster: &'a Cluster,
    pub running: Running,
    pub job: u32,
}

impl<'a> PausedStep<'a> {
    pub fn start(cluster: &'a Cluster, options: &str) -> Self {
        let running = srun(cluster, "-N2 -n2").args(options).program("paced", "go").spawn();
        running.wait_for_lines(2, " waits under ");
        Self { cluster, running, job: job_id(cluster) }
    }

    /// The process id of the slurmstepd on node `index`.
    pub fn stepd(&self, index: usize) -> u32 {
        let lines = self.running.wait_for_lines(1, &format!("rank {index} waits under "));
        lines[0].split(' ').nth(4).unwrap().parse().unwrap()
    }

    pub fn rank(&self, index: usize) -> u32 {
        self.child_of_stepd(index, "paced")
    }

    pub fn server(&self, index: usize) -> u32 {
        self.child_of_stepd(index, SERVER)
    }

    pub fn finish(self) -> Outcome {
        self.cluster.write("go", "");
        self.running.wait()
    }

    /// Kills a process on n1. The step must then fail within 15 s.
    #[track_caller]
    pub fn lose(self, process: u32) -> Outcome {
        self.cluster.on("n1", &format!("kill -KILL {process}"));
        let killed = Instant::now();
        let outcome = self.running.wait();
        let took = killed.elapsed();
        eprintln!("measured: {took:.2?} from the kill to srun's exit");
        assert!(took < Duration::from_secs(15), "the step ended after {took:?}{outcome}");
        outcome.assert_failed();
        outcome
    }

    fn child_of_stepd(&self, index: usize, name: &str) -> u32 {
        let command = format!("pgrep -P {} -x {name}", self.stepd(index));
        self.cluster.on(&format!("n{index}"), &command).trim().parse().expect("one such process")
    }
}
