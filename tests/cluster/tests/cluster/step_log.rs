//! `PMIxStepLog`, and `fenceline report` on what it has written.

use std::fs;

use fenceline_cluster_tests::{Builder, Cluster, wait_for};
use serde_json::{Value, json};

use crate::command::fenceline;

/// Each host has a `/run` of its own.
const LOG: &str = "/run/logs/steps";

fn logging(builder: Builder) -> Cluster {
    let cluster = builder.mpi_conf(&format!("PMIxStepLog={LOG}")).start();
    for node in cluster.nodes() {
        cluster.on(&node, "mkdir /run/logs");
    }
    cluster
}

fn all_lines(cluster: &Cluster) -> String {
    cluster.nodes().map(|node| cluster.on(&node, &format!("cat {LOG} 2>/dev/null || true"))).collect()
}

#[track_caller]
fn assert_record(cluster: &Cluster, job: u32, expected: Value) -> Value {
    let record = wait_for(|| {
        let lines = all_lines(cluster);
        let mut records = Vec::from_iter(lines.lines().flat_map(serde_json::from_str::<Value>));
        records.retain(|record| record["job"] == job);
        if records.len() == 1 {
            Ok(records.remove(0))
        } else {
            Err(format!("job {job} has not one record in:\n{lines}"))
        }
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&record[field], value, "{field} in {record}");
    }
    record
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn each_step_leaves_one_line_with_its_outcome() {
    let cluster = logging(Cluster::builder(4).mpi_conf("PMIxTreeWidth=2").mpi_conf("PMIxStallReport=2"));
    let all = || {
        cluster
            .srun("-N4 --ntasks-per-node=2")
            .env("SLURM_PMIX_STEP_LOG", "/tmp/mine")
            .env("PMIxStepLog", "/tmp/mine")
    };
    let late = cluster.write("late", "#!/bin/sh\n[ $SLURM_PROCID != 7 ] || sleep 5\nexec \"$@\"\n");
    all().user("alice").arg(&late).program("fence", "data 1").run().assert_code(0);
    let record = assert_record(
        &cluster,
        1,
        json!({"version": 1, "step": 0, "user": "alice", "nodes": 4, "node_list": "n[0-3]", "ranks": 8,
            "protocols": ["pmix"], "last_node": "n3", "outcome": "completed", "exit_code": 0, "cause": null}),
    );
    let [connected, fenced] = ["connected_ms", "first_fence_ms"].map(|time| record[time].as_u64().unwrap());
    assert!(4000 < connected && connected <= fenced && record["stalls"][0]["node"] == "n3", "{record}");
    assert!(record["libpmix"].is_string(), "{record}");

    all().args("sh -c").arg("exit $((SLURM_PROCID == 5 ? 3 : 0))").run().assert_code(3);
    let expected = json!({"outcome": "task_failed", "exit_code": 3, "culprit_rank": 5, "protocols": [], "connected_ms": null});
    assert_record(&cluster, 2, expected);

    all().program("control", "terminate").run().assert_code(143);
    assert_record(&cluster, 3, json!({"outcome": "rank_lost", "culprit_node": "n3", "culprit_rank": 7}));

    all().env("SLURM_PMIX_TIMEOUT", "3").program("hang", "late 4").run().assert_failed();
    assert_record(&cluster, 4, json!({"outcome": "timed_out", "culprit_node": "n2", "culprit_rank": 4}));

    let job = all().program("hang", "late 4").spawn();
    job.wait_for_lines(8, "waits");
    cluster.run("scancel 5");
    job.wait().assert_failed();
    assert_record(&cluster, 5, json!({"outcome": "cancelled", "culprit_node": null}));

    let abort = "cmd=abort exitcode=9 message=\"}\x1b[2J%s\\";
    cluster.srun("-n1").arg("python3").program("pmi_lines.py", "").arg(abort).run().assert_code(9);
    let record =
        assert_record(&cluster, 6, json!({"outcome": "aborted", "exit_code": 9, "protocols": ["pmi1"]}));
    assert!(record["cause"].as_str().unwrap().ends_with(": \"}\\u{1b}[2J%s\\"), "{record}");

    all().env("SLURM_PMIX_DIRECT_CONN", "no").program("fence", "data 1").run().assert_ok(8);
    assert_record(&cluster, 7, json!({"outcome": "completed", "through_slurm": true}));

    all().env("SLURM_PMIX_TMPDIR", "/nowhere").arg("true").run().assert_failed();
    assert_record(&cluster, 8, json!({"outcome": "fault", "culprit_node": "n0"}));

    fs::write(cluster.work().join("steps"), all_lines(&cluster)).unwrap();
    let report = cluster.attempt("root", &format!("{} report steps", fenceline(&cluster)));
    report
        .assert_code(0)
        .assert_line(&["8 steps: 1 aborted, 1 cancelled, 2 completed"])
        .assert_line(&["5-16 7 "]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_lost_node_is_recorded_even_if_it_was_the_first() {
    let cluster = logging(Cluster::builder(4));
    for (number, nodes, victim) in [(1, "n[0-1]", "n1"), (2, "n[2-3]", "n2")] {
        let job =
            cluster.srun(&format!("-N2 --ntasks-per-node=2 -w {nodes}")).program("hang", "late 0 2").spawn();
        job.wait_for_lines(4, "waits");
        let stepd = cluster.on(victim, "pgrep -x slurmstepd");
        cluster.on(victim, &format!("kill -KILL {}", stepd.trim()));
        assert_record(
            &cluster,
            number,
            json!({"outcome": "node_lost", "lost_nodes": [victim], "culprit_node": victim}),
        );
        job.wait().assert_failed();
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn rotation_and_a_full_disk_cost_no_job_and_no_later_record() {
    let cluster = logging(Cluster::builder(1));
    let run = || _ = cluster.srun("-n2").program("fence", "data 1").run().assert_ok(2);
    cluster.on("n0", "mount -t tmpfs -o size=8k none /run/logs");
    run();
    assert_record(&cluster, 1, json!({}));
    cluster.on("n0", &format!("mv {LOG} {LOG}.1; yes '' | head -c 4000 >{LOG}"));
    run();
    let is_kept = |log: &String| log.contains("No space left on device") && log.contains("\"job\":2");
    wait_for(|| Some(cluster.log("n0")).filter(is_kept).ok_or("slurmd's log lacks the record".into()));
    cluster.on("n0", &format!("rm {LOG}.1"));
    run();
    assert_record(&cluster, 3, json!({"outcome": "completed"}));
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn records_go_to_syslog() {
    let cluster = Cluster::builder(1).mpi_conf("PMIxStepLog=syslog").start();
    // The node gets a /dev of its own, so that the host's syslog hears nothing.
    cluster.on("n0", "mkdir /run/dev; cp -a /dev/null /dev/zero /dev/urandom /run/dev; mkdir -m 1777 /run/dev/shm; mount --bind /run/dev /dev");
    let listen = "import socket; s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); s.bind('/dev/log'); \
        open('listens', 'w'); print(s.recv(9000).decode())";
    std::thread::scope(|scope| {
        let heard = scope.spawn(|| cluster.on("n0", &format!("timeout 60 python3 -c \"{listen}\"")));
        cluster.run("until [ -e listens ]; do sleep 0.1; done");
        cluster.srun("-n2").program("fence", "data 1").run().assert_ok(2);
        cluster.write("syslog", &heard.join().unwrap());
    });
    cluster
        .attempt("root", &format!("{} report syslog", fenceline(&cluster)))
        .assert_line(&["1 step: 1 completed"]);
}
