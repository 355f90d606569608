//! PMI's clients other than MPICH, bad input, and the variables that tasks get.

use fenceline_cluster_tests::Cluster;

fn with_slurms_library(cluster: &Cluster) -> String {
    cluster.run(&format!("gcc -o pmi2 {} -lpmi2", cluster.program("slurm_pmi2.c")));
    cluster.work().join("pmi2").display().to_string()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn slurms_libpmi2_is_served() {
    let cluster = Cluster::builder(3).cpus(128).start();
    let program = with_slurms_library(&cluster);
    for (options, ranks) in [("-n1", 1), ("-N3 -n7 -m cyclic", 7), ("-N2 -n256", 256)] {
        cluster.srun(options).arg(&program).run().assert_ok(ranks);
    }
    let outcome = cluster.srun("-N2 -n2").arg(&program).arg("spawn").run();
    assert_eq!(outcome.assert_ok(2).stdout.matches("child").count(), 2, "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_program_after_one_that_shut_the_socket_down_fails_with_a_line() {
    let cluster = Cluster::start(2);
    let program = with_slurms_library(&cluster);
    let outcome = cluster.srun("-N2 -n4").args("sh -c").arg("$0; sleep 0.5; $0").arg(&program).run();
    outcome.assert_code(141).assert_ranks_ok(0..4).assert_report(&["give each program its own srun"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn bad_input_gets_an_error_and_one_line() {
    let cluster = Cluster::start(1);
    let long_key = format!("cmd=put key={} value=v", "k".repeat(65));
    let long_value = format!("cmd=put key=k value={}", "v".repeat(1025));
    for (line, cause) in [
        ("hello", "a message is malformed"),
        ("cmd=put key=k value=LONG", "past the limit of 1048576 bytes"),
        ("cmd=\x1b[2J", "the command \"\\u{1b}[2J\" is unknown"),
        ("cmd=put value=v", "\"key\" is missing"),
        (&long_key, "its key has 65 bytes, and the limit is 64"),
        (&long_value, "its value has 1025 bytes, and the limit is 1024"),
        ("cmd=barrier_in group=0,9:1", "is not a valid group"),
    ] {
        let job = cluster.srun("-n2").arg("python3").program("pmi_lines.py", "").arg(line).arg(line);
        let outcome = job.arg("cmd=barrier_in").run();
        outcome.assert_code(0).assert_report(&["a PMI call of rank", cause]);
        assert_eq!(outcome.stdout.matches(" rc=-1 ").count(), 4, "{outcome}");
        assert_eq!(outcome.stdout.matches("cmd=barrier_out rc=0").count(), 2, "{outcome}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_process_that_was_refused_can_be_the_rank_later() {
    let cluster = Cluster::start(1);
    let outcome = cluster.srun("-n1").arg("python3").program("pmi_retry.py", "").run();
    outcome.assert_code(0).assert_report(&["another process is that rank"]).assert_line(&["cmd=appnum rc=0"]);
    assert_eq!(outcome.stdout.matches(" rc=-1 ").count(), 2, "{outcome}");
    assert_eq!(outcome.stdout.matches("cmd=finalize_ack").count(), 2, "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_low_limit_on_files_fails_no_task() {
    let cluster = Cluster::builder(1).cpus(128).start();
    let program = with_slurms_library(&cluster);
    let command = format!("ulimit -Sn 64; srun --mpi=pmix_rs -n128 {program}");
    cluster.attempt("nobody", &command).assert_ok(128);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn mpiruns_variables_are_given_on_request() {
    let cluster = Cluster::start(2);
    let script = "echo [$OMPI_COMM_WORLD_RANK $OMPI_COMM_WORLD_SIZE $OMPI_COMM_WORLD_LOCAL_RANK \
        $OMPI_COMM_WORLD_LOCAL_SIZE] $MPIR_CVAR_PMI_VERSION";
    let lines = |name, value| {
        let stdout = cluster.srun("-N2 -n3").env(name, value).args("sh -c").arg(script).run().stdout;
        let mut lines = Vec::from_iter(stdout.lines().map(String::from));
        lines.sort();
        lines
    };
    assert_eq!(lines("SLURM_PMIX_MPIRUN_VARIABLES", "yes"), ["[0 3 0 2] 1", "[1 3 1 2] 1", "[2 3 0 1] 1"]);
    assert_eq!(lines("MPIR_CVAR_PMI_VERSION", "2"), ["[ ] 2"; 3]);
    let inner = "SLURM_PMIX_MPIRUN_VARIABLES=no srun --overlap --mpi=pmix_rs printenv OMPI_COMM_WORLD_RANK";
    let outer = cluster.srun("-n1").env("SLURM_PMIX_MPIRUN_VARIABLES", "yes");
    assert_eq!(outer.args("sh -c").arg(inner).run().assert_code(1).stdout, "");
}
