//! mpi4py's own tests, from the source of the installed version.

use std::process::Command;

use fenceline_cluster_tests::{Cluster, Job, Suite, repository};

use crate::spawn::yield_when_idle;

const LAYOUT: &str = "-N2 -n2 --label";

fn cluster_with_tests() -> Cluster {
    let mut fetch = Command::new(repository().join("scripts/mpi4py-source"));
    let fetch = fetch.arg(Suite::current().name()).output().unwrap();
    assert!(fetch.status.success(), "{}", String::from_utf8_lossy(&fetch.stderr));
    let tests = format!("{}/test", String::from_utf8_lossy(&fetch.stdout).trim());
    let cluster = Cluster::builder(2).cpus(16).start();
    assert!(Command::new("cp").args(["-r", &tests]).arg(cluster.work()).status().unwrap().success());
    cluster
}

/// Asserts that no test of the module fails, and that at least `least` of them run and are not skipped.
fn assert_passes(job: Job<'_>, module: &str, least: usize) {
    let job = yield_when_idle(job).limit(600).args("python3 -B");
    let outcome = match Suite::current() {
        // The older runner takes a pattern.
        Suite::Bookworm => job.args("test/runtests.py --include").arg(&format!("{module}$")),
        Suite::Trixie => job.arg("test/main.py").arg(module),
        // Open MPI 6 fails this one test, as docs/features.md says.
        Suite::Forky => job.args("test/main.py -x testSessionPsetInfo").arg(module),
    }
    .run();
    let number_after = |text: &str| {
        let digits = outcome.stderr.split_once(text)?.1.split(|c: char| !c.is_ascii_digit()).next()?;
        digits.parse::<usize>().ok()
    };
    let passed = number_after(": Ran ").unwrap_or(0).saturating_sub(number_after("skipped=").unwrap_or(0));
    eprintln!("measured: {passed} tests of {module} passed");
    assert!(outcome.code == 0 && passed >= least && outcome.reports().is_empty(), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn mpi4pys_own_tests_pass() {
    let cluster = cluster_with_tests();
    let modules = match Suite::current() {
        Suite::Bookworm => [("test_comm", 40), ("test_dynproc", 3), ("test_cco_obj", 30)],
        Suite::Trixie | Suite::Forky => [("test_comm", 97), ("test_dynproc", 4), ("test_cco_obj", 40)],
    };
    for (module, least) in modules {
        assert_passes(cluster.srun(LAYOUT), module, least);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Open MPI 4 has neither Sessions nor ULFM")]
fn mpi4pys_own_tests_of_sessions_and_ulfm_pass() {
    let cluster = cluster_with_tests();
    assert_passes(cluster.srun(LAYOUT), "test_ulfm", 24);
    assert_passes(cluster.srun(LAYOUT), "test_session", if Suite::current() == Suite::Forky { 8 } else { 9 });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn mpi4pys_spawn_tests_pass() {
    let cluster = cluster_with_tests();
    // Some write a script for their children, which may run on another node.
    let job = cluster.srun(LAYOUT).within("-N2 --exclusive").env("TMPDIR", &cluster.work().to_string_lossy());
    let least = if Suite::current() == Suite::Bookworm { 40 } else { 44 };
    assert_passes(job.env("MPI4PY_TEST_SPAWN", "1"), "test_spawn", least);
    cluster.assert_clean();
}
