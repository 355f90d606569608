//! PMIx tools, and `PMIx_Job_control`.

use fenceline_cluster_tests::{Cluster, Suite, wait_for};

const ALICE: u32 = 64101;
const BOB: u32 = 64102;

/// Runs a command on a node, outside the step, as after a login. Returns all that it printed.
fn on_node(cluster: &Cluster, node: &str, user: u32, command: &str) -> String {
    cluster.on(
        node,
        &format!(
            "setpriv --reuid={user} --regid={user} --clear-groups timeout 20 {command} 2>&1 || echo failed"
        ),
    )
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_task_connects_as_a_tool() {
    let cluster = Cluster::start(2);
    cluster.srun("-N2 --ntasks-per-node=2").program("control", "task").run().assert_ok(4);
    let script = format!(
        "[ $SLURM_PROCID = 1 ] && sleep 1; {} task >/dev/null && exec {} data 64",
        cluster.program("control"),
        cluster.program("fence")
    );
    cluster.srun("-N2 --ntasks-per-node=2").args("sh -c").arg(&script).run().assert_ok(4);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_owners_tools_find_a_step_and_another_users_do_not() {
    let cluster = Cluster::start(2);
    let control = cluster.program("control");
    let job = cluster.srun("-N2 --ntasks-per-node=2").user("alice").program("hang", "late 3").spawn();
    job.wait_for_lines(4, "waits");
    let names = on_node(&cluster, "n1", ALICE, "pps");
    assert!(names.contains("Active nspaces: slurm.pmix.1.0."), "{names}");
    // Debian 12's pquery dies of SIGFPE before it looks for a server.
    if Suite::current() != Suite::Bookworm {
        let table = on_node(&cluster, "n0", ALICE, "pquery PMIX_QUERY_PROC_TABLE");
        assert!(table.contains("n1") && table.contains("hang") && !table.contains("failed"), "{table}");
    }

    assert!(!on_node(&cluster, "n1", BOB, "pps").contains("slurm.pmix"));
    cluster.on("n1", &format!("install -o {BOB} /tmp/spmix_appdir_*/pmix.n1.tool.* /tmp"));
    let refused = on_node(&cluster, "n1", BOB, &format!("{control} tool"));
    assert!(refused.contains("failed") && !refused.contains("row"), "{refused}");
    wait_for(|| {
        Some(cluster.log("n1")).filter(|log| log.contains("is not the job's user")).ok_or("no refusal".into())
    });
    cluster.on("n1", "rm /tmp/pmix.n1.tool.*");

    let rows = on_node(&cluster, "n1", ALICE, &format!("{control} tool"));
    assert!(rows.contains("row 0 n0 has a pid") && rows.contains("row 3 n1 has a pid"), "{rows}");
    job.wait().assert_code(137).assert_report(&["rank 1 on n0 was killed by SIGKILL"]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_step_is_found_before_and_after_its_mpi_program() {
    let cluster = Cluster::start(1);
    let script = "found() { until env -i pps 2>&1 | grep -q slurm.pmix; do sleep 0.2; done; }; found; $0 data 1; found";
    cluster.srun("-n1").args("sh -c").arg(script).program("fence", "").run().assert_ok(1);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_step_can_hide_from_tools() {
    let cluster = Cluster::start(1);
    let job =
        cluster.srun("-n2").user("alice").env("SLURM_PMIX_TOOLS", "no").program("hang", "late 1").spawn();
    job.wait_for_lines(2, "waits");
    assert!(on_node(&cluster, "n0", ALICE, "pps").contains("failed"));
    cluster.on("head", "scancel 1");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_signals_and_terminates_ranks_of_its_step() {
    let cluster = Cluster::builder(4).mpi_conf("PMIxTreeWidth=2").start();
    cluster.srun("-N4 --ntasks-per-node=2").program("control", "signal").run().assert_ok(8);
    let outcome = cluster.srun("-N4 --ntasks-per-node=2").program("control", "terminate").run();
    outcome.assert_code(143).assert_report(&["rank 7 on n3 was killed by SIGTERM"]);
}
