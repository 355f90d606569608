//! mpi4py's own tests, from the source of the installed version.

use std::process::Command;

use fenceline_cluster_tests::{Cluster, Suite, repository};

const RANKS: usize = 2;

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn mpi4pys_own_tests_pass() {
    let suite = Suite::current();
    let fetch = Command::new(repository().join("scripts/mpi4py-source")).arg(suite.name()).output().unwrap();
    assert!(fetch.status.success(), "{}", String::from_utf8_lossy(&fetch.stderr));
    let tests = format!("{}/test", String::from_utf8_lossy(&fetch.stdout).trim());
    let cluster = Cluster::start(RANKS);
    assert!(Command::new("cp").args(["-r", &tests]).arg(cluster.work()).status().unwrap().success());

    // Each module, and how many of its tests must run unskipped. Bookworm has no Sessions or ULFM.
    let modules: &[(&str, usize)] = match suite {
        Suite::Bookworm => &[("test_comm", 40), ("test_dynproc", 3), ("test_cco_obj", 30)],
        // One test of test_session fails there: see docs/features.md.
        Suite::Forky => &[("test_comm", 97), ("test_dynproc", 4), ("test_cco_obj", 40), ("test_ulfm", 24)],
        Suite::Trixie => &[
            ("test_comm", 97),
            ("test_dynproc", 4),
            ("test_cco_obj", 40),
            ("test_session", 9),
            ("test_ulfm", 24),
        ],
    };
    let runner = if suite == Suite::Bookworm { "test/runtests.py --include" } else { "test/main.py" };
    for (module, least) in modules {
        let job =
            cluster.srun(&format!("-N{RANKS} -n{RANKS} --label")).env("OMPI_MCA_mpi_yield_when_idle", "1");
        // The older runner takes a pattern.
        let name = if suite == Suite::Bookworm { format!("{module}$") } else { module.to_string() };
        let outcome = job.limit(180).args("python3 -B").args(runner).arg(&name).run();
        let number_after = |text: &str| {
            let digits = outcome.stderr.split_once(text)?.1.split(|c: char| !c.is_ascii_digit()).next()?;
            digits.parse::<usize>().ok()
        };
        let passed = number_after(": Ran ").unwrap_or(0) - number_after("skipped=").unwrap_or(0);
        eprintln!("measured: {passed} tests of {module} passed");
        assert!(outcome.code == 0 && passed >= *least && outcome.reports().is_empty(), "{outcome}");
    }
}
