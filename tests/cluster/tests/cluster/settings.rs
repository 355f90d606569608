//! Settings come from PMIxEnv, the job's environment, mpi.conf and the defaults, in that order.

use fenceline_cluster_tests::{Builder, Cluster, Job};

use crate::view::View;

/// Starts a cluster whose nodes have a scratch directory for each source of settings.
fn with_scratch(builder: Builder) -> Cluster {
    let cluster = builder.start();
    for node in cluster.nodes() {
        cluster.on(&node, "mkdir -m 1777 /tmp/site /tmp/job /tmp/forced");
    }
    cluster
}

#[track_caller]
fn assert_scratch(job: Job, base: &str) {
    for view in View::all(&job.program("describe", "").run(), 2) {
        let step = view.get("slurm_step");
        let nsdir = view.get("nsdir").trim_end_matches('/');
        assert_eq!(nsdir, format!("{base}/spmix_appdir_65534_{step}"));
        view.expect("nsdir_usable", "yes");
    }
}

#[track_caller]
fn assert_timeout(job: Job, seconds: u32) {
    let outcome = job.program("straggler", "unconnected").run();
    outcome.assert_failed().assert_report(&[&format!("timed out after {seconds} s")]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn scratch_defaults_to_slurms_tmpfs() {
    let cluster = with_scratch(Cluster::builder(2).slurm_conf("TmpFS=/tmp/site"));
    assert_scratch(cluster.srun("-N2"), "/tmp/site");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn scratch_from_the_job_beats_mpi_conf() {
    let cluster = with_scratch(Cluster::builder(2).mpi_conf("PMIxCliTmpDirBase=/tmp/site"));
    assert_scratch(cluster.srun("-N2"), "/tmp/site");
    assert_scratch(cluster.srun("-N2").env("SLURM_PMIX_TMPDIR", "/tmp/job"), "/tmp/job");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn scratch_from_pmix_env_beats_the_job() {
    let cluster = with_scratch(
        Cluster::builder(2)
            .mpi_conf("PMIxCliTmpDirBase=/tmp/site")
            .mpi_conf("PMIxEnv=SLURM_PMIX_TMPDIR=/tmp/forced"),
    );
    assert_scratch(cluster.srun("-N2").env("SLURM_PMIX_TMPDIR", "/tmp/job"), "/tmp/forced");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_timeout_from_the_job_beats_mpi_conf() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxTimeout=2").start();
    assert_timeout(cluster.srun("-N2 -n2"), 2);
    assert_timeout(cluster.srun("-N2 -n2").env("SLURM_PMIX_TIMEOUT", "3"), 3);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_timeout_from_pmix_env_beats_the_job() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxEnv=SLURM_PMIX_TIMEOUT=2").start();
    assert_timeout(cluster.srun("-N2 -n2").env("SLURM_PMIX_TIMEOUT", "3"), 2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn pmix_env_reaches_the_tasks() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxEnv=FIRST=1;SECOND=two").start();
    let outcome = cluster.srun("-N2 sh -c").arg("echo $FIRST $SECOND").env("FIRST", "0").run();
    outcome.assert_code(0).assert_quiet();
    assert_eq!(outcome.stdout, "1 two\n1 two\n");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_site_may_keep_every_key_of_stock() {
    let keys = [
        "PMIxCliTmpDirBase=/tmp",
        "PMIxCollFence=ring",
        "PMIxDebug=0",
        "PMIxDirectConn=yes",
        "PMIxDirectConnEarly=yes",
        "PMIxDirectConnUCX=no",
        "PMIxDirectSameArch=yes",
        "PMIxFenceBarrier=no",
        "PMIxNetDevicesUCX=eth0",
        "PMIxTimeout=100",
        "PMIxTlsUCX=tcp",
    ];
    let cluster = Cluster::builder(2).mpi_conf(&keys.join("\n")).start();
    cluster.srun("-N2 -n4").program("fence", "data 1024").run().assert_ok(4);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn case_and_spaces_do_not_matter() {
    let cluster = Cluster::start(2);
    let job = (cluster.srun("-N2 -n2"))
        .env("SLURM_PMIX_FENCE", " Ring ")
        .env("SLURM_PMIX_DIRECT_CONN", "NO ")
        .env("SLURM_PMIX_TIMEOUT", " 2 ");
    // This asserts that the timeout's line is the only one, so no value has drawn a complaint.
    assert_timeout(job, 2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_bad_value_gives_one_line_and_the_job_runs() {
    let cluster = Cluster::start(4);
    let job = cluster.srun("-N4 -n8").env("SLURM_PMIX_FENCE", "star");
    let outcome = job.program("fence", "data 1024").run();
    outcome.assert_code(0).assert_ranks_ok(0..8);
    outcome.assert_report(&["SLURM_PMIX_FENCE=\"star\"", "mixed, tree, ring"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_bad_value_yields_to_the_next_source() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxTimeout=2").start();
    let job = cluster.srun("-N2 -n2").env("SLURM_PMIX_TIMEOUT", "soon");
    let outcome = job.program("straggler", "unconnected").run();
    let [complaint, timeout] = outcome.assert_failed().reports()[..] else {
        panic!("expected two lines from Fenceline{outcome}");
    };
    assert!(complaint.contains("SLURM_PMIX_TIMEOUT=\"soon\""), "{outcome}");
    assert!(timeout.contains("timed out after 2 s"), "{outcome}");
}
