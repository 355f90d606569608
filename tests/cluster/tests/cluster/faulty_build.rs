//! Nodes with another library than the rest, and panics.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use fenceline_cluster_tests::{Cluster, repository, wait_for};

use crate::paused_job::PausedJob;

const FILES: [&str; 2] = ["libfenceline.so", "fenceline-server"];

/// The directory of the build with the `test-faults` feature, which also has a wire version of its own.
fn faulty_build() -> &'static PathBuf {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args([
            "build",
            "--quiet",
            "-p",
            "fenceline",
            "-p",
            "fenceline-server",
            "--features",
            "fenceline/test-faults",
        ]);
        assert!(cargo.current_dir(repository()).status().unwrap().success());
        env::current_exe().unwrap().ancestors().nth(2).unwrap().into()
    })
}

fn use_faulty_library(cluster: &Cluster, hosts: &[&str]) {
    let directory = cluster.dir().display();
    for file in FILES {
        fs::copy(faulty_build().join(file), cluster.dir().join(file)).unwrap();
        for host in hosts {
            cluster.on(host, &format!("cd {directory}; chmod 755 {file}; mount --bind {file} plugin/{file}"));
        }
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_panic_fails_the_step_and_leaves_nothing() {
    let cluster = Cluster::start(3);
    use_faulty_library(&cluster, &["head", "n0", "n1", "n2"]);
    for place in ["start", "upcall", "loop", "answer", "fenceline-relay"] {
        cluster.on("n1", &format!("printf {place} >/run/fenceline-panic"));
        // Without links of its own, a node is sure to use the relay's thread.
        let direct = if place == "fenceline-relay" { "no" } else { "yes" };
        let job = cluster.srun("-N3 -n6").env("SLURM_PMIX_DIRECT_CONN", direct);
        let outcome = job.program("paced", "never").run();
        outcome.assert_failed().assert_report(&["n1", "internal error"]);
        cluster.assert_clean();
    }
    cluster.on("n1", "rm /run/fenceline-panic");
    cluster.srun("-N3 -n6").program("fence", "data 1").run().assert_ok(6);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_servers_panic_is_named_even_if_its_ranks_exit_before_slurmstepd_looks() {
    let cluster = Cluster::start(2);
    use_faulty_library(&cluster, &["head", "n0", "n1"]);
    let job = PausedJob::start(&cluster, cluster.srun("-N2 -n2"), 2);
    let stepd = job.stepd(1);
    cluster.on("n1", &format!("printf upcall >/run/fenceline-panic; kill -STOP {stepd}"));
    job.release();
    wait_for(|| {
        let children = cluster.on("n1", &format!("ps --ppid {stepd} -o state="));
        if children.split_whitespace().all(|state| state == "Z") { Ok(()) } else { Err(children) }
    });
    cluster.on("n1", &format!("kill -CONT {stepd}"));
    job.running.wait().assert_failed().assert_report(&["the PMIx server on n1", "internal error"]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_node_with_another_wire_version_is_named() {
    let cluster = Cluster::start(3);
    use_faulty_library(&cluster, &["n1"]);
    let outcome = cluster.srun("-N3 -n3").program("fence", "data 1").run();
    outcome.assert_failed().assert_report(&["cannot start on n1", "wire version"]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_node_with_another_major_version_of_libpmix_is_named() {
    let cluster = Cluster::start(3);
    cluster.program("fence");
    cluster.on(
        "n1",
        r#"real=$(realpath "$(ldconfig -p | awk '$1 == "libpmix.so.2" {print $NF; exit}')")
           copy=$PWD/libpmix-9.so
           LC_ALL=C sed 's/OpenPMIx [0-9]/OpenPMIx 9/' "$real" >"$copy"
           chmod 755 "$copy"
           mount --bind "$copy" "$real""#,
    );
    let outcome = cluster.srun("-N3 -n3").program("fence", "data 1").run();
    outcome.assert_failed().assert_report(&["n1", " refuses ", "it has libpmix ", "9"]).assert_ranks_ok([]);
    cluster.assert_clean();
}
