//! `fenceline status --stacks`, and the stacks that `PMIxStacks` prints.

use fenceline_cluster_tests::{Cluster, Job, Outcome, Running};

use crate::status::{json, status, status_with};

const SIX: &str = "-N3 --ntasks-per-node=2";

fn waiting(job: Job<'_>, ranks: usize) -> Running {
    let job = job.env("OMPI_MCA_mpi_yield_when_idle", "1").spawn();
    job.wait_for_lines(ranks, "waits");
    job
}

#[track_caller]
fn assert_rank_2_is_odd(outcome: &Outcome) {
    outcome.assert_code(0).assert_line(&["├─ write_output from mpi_hang.c:"]).assert_line(&[" 2 on n1"]);
    outcome.assert_line(&["└─ MPI_Recv from mpi_hang.c:", " 0-1,3-5"]);
}

fn finish(cluster: &Cluster, job: Running) {
    cluster.run("touch go");
    job.wait().assert_ok(6);
    cluster.run("rm go");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_odd_rank_comes_first_and_the_job_goes_on() {
    let cluster = Cluster::builder(3).mpi_conf("PMIxTreeWidth=2").start();
    for (number, how) in (1..).zip(["sleep", "spin", "disk"]) {
        let job = waiting(cluster.srun(SIX).program("mpi_hang", how), 6);
        let outcome = status(&cluster, "nobody", &format!("--stacks {number} --svg tree.svg"));
        assert_rank_2_is_odd(&outcome);
        assert_eq!(outcome.stdout.contains("2 on n1 (in disk wait)"), how == "disk", "{outcome}");
        assert!(cluster.run("cat tree.svg").contains("MPI_Recv from mpi_hang.c"));

        let report = json(&status(&cluster, "root", &format!("--stacks {number} --json")));
        let most = &report["steps"][0]["stacks"][1];
        assert_eq!(
            [&most["ranks"], &most["nodes"], &most["frames"][1]["function"]],
            ["0-1,3-5", "n[0-2]", "MPI_Recv"]
        );
        status(&cluster, "bob", &format!("--stacks {number}")).assert_code(4);
        finish(&cluster, job);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_are_found_under_wrappers_in_containers_and_after_a_rebuild() {
    let cluster = Cluster::start(3);
    let program = cluster.program("mpi_hang");
    let in_container = "mount -t tmpfs none /opt; cp $0 /opt/app; /opt/app sleep; true";
    let wrappers = [
        "timeout 60 $0 sleep | cat".into(),
        "LD_PRELOAD=libmpi.so.40 bash -c '$0 sleep; true' $0".into(),
        format!("unshare --user --map-root-user --mount sh -ec '{in_container}' $0"),
        "cp $0 ./app.$SLURM_PROCID; (until [ -e remove ]; do sleep 0.1; done; rm app.$SLURM_PROCID) & ./app.$SLURM_PROCID sleep".into(),
    ];
    for (number, wrapper) in (1..).zip(wrappers) {
        let job = cluster.srun(SIX).env("OMPI_MCA_btl", "self,tcp").args("sh -c").arg(&wrapper).arg(&program);
        let job = waiting(job, 6);
        cluster.run("touch remove; while ls | grep -q ^app; do sleep 0.1; done; rm remove");
        assert_rank_2_is_odd(&status(&cluster, "nobody", &format!("--stacks {number}")));
        finish(&cluster, job);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_sample_interrupts_no_system_call_and_a_suspended_job_is_told_apart() {
    let cluster = Cluster::start(1);
    let job = waiting(cluster.srun("-n2").program("hang", "epoll"), 2);
    status(&cluster, "nobody", "--stacks 1").assert_line(&["epoll_wait from hang.c:", "0-1"]);
    job.wait().assert_ok(2);

    let job = waiting(cluster.srun("-n2").program("hang", "late 1"), 2);
    cluster.on("head", "scontrol suspend 2");
    status(&cluster, "nobody", "--stacks 2").assert_code(0).assert_line(&["The job is suspended"]);
    cluster.on("head", "scontrol resume 2; scancel 2");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_that_speak_pmi_have_stacks_too() {
    let cluster = Cluster::start(3);
    let sources = format!("-include {} {}", cluster.program("ucx_close.h"), cluster.program("mpi_hang.c"));
    cluster.run(&format!("mpicc.mpich -g -D_GNU_SOURCE -o mpich-hang {sources}"));
    let job = waiting(cluster.srun(SIX).env("UCX_TLS", "tcp,self").args("./mpich-hang sleep"), 6);
    assert_rank_2_is_odd(&status(&cluster, "nobody", "--stacks 1"));
    finish(&cluster, job);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn full_nodes_give_as_many_stacks_as_there_are_different_ones() {
    let cluster = Cluster::builder(4).cpus(128).start();
    let job = waiting(cluster.srun("-N4 --ntasks-per-node=128").limit(180).program("hang", "late 300"), 512);
    status_with(&cluster, "nobody", "1", "300 ").assert_line(&["300 n2 likely late"]);
    let outcome = status(&cluster, "nobody", "--stacks 1 --json");
    let report = json(outcome.assert_code(0));
    let ranks = report["steps"][0]["stacks"].as_array().unwrap().iter().map(|stack| &stack["ranks"]);
    assert_eq!(Vec::from_iter(ranks), ["300", "0-299,301-511"], "{outcome}");
    cluster.run("scancel 1");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_without_a_stack_is_listed_with_the_reason() {
    let cluster = Cluster::start(3);
    let not_dumpable =
        "import ctypes, time; ctypes.CDLL(None).prctl(4, 0); print('waits', flush=True); time.sleep(99)";
    let script = format!("[ $SLURM_PROCID = 1 ] || exec python3 -c \"{not_dumpable}\"");
    let job = waiting(cluster.srun("-N3 -n3").args("sh -c").arg(&script), 2);
    let stepd = cluster.on("n2", "pgrep -x slurmstepd");
    cluster.on("n2", &format!("kill -STOP {}", stepd.trim()));
    let outcome = status(&cluster, "nobody", "--stacks 1 --timeout 5");
    cluster.on("n2", &format!("kill -CONT {}", stepd.trim()));
    outcome
        .assert_code(1)
        .assert_line(&["(not sampled)", "0 on n0 (it is privileged, or not dumpable; sleeping)"]);
    outcome.assert_line(&["1 on n1 (exited)", "2 (no answer came from the node)"]);
    cluster.run("scancel 1");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_stuck_node_costs_only_its_own_stacks_when_slurm_is_slow() {
    let cluster = Cluster::start(2);
    let job = waiting(cluster.srun("-N2 -n2").program("hang", "late 1"), 2);
    // Each connection to n0 loses its first packet, and so takes a second.
    let table = "table ip slow { set seen { type inet_service; flags dynamic; }; chain input { \
        type filter hook input priority 0; \
        iifname eth0 tcp flags == syn tcp sport != @seen add @seen { tcp sport } drop; }; }";
    cluster.on("n0", &format!("nft '{table}'"));
    let stepd = cluster.on("n1", "pgrep -x slurmstepd");
    cluster.on("n1", &format!("kill -STOP {}", stepd.trim()));
    let outcome = status(&cluster, "nobody", "--stacks 1 --timeout 8");
    cluster.on("n1", &format!("kill -CONT {}", stepd.trim()));
    cluster.on("n0", "nft delete table ip slow");
    outcome.assert_code(1).assert_line(&["PMIx_Fence", "0 on n0"]);
    outcome.assert_line(&["1 (no answer came from the node)"]);
    cluster.run("scancel 1");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_stuck_node_does_not_hide_the_nodes_behind_it_in_the_tree() {
    let cluster = Cluster::start(4);
    let job = waiting(cluster.srun("-N4 -n4").program("hang", "late 3"), 4);
    let stepd = cluster.on("n0", "pgrep -x slurmstepd");
    cluster.on("n0", &format!("kill -STOP {}", stepd.trim()));
    let outcome = status(&cluster, "nobody", "--stacks 1 --timeout 8 --json");
    cluster.on("n0", &format!("kill -CONT {}", stepd.trim()));
    let report = json(outcome.assert_code(1));
    let stacks = report["steps"][0]["stacks"].as_array().unwrap().iter();
    let found = stacks.map(|stack| format!("{} on {}: {}", stack["ranks"], stack["nodes"], stack["note"]));
    let expected = [
        r#""0" on "": "no answer came from the node""#,
        r#""3" on "n3": null"#,
        r#""1-2" on "n[1-2]": null"#,
    ];
    assert_eq!(Vec::from_iter(found), expected, "{outcome}");
    cluster.run("scancel 1");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn nodes_that_give_their_status_and_no_stacks_are_named_and_cost_only_their_own() {
    let cluster = Cluster::start(3);
    let job = waiting(cluster.srun("-N3 -n3").program("hang", "late 1"), 3);
    // Only a node's first answer reaches the command, as if the node ran the first release.
    let table = "table ip once { chain output { type filter hook output priority 0; \
        ip daddr head tcp dport != 6817 tcp flags == syn limit rate over 1/hour burst 1 packets drop; }; }";
    let on_both = |command: &str| ["n0", "n2"].map(|node| cluster.on(node, command));
    on_both(&format!("nft '{table}'"));
    let outcome = status(&cluster, "nobody", "--stacks 1 --timeout 6");
    on_both("nft delete table ip once");
    outcome.assert_code(1).assert_line(&["sleep from hang.c:", "1 on n1"]);
    outcome.assert_line(&["No answer from n0: it gave no stacks"]);
    outcome.assert_line(&["No answer from n2: it gave no stacks"]);
    outcome.assert_line(&["0,2 on n[0,2] (no answer came from the node)"]);
    cluster.run("scancel 1");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn questions_that_a_stopped_server_left_open_do_not_block_stacks() {
    let cluster = Cluster::start(2);
    let job = waiting(cluster.srun("-N2 -n2").program("hang", "late 1"), 2);
    let server = cluster.on("n0", "pgrep -x fenceline-serve");
    cluster.on("n0", &format!("kill -STOP {}", server.trim()));
    for _ in 0..10 {
        status(&cluster, "nobody", "1 --timeout 1").assert_line(&["Step 1.0:"]);
    }
    let outcome = status(&cluster, "nobody", "--stacks 1 --timeout 8");
    cluster.on("n0", &format!("kill -CONT {}", server.trim()));
    outcome.assert_line(&["0 on n0 (the node's server is stopped or busy)"]);
    outcome.assert_line(&["sleep from hang.c:", "1 on n1"]);
    cluster.run("scancel 1");
    job.wait().assert_failed();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_stacks_are_printed_before_a_timeout_ends_the_step() {
    let cluster = Cluster::builder(3).mpi_conf("PMIxStacks=yes").start();
    for (options, late, node) in
        [(SIX, "late 5", "5 on n2"), (SIX, "late 0 2 4", "0,2,4 on n[0-2]"), ("-N1 -n3", "late 1", "1 on n0")]
    {
        let outcome = cluster.srun(options).env("SLURM_PMIX_TIMEOUT", "4").program("hang", late).run();
        let (before, _) =
            outcome.assert_failed().stderr.split_once("timed out").unwrap_or_else(|| panic!("{outcome}"));
        assert_eq!(before.matches("the ranks' stacks").count(), 1, "{outcome}");
        assert!(
            ["do_something_else from hang.c:", node, "PMIx_Fence"].iter().all(|text| before.contains(text)),
            "{outcome}"
        );
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_stacks_are_printed_before_the_jobs_time_limit() {
    let cluster = Cluster::start(3);
    let job = cluster.srun("-N3 --ntasks-per-node=2 --time=1").env("SLURM_PMIX_STACKS", "yes").limit(120);
    let job = waiting(job.program("hang", "late 2"), 6);
    cluster.run("sleep 15");
    assert!(job.wait_for_report().contains("s before the job's time limit"));
    cluster.run("scancel 1");
    let outcome = job.wait();
    assert!(outcome.stderr.contains("do_something_else") && outcome.stderr.contains("2 on n1"), "{outcome}");
}
