//! Every libpmix that can be had serves a step.

use std::time::{Duration, Instant};

use fenceline_cluster_tests::{Cluster, Libpmix, Outcome, Suite};

use crate::paused_job::PausedJob;

const SPREAD: &str = "-N2 -n4 --ntasks-per-node=2";

/// If the server mishandles a version's connection handshake, each rank takes half a minute to start.
const LONGEST_START: Duration = Duration::from_secs(20);

fn serves_all_but_groups(cluster: &Cluster, library: &str) {
    cluster.program("paced");
    let began = Instant::now();
    let job = PausedJob::start(cluster, cluster.srun(SPREAD), 4);
    assert!(began.elapsed() < LONGEST_START, "the ranks took {:?} to start", began.elapsed());
    let maps = cluster.on("n1", &format!("cat /proc/{}/maps", cluster.server("n1")));
    assert!(maps.contains(library), "the server has not loaded {library}:\n{maps}");
    job.finish().assert_ok(4);

    for (program, arguments) in [("fence", "data 1 65536"), ("modex", "all"), ("modex", "departed 1")] {
        cluster.srun(SPREAD).program(program, arguments).run().assert_ok(4);
    }
    cluster.srun(SPREAD).args("unshare -r").program("fence", "data 1024").run().assert_ok(4);
    cluster.srun(SPREAD).program("mpi_exchange", "").run().assert_ok(4);
    cluster.assert_clean();
}

/// Runs the tests of groups. `enter` is a command, such as `env`, that each rank is started through.
fn groups(cluster: &Cluster, enter: &str) -> [Outcome; 4] {
    [(SPREAD, "ids"), (SPREAD, "data"), (SPREAD, "cycles 20"), ("-N1 -n4", "local")]
        .map(|(layout, mode)| cluster.srun(layout).args(enter).program("groups", mode).run())
}

fn serves(cluster: &Cluster, library: &str, enter: &str) {
    serves_all_but_groups(cluster, library);
    for outcome in groups(cluster, enter) {
        outcome.assert_ok(4);
    }
}

fn conda_forges_serves(version: &'static str) {
    let cluster = Cluster::builder(2).libpmix(Libpmix::Conda(version)).start();
    let library = cluster.libpmix(Libpmix::Conda(version));
    // Groups need ranks of the server's version.
    serves(&cluster, &library, &format!("env LD_PRELOAD={library}"));
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn debians_own() {
    let path = format!("/usr/lib/{}-linux-gnu/libpmix.so.2", std::env::consts::ARCH);
    let cluster = Cluster::builder(2).mpi_conf(&format!("PMIxLibrary={path}")).start();
    serves(&cluster, cluster.run(&format!("realpath {path}")).trim(), "");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn conda_forges_5_0_6() {
    conda_forges_serves("5.0.6");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn conda_forges_5_0_8() {
    conda_forges_serves("5.0.8");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn conda_forges_6_0_0() {
    conda_forges_serves("6.0.0");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn conda_forges_6_1_0() {
    conda_forges_serves("6.1.0");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_release_never_seen() {
    let unseen = Libpmix::Renamed(match Suite::current() {
        Suite::Bookworm => "4.99.1",
        Suite::Trixie => "5.99.1",
        Suite::Forky => "7.99.1",
    });
    let cluster = Cluster::builder(2).libpmix(unseen).start();
    serves(&cluster, &cluster.libpmix(unseen), "");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_major_version_never_seen() {
    let unseen = Libpmix::Renamed("42.1.3");
    let cluster = Cluster::builder(2).libpmix(unseen).start();
    serves_all_but_groups(&cluster, &cluster.libpmix(unseen));
    // The ranks state their real version, so their groups work but may draw the warning about another major.
    for outcome in groups(&cluster, "") {
        outcome.assert_code(0).assert_ranks_ok(0..4);
        assert!(outcome.reports().iter().all(|line| line.contains("SLURM_PMIX_LIBRARY")), "{outcome}");
    }
}
