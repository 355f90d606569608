//! Ranks that die on all nodes at once, and a task that does not die at all.

use fenceline_cluster_tests::{Cluster, wait_for};

use crate::paused_job::PausedJob;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_that_all_die_together_get_a_line() {
    let cluster = Cluster::start(3);
    for (signal, name) in [(9, "SIGKILL"), (11, "SIGSEGV")] {
        for layout in ["-N1 -n1", "-N1 -n4", "-N3 -n6"] {
            let outcome = cluster.srun(layout).program("together", &signal.to_string()).run();
            outcome.assert_code(128 + signal).assert_report(&[&format!("was killed by {name}")]);
        }
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_failure_on_every_node_makes_each_call_to_the_controller_once() {
    let cluster = Cluster::start(6);
    // In the last script the tasks run on, so the step has to be killed.
    for script in ["exec PROGRAM 9", "exec PROGRAM 11", "PROGRAM 11; exec sleep 100"] {
        cluster.on("head", "sdiag --reset");
        let script = script.replace("PROGRAM", &cluster.program("together"));
        let outcome = cluster.srun("-N6 -n6 sh -c").arg(&script).run();
        assert_eq!(outcome.assert_failed().reports().len(), 1, "{outcome}");
        let statistics = cluster.on("head", "sleep 2; sdiag");
        let count = |call: &str| -> usize {
            let line = statistics.lines().find(|line| line.contains(&format!("REQUEST_{call} ")));
            line.map_or(0, |line| {
                line.split("count:").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
            })
        };
        assert_eq!(count("JOB_STEP_INFO"), 1, "{script}: {statistics}");
        // srun may send one of its own.
        assert!(count("CANCEL_JOB_STEP") <= 2, "{script}: {statistics}");
        assert!(count("JOB_INFO_SINGLE") <= 1, "{script}: {statistics}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_task_that_cannot_be_killed_holds_only_its_own_node() {
    let cluster = Cluster::start(3);
    // Under recovery, nothing else ends the other nodes' wait.
    let job = PausedJob::start(
        &cluster,
        cluster.srun("-N3 -n3").env("SLURM_PMIX_RECOVER", "1").env("SLURM_PMIX_TRACE", "yes"),
        3,
    );
    let (holder, held) = (cluster.program("unkillable"), cluster.work().join("held"));
    let task = format!("$(cut -d ' ' -f 1 /proc/{0}/task/{0}/children)", job.stepd(2));
    let holder = cluster.on("n2", &format!("{holder} {task} 200 >{} 2>&1 & echo $!", held.display()));
    wait_for(|| {
        std::fs::read_to_string(&held)
            .is_ok_and(|text| text == "holding\n")
            .then_some(())
            .ok_or("no hold".into())
    });
    cluster.run("scancel 1.0");
    for node in ["n0", "n1"] {
        wait_for(|| {
            let log = cluster.log(node);
            log.contains("no other node needs this one any more").then_some(()).ok_or(log)
        });
    }
    assert_eq!(cluster.on("n2", &format!("ps -o comm= -p {task}")), "paced\n");
    cluster.on("n2", &format!("kill {holder}"));
    job.running.wait().assert_failed();
    cluster.assert_clean();
}
