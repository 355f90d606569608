//! `MPI_Comm_spawn` starts real steps.

use fenceline_cluster_tests::{Cluster, Job, Outcome};

use crate::paused_job::firewall;

const ALL_SLOTS: &str = "-N3 --exclusive";

/// Three nodes with three slots each.
fn small_cluster() -> Cluster {
    Cluster::builder(3).cpus(3).start()
}

/// Ranks outnumber this machine's cores, so they must not spin.
pub fn yield_when_idle(job: Job<'_>) -> Job<'_> {
    job.env("OMPI_MCA_mpi_yield_when_idle", "1")
}

fn parent<'a>(cluster: &'a Cluster, layout: &str, arguments: &str) -> Job<'a> {
    yield_when_idle(cluster.srun(layout)).within(ALL_SLOTS).program("mpi_spawn.py", arguments)
}

/// Two parents, three children and two grandchildren fill the nodes in order, as alice.
#[track_caller]
fn assert_three_generations(outcome: &Outcome) {
    outcome.assert_ok(2);
    for (step, hosts) in [&["n0", "n1"][..], &["n0", "n0", "n1"], &["n1", "n2"]].into_iter().enumerate() {
        for (rank, host) in hosts.iter().enumerate() {
            outcome.assert_line(&[&format!("step {step} rank {rank} on {host} uid 64101 universe 9")]);
        }
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn children_spawn_in_turn_under_salloc_and_sbatch() {
    let cluster = small_cluster();
    assert_three_generations(&parent(&cluster, "-N2 -n2", "generations 3 2").user("alice").run());
    let program = cluster.program("mpi_spawn.py");
    let script = format!("#!/bin/sh\ntimeout 60 srun --mpi=pmix -N2 -n2 {program} generations 3 2\n");
    let script = cluster.write("batch", &script);
    assert_three_generations(&cluster.attempt(
        "alice",
        &format!(
            "OMPI_MCA_mpi_yield_when_idle=1 sbatch -Q --wait -N3 --ntasks-per-node=3 --mem=100 -o out {script}
             cat out"
        ),
    ));
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_child_on_its_parents_node_agrees_with_it_on_who_is_local() {
    parent(&small_cluster(), "-N1 -n1", "generations 1")
        .run()
        .assert_ok(1)
        .assert_line(&["step 1 rank 0 on n0"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_bare_srun_lends_its_spare_cpus() {
    let cluster = small_cluster();
    for options in ["-N2 -n2 -c3", "-N2 --ntasks-per-node=1 --exclusive --mem-per-cpu=100"] {
        let outcome = yield_when_idle(cluster.srun(options)).program("mpi_spawn.py", "generations 3").run();
        outcome.assert_ok(2).assert_line(&["step 1 rank 2 on n1", "universe 6"]);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_step_on_part_of_the_job_knows_all_its_slots() {
    let cluster = small_cluster();
    let outcome =
        yield_when_idle(cluster.srun("-N2 -n2 -c3")).program("mpi_spawn.py", "generations 1 3").run();
    outcome
        .assert_ok(2)
        .assert_line(&["step 1 rank 0 on n0", "universe 6"])
        .assert_line(&["step 2 rank 2 on n1"]);

    let job = cluster.run(&format!("salloc -Q --no-shell {ALL_SLOTS}; squeue -h -t running -o %A"));
    let step = yield_when_idle(cluster.srun(&format!("--jobid={} -N1 -n1", job.trim())));
    let outcome = step.program("mpi_spawn.py", "generations 6").run();
    outcome.assert_ok(1).assert_line(&["step 1 rank 5 on n2", "universe 9"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_child_adds_to_the_output_file_that_a_variable_names() {
    let cluster = small_cluster();
    let job = parent(&cluster, "-N1 -n1 --open-mode=append", "generations 1");
    job.env("SRUN_OUTPUT", "shared").env("SLURM_STDOUTMODE", "shared").run().assert_code(0);
    let output = cluster.run("cat shared");
    assert!(output.starts_with("step 0 rank 0") && output.contains("rank 0 ok"), "{output}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn spawns_that_wait_for_room_do_not_start_after_an_abort() {
    let cluster = Cluster::builder(3).cpus(2).start();
    let outcome = parent(&cluster, "-N3 -n3", "abort_with_spawns_waiting").run();
    outcome.assert_code(7);
    assert_eq!(outcome.stdout.matches("child of step").count(), 3, "{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn applications_get_their_exact_arguments_variables_directories_and_hosts() {
    let cluster = small_cluster();
    let outcome = parent(&cluster, "-N1 -n1", "applications").env("INHERITED", "yes").run();
    // Open MPI 5 warns that the `env` key is old.
    outcome.assert_code(0).assert_ranks_ok([0]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_refusal_names_its_cause_and_leaves_nothing() {
    let cluster = small_cluster();
    let secret = cluster.write("roots", "#!/bin/sh\n");
    cluster.on("head", &format!("chmod 700 {secret}"));
    for (arguments, cause) in [
        ("no-such-program 3", &["\"no-such-program\" cannot be run", "No such file"][..]),
        (&format!("{secret} 1"), &["roots\" cannot be run", "Permission denied"]),
        ("true 1 wdir=/nowhere", &["\"/nowhere\"", "No such file"]),
        ("true 1 host=n9", &["the host \"n9\" is not in the job's allocation"]),
        ("true 8", &["it asks for 9 tasks, and 8 of the 9 slots on n[0-2] are free"]),
    ] {
        let outcome = parent(&cluster, "-N1 -n1", &format!("refused {arguments}")).run();
        outcome.assert_code(0).assert_ranks_ok([0]).assert_report(&["rank 0 on n0 cannot spawn"]);
        assert!(!outcome.assert_report(cause).stderr.contains("MPI plugin"), "{outcome}");
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_huge_spawn_reaches_slurm_whole_and_one_past_the_limit_is_refused() {
    let cluster = small_cluster();
    let refused = |count: u32| {
        let outcome =
            parent(&cluster, "-N1 -n1", &format!("refused true {count} map_by=:oversubscribe")).run();
        outcome.assert_code(0).assert_ranks_ok([0]);
        outcome
    };
    // The tasks' node names take more than Linux allows one argument. No machine that runs tests could hold so
    // many tasks, so `MaxTasksPerNode` stops them, once the controller has counted them.
    refused(49_999).assert_report(&["srun did not start the step"]);
    let log = cluster.on("head", &format!("cat {}/slurmctld.log", cluster.dir().display()));
    assert!(log.contains("invalid task count: 50000 max is 1536"), "{log}");

    for count in [65_536, i32::MAX as u32] {
        let cause = format!("it asks for {} tasks, and one spawn may have at most 65536", count + 1);
        refused(count).assert_report(&[&cause]);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn srun_waits_for_the_children_and_takes_their_exit_code() {
    let cluster = small_cluster();
    for code in [0, 5] {
        let outcome = parent(&cluster, "-N1 -n1", &format!("outlive {code}")).run();
        outcome.assert_code(code).assert_line(&["the child outlived its parent"]);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_abort_or_a_crash_on_either_side_ends_both() {
    let cluster = small_cluster();
    for (mishap, code, cause) in [
        ("parent abort", 7, "aborted with code 7"),
        ("child abort", 7, "aborted with code 7"),
        ("child crash", 139, "killed by SIGSEGV"),
    ] {
        let outcome = parent(&cluster, "-N2 -n2", &format!("stay {mishap}")).run();
        outcome.assert_code(code);
        assert!(outcome.reports()[0].contains(cause), "{outcome}");
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn scancel_of_either_side_ends_both() {
    let cluster = small_cluster();
    for step in [".0", ".1", ""] {
        let running = parent(&cluster, "-N2 -n2", "stay").spawn();
        running.wait_for_lines(5, "connected");
        cluster.run(&format!("scancel $(squeue -h -t running -o %A){step}"));
        let outcome = running.wait();
        outcome.assert_failed();
        if !step.is_empty() {
            outcome.assert_report(&["is connected to, was aborted or killed"]);
        }
        cluster.assert_clean();
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_child_that_never_calls_mpi_init_ends_its_parent() {
    let cluster = small_cluster();
    let program = cluster.program("mpi_spawn.py");
    let one_fails = format!("#!/bin/sh\n[ $SLURM_PROCID = 3 ] && exit 3\nexec {program} stay\n");
    for (child, count, cause) in [
        ("false", 1, "exited with code 1 before PMIx_Init"),
        ("false", 4, "exited with code 1 before PMIx_Init"),
        ("true", 4, "exited with code 0 before PMIx_Init"),
        (&cluster.write("one-fails", &one_fails), 4, "exited with code 3 before PMIx_Init"),
    ] {
        let outcome = parent(&cluster, "-N1 -n1", &format!("other {child} {count}")).run();
        assert!(outcome.assert_failed().reports().iter().any(|line| line.contains(cause)), "{outcome}");
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_hundred_spawns_leave_nothing_and_hold_memory_flat() {
    let cluster = Cluster::builder(2).cpus(1).start();
    let job = yield_when_idle(cluster.srun("-N1 -n1")).within("-N2").limit(400);
    let outcome = job.program("mpi_spawn_loop", "100").run();
    outcome.assert_ok(1);
    let held = |child: usize, column: usize| -> u64 {
        outcome.stdout.lines().nth(child - 1).unwrap().split(' ').nth(column).unwrap().parse().unwrap()
    };
    eprintln!(
        "measured: slurmstepd held {} kB after 20 children, {} kB after 100",
        held(20, 3),
        held(100, 3)
    );
    assert!(held(100, 3) < held(20, 3) + 1024, "memory grows{outcome}");
    assert_eq!(held(100, 5), held(20, 5), "the table of descriptors grows{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_pool_of_workers_spans_the_nodes() {
    let cluster = Cluster::builder(3).cpus(2).start();
    let outcome = yield_when_idle(cluster.srun("-N1 -n1")).within(ALL_SLOTS).program("mpi_pool.py", "").run();
    outcome.assert_ok(1).assert_line(&["workers on n0 n1 n2"]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_child_that_ends_before_its_node_has_reported_the_start_is_still_spawned() {
    let cluster = Cluster::start(2);
    // Two in three of the packets that start with Fenceline's hello are lost, which delays each call to srun.
    let hello = "meta l4proto tcp @th,256,64 0x46454e43454c4e0a";
    firewall(&cluster, "head", &format!("{hello} numgen inc mod 3 != 2 drop"));
    let check = format!("-N2 -n2 {}/plugin/fenceline check", cluster.dir().display());
    cluster.srun(&check).run().assert_code(0).assert_line(&["spawn ok"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_child_that_exits_with_0_and_does_not_finalize_is_not_spared() {
    let cluster = small_cluster();
    let script = "#!/usr/bin/python3\nimport os\nfrom mpi4py import MPI\nos._exit(0)\n";
    let outcome = parent(&cluster, "-N1 -n1", &format!("other {} 1", cluster.write("leaves", script))).run();
    let cause = "exited with code 0 without finalizing";
    assert!(outcome.assert_failed().reports().iter().any(|line| line.contains(cause)), "{outcome}");
}
