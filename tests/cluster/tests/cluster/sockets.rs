//! Fenceline's sockets drop bad callers, with bounded logging and memory, while the job goes on.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use fenceline_cluster_tests::{Cluster, wait_for};

use crate::paused_job::PausedJob;

const MOST_GROWTH_KIB: u64 = 32 << 10;

/// With `DebugFlags=MPI` Slurm logs the step's bootstrap parameters, which the job's owner may know.
fn start() -> Cluster {
    Cluster::builder(3).slurm_conf("DebugFlags=MPI").slurm_conf("SlurmdDebug=verbose").start()
}

/// Starts step 1.0 on three nodes, and returns it with its bootstrap parameters.
fn pause(cluster: &Cluster) -> (PausedJob<'_>, String) {
    let job = PausedJob::start(cluster, cluster.srun("-v -N3 -n3"), 3);
    let logs = job.running.stderr() + &cluster.log("n1");
    let (_, rest) = logs.split_once("SLURM_PMIX_INVITATION=").unwrap_or_else(|| panic!("{logs}"));
    (job, rest.chars().take_while(|&c| c == ':' || c.is_ascii_hexdigit()).collect())
}

/// Returns when the caller has seen its connections dropped. It keeps idle ones until it is waited for.
fn call(cluster: &Cluster, host: &str, arguments: &str) -> Child {
    let mut command = cluster.script();
    command.args(["on", host, &cluster.program("bad_caller.py")]).args(arguments.split(' '));
    let mut caller = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(caller.stdout.take().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "done\n", "bad_caller.py {arguments}");
    caller
}

fn stepd_kib(cluster: &Cluster, job: &PausedJob) -> u64 {
    cluster
        .on("n1", &format!("awk '/^VmHWM/ {{print $2}}' /proc/{}/status", job.stepd(1)))
        .trim()
        .parse()
        .unwrap()
}

/// Runs `bad_caller.py` on `host`, completes the job, and returns what Fenceline logged about the connections.
fn survives(cluster: &Cluster, job: PausedJob, host: &str, arguments: &str) -> String {
    let before = stepd_kib(cluster, &job);
    let mut caller = call(cluster, host, arguments);
    // The kernel sums its per-CPU counters lazily, so even the peak can seem to fall.
    let growth = stepd_kib(cluster, &job).saturating_sub(before);
    assert!(growth < MOST_GROWTH_KIB, "slurmstepd grew by {growth} KiB");
    let outcome = job.finish();
    outcome.assert_code(0).assert_ranks_ok(0..3);
    assert!(caller.wait().unwrap().success());
    cluster.assert_clean();
    let log = outcome.stderr + &cluster.log("n1");
    let lines: Vec<_> = log.lines().filter(|line| line.contains("fenceline: ")).collect();
    assert!(lines.len() < 20, "{lines:#?}");
    lines.join("\n")
}

#[track_caller]
fn assert_mentions(log: &str, reasons: &[&str]) {
    for reason in reasons {
        assert!(log.contains(reason), "{reason:?} is not in\n{log}");
    }
}

const PORT_REFUSALS: &[&str] =
    &["does not speak", "does not know the step's secret", "of step 1.1", "did not answer the challenge"];

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_nodes_port() {
    let cluster = start();
    let (job, bootstrap) = pause(&cluster);
    assert_mentions(&survives(&cluster, job, "n1", &format!("node {bootstrap}")), PORT_REFUSALS);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn sruns_port() {
    let cluster = start();
    let (job, bootstrap) = pause(&cluster);
    assert_mentions(&survives(&cluster, job, "head", &format!("srun {bootstrap}")), PORT_REFUSALS);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_forward_socket() {
    let cluster = start();
    let (job, _) = pause(&cluster);
    let socket = cluster.spool("n1").join("stepd.fenceline.1.0").display().to_string();
    let forward_as_bob = || {
        let mut command = cluster.script();
        let sent =
            command.args(["as", "bob", &cluster.program("forward.py"), "n1", &socket, "text"]).output();
        String::from_utf8(sent.unwrap().stdout).unwrap()
    };
    assert_eq!(forward_as_bob(), "13\n", "the socket's mode keeps another user out");
    // The job's user owns the socket, and may open it up.
    cluster.on("n1", &format!("chmod 666 {socket}"));
    forward_as_bob();
    wait_for(|| cluster.log("n1").contains("not the job's user").then_some(()).ok_or("bob got in".into()));
    let log = survives(&cluster, job, "n1", &format!("forward {socket}"));
    assert_mentions(&log, &["past the limit", "does not know the step's secret", "does not speak"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_ranks_listener() {
    let cluster = start();
    let (job, _) = pause(&cluster);
    let arguments = format!("ranks {}", job.ranks_port(1));
    survives(&cluster, job, "n1", &arguments);
}

fn claims(cluster: &Cluster, bootstrap: &str, count: u32, claimed: u32, sent: u32) -> String {
    let version = cluster.run("pkg-config --modversion pmix");
    format!("claim {bootstrap} {} {count} {claimed} {sent}", version.split('.').next().unwrap())
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn memory_does_not_follow_what_an_authenticated_peer_claims() {
    let cluster = start();
    let (job, bootstrap) = pause(&cluster);
    assert_eq!(survives(&cluster, job, "n1", &claims(&cluster, &bootstrap, 200, 256 << 20, 5)), "");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn authenticated_peers_past_a_limit_end_the_step_by_its_name() {
    for (count, claimed, sent, limit) in [
        (1, u32::MAX, 5, "past the limit of 268435456 to n1"),
        (9, 256 << 20, 250 << 20, "past the limit of 2147483648 bytes for all unfinished"),
        (65_600, 100, 5, "past the limit of 65536 peers"),
    ] {
        let cluster = start();
        let (job, bootstrap) = pause(&cluster);
        call(&cluster, "n1", &claims(&cluster, &bootstrap, count, claimed, sent)).wait().unwrap();
        let outcome = job.running.wait();
        assert!(outcome.assert_failed().stderr.contains(limit), "{outcome}");
        cluster.assert_clean();
    }
}
