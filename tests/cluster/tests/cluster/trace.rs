//! The trace, under `SLURM_PMIX_TRACE` and at Slurm's debug level.

use fenceline_cluster_tests::{Cluster, Job, Outcome};

/// What every node's trace has, in this order.
const MILESTONES: &[&str] = &[
    "the step starts at",
    "the topology",
    "has loaded libpmix",
    "the PMIx server is ready",
    "Slurm has forked 2 tasks",
    "first rank has connected",
    "last rank has connected",
    "round 1 starts with",
    "round 1 ends with",
    "the PMIx server is stopped",
    "the node ends",
];

fn fence(job: Job) -> Outcome {
    let outcome = job.program("fence", "data 1024").run();
    outcome.assert_code(0).assert_ranks_ok(0..4);
    outcome
}

/// The seconds and the text of each of the node's lines for that step.
fn lines<'a>(log: &'a str, step: &str, node: &str) -> Vec<(f64, &'a str)> {
    let start = format!("fenceline: trace {step} {node} +");
    let lines = log.lines().filter_map(|line| line.split_once(&start)?.1.split_once("s: "));
    lines.map(|(seconds, text)| (seconds.parse().unwrap(), text)).collect()
}

#[track_caller]
fn time_of(lines: &[(f64, &str)], text: &str) -> f64 {
    lines
        .iter()
        .find(|line| line.1.contains(text))
        .unwrap_or_else(|| panic!("{text:?} is not in {lines:#?}"))
        .0
}

#[track_caller]
fn assert_whole(lines: &[(f64, &str)]) {
    assert!(MILESTONES.iter().map(|text| time_of(lines, text)).is_sorted(), "{lines:#?}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_setting_sends_each_nodes_trace_to_srun_and_to_slurmds_log() {
    let cluster = Cluster::start(2);
    fence(cluster.srun("-N2 --ntasks-per-node=2")).assert_quiet();
    assert!(!cluster.log("n0").contains("fenceline: trace"), "{}", cluster.log("n0"));

    let outcome = fence(cluster.srun("-N2 --ntasks-per-node=2").env("SLURM_PMIX_TRACE", "yes"));
    cluster.assert_clean();
    for (node, other) in [("n0", "n1"), ("n1", "n0")] {
        let log = cluster.log(node);
        let (logged, shown) = (lines(&log, "2.0", node), lines(&outcome.stderr, "2.0", node));
        assert_whole(&logged);
        assert!(time_of(&logged, &format!("link to {other}: up")) < time_of(&logged, "the node ends"));
        // srun exits with the last task, so it may miss the lines after that.
        assert!(logged.starts_with(&shown), "{log}{outcome}");
        assert!(shown.iter().any(|line| line.1.contains("last rank has connected")), "{outcome}");
        assert!(!log.contains("cannot reach srun"), "{log}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn slurms_debug_level_puts_the_trace_in_slurmds_log_alone() {
    let cluster = Cluster::builder(2).slurm_conf("SlurmdDebug=debug").start();
    fence(cluster.srun("-N2 --ntasks-per-node=2").env("SLURM_PMIX_DIRECT_CONN", "no")).assert_unreported();
    cluster.assert_clean();
    let log = cluster.log("n1");
    assert_whole(&lines(&log, "1.0", "n1"));
    assert!(log.contains("link to n0: messages go through Slurm"), "{log}");
    assert!(
        log.lines().filter(|line| line.contains("fenceline: trace")).all(|line| line.contains("debug: ")),
        "{log}"
    );
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_trace_shows_a_slow_rank_and_no_secret() {
    let cluster = Cluster::start(2);
    let script = r#"echo $PMIX_NAMESPACE; [ $SLURM_PROCID != 3 ] || sleep 2; exec "$0" "$@""#;
    let outcome =
        fence(cluster.srun("-N2 --ntasks-per-node=2 sh -c").arg(script).env("SLURM_PMIX_TRACE", "yes"));
    let shown = lines(&outcome.stderr, "1.0", "n1");
    let delay = time_of(&shown, "last rank has connected: rank 3") - time_of(&shown, "Slurm has forked");
    assert!(delay > 1.9, "{outcome}");

    let namespace = outcome.stdout.lines().find_map(|line| line.strip_prefix("slurm.pmix.1.0.")).unwrap();
    let (secret, _) = namespace.split_once('@').unwrap();
    assert!(!outcome.stderr.contains(secret), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_trace_names_a_rank_that_is_lost() {
    let cluster = Cluster::start(2);
    let script = r#"[ $SLURM_PROCID != 3 ] || exit 5; exec "$0" "$@""#;
    let job = cluster.srun("-N2 --ntasks-per-node=2 sh -c").arg(script).env("SLURM_PMIX_TRACE", "yes");
    job.program("fence", "data 1").run().assert_code(5);
    cluster.assert_clean();
    let log = cluster.log("n1");
    let lines = lines(&log, "1.0", "n1");
    let loss = time_of(&lines, "rank 3 on n1 exited with code 5 before PMIx_Init");
    assert!(loss < time_of(&lines, "the step is being killed"), "{log}");
}
