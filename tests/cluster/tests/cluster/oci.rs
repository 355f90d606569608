//! Steps under `srun --container`. A script stands in for the OCI runtime, since real ones depend on the
//! machine's cgroups.

use fenceline_cluster_tests::{Cluster, Job};

use crate::view::View;

/// Writes a bundle with these `mounts`, and oci.conf, which slurmstepd reads anew for each step.
fn configure(cluster: &Cluster, mounts: &str, more_conf: &str) {
    let process = r#"{"cwd": "/", "env": []}"#;
    let bundle = format!(r#"{{"root": {{"path": "/"}}, "process": {process}, "mounts": [{mounts}]}}"#);
    cluster.write("config.json", &bundle);
    let (runtime, spool) = (cluster.program("oci_runtime.py"), cluster.spool("%n").display().to_string());
    let conf = format!(
        r#"RunTimeRun="exec unshare -rm {runtime} %b {spool}"
        RunTimeQuery="echo '{{}}'"
        RunTimeKill=true
        RunTimeDelete=true
        {more_conf}
        "#
    );
    let conf = cluster.write("oci.conf", &conf);
    cluster.on("head", &format!("cp {conf} {}", cluster.dir().display()));
}

fn contained<'a>(cluster: &'a Cluster, options: &str) -> Job<'a> {
    cluster.srun(&format!("--container={} {options}", cluster.work().display()))
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Slurm 22.05 passes no MPI plugin's variables into a container")]
fn ranks_connect_and_open_mpi_runs() {
    let cluster = Cluster::start(2);
    configure(&cluster, "", "");
    contained(&cluster, "-N2 -n4").program("fence", "data 1024").run().assert_ok(4);
    contained(&cluster, "-N2 -n2").program("mpi_exchange", "").run().assert_ok(2);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Slurm 22.05 passes no MPI plugin's variables into a container")]
fn the_scratch_directory_exists_where_the_job_chooses_a_place_that_the_bundle_mounts() {
    let cluster = Cluster::start(1);
    configure(&cluster, r#"{"source": "/tmp", "destination": "/tmp"}"#, "");
    let job = contained(&cluster, "-n2").env("SLURM_PMIX_TMPDIR", "/tmp").program("describe", "");
    for view in View::all(&job.run(), 2) {
        view.expect("tmpdir", "/tmp");
        view.expect("nsdir_usable", "yes");
    }
    cluster.assert_clean();
}

/// `mounted_on` gives the path of a node's directory for the first job, as its containers see it.
fn assert_directories_exist(more_conf: &str, mounted_on: impl Fn(&Cluster, &str) -> String) {
    let cluster = Cluster::builder(2).mpi_conf("PMIxCliTmpDirBase=/tmp").start();
    configure(&cluster, "", more_conf);
    for view in View::all(&contained(&cluster, "-N2 -n4").program("describe", "").run(), 4) {
        let base = mounted_on(&cluster, view.get("slurm_host"));
        view.expect("nsdir", format!("{base}/spmix_appdir_65534_1.0"));
        view.expect("nsdir_usable", "yes");
        assert_eq!(view.get("tmpdir").trim_end_matches('/'), base);
    }
    let litter =
        "mkdir $PMIX_SERVER_TMPDIR/$SLURM_PROCID $PMIX_SYSTEM_TMPDIR/../spmix_appdir_65534_2.0/$SLURM_PROCID";
    contained(&cluster, "-N2 -n4 sh -euc").arg(litter).run().assert_code(0).assert_quiet();
    contained(&cluster, "-N2 -n2").program("mpi_exchange", "").run().assert_ok(2);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(slurm_before = "25.05", ignore = "Slurm mounts the step's directory in containers from 25.05")]
fn all_directories_exist_in_the_container_and_go_with_the_step() {
    assert_directories_exist("", |cluster, node| {
        cluster.spool(node).join("oci-job1-0").display().to_string()
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(slurm_before = "25.05", ignore = "Slurm mounts the step's directory in containers from 25.05")]
fn the_directories_are_named_as_the_container_sees_them() {
    assert_directories_exist("MountSpoolDir=/run/slurm/", |_, _| "/run/slurm".into());
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(slurm_before = "25.05", ignore = "Slurm mounts the step's directory in containers from 25.05")]
fn root_makes_and_removes_nothing_in_the_containers_directory() {
    let cluster = Cluster::start(1);
    configure(&cluster, "", "");
    // A `ContainerPath` in a directory of the user's lets them plant such links. The first step would have root
    // make its directories, and the second remove them.
    let spool = cluster.spool("n0").display().to_string();
    cluster.on(
        "n0",
        &format!(
            "mkdir -m 755 /run/guarded /run/guarded/pmix.2.0 /run/guarded/spmix_appdir_65534_2.0
             for job in 1 2; do ln -s /run/guarded {spool}/oci-job$job-0; done"
        ),
    );
    let look = || cluster.on("n0", "find /run/guarded -printf '%p %u %m %T@\n'");
    let before = look();
    for job in 1..=2 {
        let outcome = contained(&cluster, "-n1 true").run();
        outcome.assert_failed().assert_report(&["cannot create", &format!("/pmix.{job}.0")]);
    }
    assert_eq!(look(), before);
}
