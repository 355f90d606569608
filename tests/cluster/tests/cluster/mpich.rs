//! MPICH, as Debian and conda-forge build it, which speaks only PMI.

use fenceline_cluster_tests::{Cluster, Job};

struct Mpich {
    cluster: Cluster,
    program: String,
}

impl Mpich {
    /// `None` is Debian's.
    fn start(conda_version: Option<&str>) -> Self {
        let cluster = Cluster::builder(2).cpus(8).start();
        let (source, program) = (cluster.program("mpi_launcher.c"), cluster.work().join("mpich"));
        let program = program.display().to_string();
        cluster.run(&match conda_version.map(|version| cluster.extra(&format!("mpich-{version}"))) {
            None => format!("mpicc.mpich -o {program} {source}"),
            Some(at) => {
                format!("gcc -o {program} {source} -I{at}/include -L{at}/lib -lmpi -Wl,-rpath,{at}/lib")
            }
        });
        Self { cluster, program }
    }

    fn srun(&self, options: &str) -> Job<'_> {
        // The hosts share a kernel, but no memory.
        self.cluster.srun(options).env("UCX_TLS", "tcp,self").env("FI_PROVIDER", "tcp")
    }

    fn case(&self, options: &str, case: &str) -> Job<'_> {
        self.srun(options).arg(&self.program).args(case)
    }

    /// The script has the program as `$0`.
    fn script(&self, options: &str, script: &str) -> Job<'_> {
        self.srun(options).args("sh -c").arg(script).arg(&self.program)
    }

    /// `version` is that of PMI, or empty for the default.
    fn assert_starts_and_ends(&self, version: &str) {
        let case = |options, case| self.case(options, case).env("MPIR_CVAR_PMI_VERSION", version).run();
        case("-N2 -n6", "hello").assert_ok(6);
        for (placement, ranks) in [("-N2 -n6", 6), ("-N2 -n5 -m cyclic", 5), ("-N2 -n7 -m plane=2", 7)] {
            case(placement, "split").assert_ok(ranks);
        }
        let hosts = self.cluster.write("hosts", "n1\nn0\nn1\n");
        self.case("-n3 -m arbitrary", "split").env("SLURM_HOSTFILE", &hosts).run().assert_ok(3);
        case("-N2 -n4", "publish").assert_ok(4);
        // Under PMI-2, MPICH sends -1 for every code.
        let (sent, code) = if version == "2" { (-1, 255) } else { (42, 42) };
        let line = format!("rank 5 on n1 aborted with code {sent}");
        case("-N2 -n6", "abort").assert_code(code).assert_report(&[&line]);
        case("-N2 -n6", "crash").assert_code(134).assert_report(&["rank 5 on n1 was killed by SIGABRT"]);
    }

    fn assert_spawns_and_connects(&self) {
        let outcome = self.case("-N2 -n4", "spawn").within("-N2 -n16").run();
        outcome.assert_ok(4);
        assert_eq!(outcome.stdout.matches("child").count(), 3, "{outcome}");
        let step = "srun --mpi=pmix_rs --overlap -N2 -n4 $0";
        let both = format!("{step} accept & {step} connect && wait $!");
        let command = format!(
            "UCX_TLS=tcp,self FI_PROVIDER=tcp salloc --quiet -N2 -n16 sh -c '{both}' {}",
            self.program
        );
        let outcome = self.cluster.attempt("nobody", &command);
        outcome.assert_code(0).assert_quiet().assert_ranks_ok([0, 0, 1, 1, 2, 2, 3, 3]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn debians_mpich_runs() {
    // Its UCX device can neither spawn nor connect, under any launcher.
    Mpich::start(None).assert_starts_and_ends("");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Debian 12's MPICH has only PMI-1")]
fn debians_mpich_runs_with_pmi_2() {
    Mpich::start(None).assert_starts_and_ends("2");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn conda_forges_mpich_4_runs() {
    let mpich = Mpich::start(Some("4"));
    mpich.assert_starts_and_ends("");
    mpich.assert_spawns_and_connects();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn conda_forges_mpich_5_runs() {
    let mpich = Mpich::start(Some("5"));
    mpich.assert_starts_and_ends("");
    mpich.assert_spawns_and_connects();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn each_application_has_its_number() {
    let mpich = Mpich::start(None);
    let lines = format!("0-1 {0} attributes 12 0\n2 {0} attributes 12 1\n", mpich.program);
    let file = mpich.cluster.write("programs.conf", &lines);
    mpich.srun("-N2 -n3 --multi-prog").within("-N2 -n12").arg(&file).run().assert_ok(3);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_late_or_lost_rank_is_named() {
    let mpich = Mpich::start(None);
    let late = mpich
        .script("-N2 -n2", "[ $SLURM_PROCID = 0 ] || sleep 6; exec $0")
        .env("SLURM_PMIX_STALL_REPORT", "2");
    late.run().assert_code(0).assert_report(&["a PMI barrier over all 2 ranks has waited", "rank 1 on n1"]);
    let absent = mpich.script("-N2 -n4", "[ $SLURM_PROCID = 3 ] && exit 7; exec $0").run();
    absent.assert_code(7).assert_report(&["rank 3 on n1 exited with code 7"]);
    let under_script = mpich.script("-N2 -n4", "$0 crash; sleep 600").run();
    under_script.assert_failed().assert_report(&["rank 3 on n1", "without finalizing"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_task_runs_one_program_after_another() {
    let mpich = Mpich::start(Some("5"));
    let open_mpi = mpich.cluster.program("mpi_exchange");
    let outcome = mpich.script("-N2 -n4", &format!("$0 split && {open_mpi} && $0 split")).run();
    outcome.assert_code(0).assert_quiet().assert_ranks_ok((0..4).flat_map(|rank| [rank; 3]));
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_ranks_child_is_refused_and_the_rank_goes_on() {
    for mpich in [None, Some("5")].map(Mpich::start) {
        let outcome = mpich.case("-N2 -n4", "system").arg(&mpich.program).run();
        outcome
            .assert_code(0)
            .assert_ranks_ok(0..4)
            .assert_report(&["rank 0 on n0", "another process is that rank"]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_wrapper_that_closes_descriptors_fails_at_once() {
    let mpich = Mpich::start(None);
    let wrapper = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))";
    let outcome = mpich.srun("-N2 -n4").args("python3 -c").arg(wrapper).arg(&mpich.program).run();
    outcome.assert_failed().assert_ranks_ok([]);
    assert!(outcome.stderr.contains("Bad file descriptor"), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_of_two_protocols_end_the_step_with_one_line() {
    let mpich = Mpich::start(None);
    let open_mpi = mpich.cluster.program("mpi_exchange");
    for is_open_mpi in ["$SLURM_NODEID", "$SLURM_LOCALID"] {
        let outcome =
            mpich.script("-N2 -n4", &format!("[ {is_open_mpi} = 1 ] && exec {open_mpi}; exec $0")).run();
        outcome.assert_failed().assert_report(&["some ranks speak PMI and others PMIx"]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn tasks_that_run_as_jobs_of_one_rank_get_one_warning() {
    let mpich = Mpich::start(None);
    let outcome = mpich
        .srun("-N2 -n4")
        .args("env -i UCX_TLS=tcp,self")
        .arg(&mpich.program)
        .args("system")
        .arg("sleep 1")
        .run();
    outcome.assert_code(0).assert_ranks_ok([0; 4]).assert_report(&["\"mpich\" uses MPI", "--cleanenv"]);
    let only_links_mpi = "import ctypes, time; ctypes.CDLL('libmpich.so.12'); time.sleep(1)";
    mpich.srun("-N2 -n4").args("python3 -c").arg(only_links_mpi).run().assert_code(0).assert_quiet();
    mpich.srun("-N2 -n4").args("env -i /bin/sleep 1").run().assert_code(0).assert_quiet();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn with_pmi_off_each_task_is_a_job_of_its_own() {
    let mpich = Mpich::start(None);
    let outcome = mpich.case("-N2 -n4", "hello").env("SLURM_PMIX_PMI", "no").run();
    outcome.assert_code(0).assert_quiet().assert_ranks_ok([0; 4]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn mpiexec_works_inside_a_step() {
    let mpich = Mpich::start(None);
    let outcome = mpich.script("-N2 -n2", "mpiexec.mpich -launcher fork -hosts localhost -n 3 $0").run();
    outcome.assert_code(0).assert_quiet().assert_ranks_ok([0, 0, 1, 1, 2, 2]);
}
