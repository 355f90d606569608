//! A job cannot steer root: not by links, and not by its environment.

use fenceline_cluster_tests::{Cluster, wait_for};

use crate::paused_job::PausedJob;

/// Makes a directory that only root may change, with one file in it.
fn guarded(cluster: &Cluster) -> impl Fn() + use<'_> {
    let look = || cluster.on("n0", "find /run/guarded -printf '%p %u %m %s %T@\n'");
    cluster.on("n0", "mkdir -m 755 /run/guarded; echo precious >/run/guarded/file");
    let before = look();
    move || assert_eq!(look(), before)
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn links_are_not_followed_when_directories_are_made_or_removed() {
    let cluster = Cluster::start(1);
    let assert_untouched = guarded(&cluster);
    let planted = "/tmp/spmix_appdir_65534_1.0";
    cluster.on("n0", &format!("ln -s /run/guarded {planted}; chown -h nobody {planted}"));
    cluster.srun("-n1 true").run().assert_failed().assert_report(&["cannot create", planted]);
    cluster.assert_clean();

    for script in [
        "ln -s /run/guarded $d/link; mkdir -p $d/a/b; ln -s /run/guarded/file $d/a/b/link; chmod 0 $d/a/b $d/a",
        "rmdir $d; ln -s /run/guarded $d",
        "ln -s /run/guarded $PMIX_SERVER_TMPDIR/link; mkdir -p $PMIX_SERVER_TMPDIR/a/b; chmod 0 $PMIX_SERVER_TMPDIR",
    ] {
        let script = format!("d=/tmp/spmix_appdir_65534_$SLURM_JOB_ID.0; test -d $d; {script}");
        cluster.srun("-n1 sh -ec").arg(&script).run().assert_code(0).assert_quiet();
        cluster.assert_clean();
    }
    assert_untouched();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_symlinked_tmp_fs_works() {
    let cluster = Cluster::builder(1).slurm_conf("TmpFS=/run/link").start();
    cluster.on("n0", "mkdir -m 1777 /run/real; ln -s real /run/link");
    let job = PausedJob::start(&cluster, cluster.srun("-n2"), 2);
    assert_eq!(cluster.on("n0", "stat -c '%U %a' /run/real/*"), "nobody 700\n");
    job.finish().assert_ok(2);
    cluster.assert_clean();
    assert_eq!(cluster.on("n0", "ls -A /run/real"), "");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_jobs_environment_makes_root_load_and_write_nothing() {
    let cluster = Cluster::start(1);
    let assert_untouched = guarded(&cluster);
    let work = cluster.work().display().to_string();
    let source = "#include <fcntl.h>\n__attribute__((constructor)) void mark(void) { creat(\"/run/guarded/loaded\", 0600); }";
    cluster.write("mark.c", source);
    cluster.run(
        "gcc -shared -fPIC -o hwloc_mark.so mark.c
         for name in mca_gds_mark pmix_mca_gds_mark; do cp hwloc_mark.so $name.so; done
         echo mca_base_verbose=file:/run/guarded/from-file >parameters",
    );
    let variables = [
        ("PMIX_MCA_mca_base_component_path", work.clone()),
        ("PMIX_MCA_mca_base_param_files", format!("{work}/parameters")),
        ("PMIX_MCA_mca_base_verbose", "file:/run/guarded/verbose,level:100".into()),
        ("PMIX_MCA_ptl_base_report_uri", "/run/guarded/uri".into()),
        ("PMIX_MCA_pmix_hwloc_topo_file", format!("{work}/parameters")),
        ("PMIX_OUTPUT_REDIRECT", "file".into()),
        ("PMIX_SERVER_TMPDIR", "/run/guarded".into()),
        ("PMIX_SYSTEM_TMPDIR", "/run/guarded".into()),
        ("PMIX_DEBUG", "100".into()),
        ("HWLOC_PLUGINS_PATH", work.clone()),
        ("HWLOC_XMLFILE", format!("{work}/parameters")),
    ];
    let job = variables.iter().fold(cluster.srun("-n1"), |job, (name, value)| job.env(name, value));
    let running = job.args("sh -c").arg("echo under $PPID; until [ -e go ]; do sleep 0.1; done").spawn();
    let stepd = running.wait_for_lines(1, "under ")[0].replace("under ", "");
    let maps = cluster.on("n0", &format!("cat /proc/{stepd}/maps"));
    assert!(maps.contains("libfenceline") && !maps.contains("mark.so"), "{maps}");
    let maps = cluster.on("n0", &format!("cat /proc/{}/maps", cluster.server("n0")));
    assert!(maps.contains("libpmix") && !maps.contains("mark.so"), "{maps}");
    cluster.write("go", "");
    running.wait().assert_code(0);

    cluster.run("ln -s /run/guarded link");
    for base in ["/run/guarded", &format!("{work}/link")] {
        let outcome = cluster.srun("-n1 true").env("SLURM_PMIX_TMPDIR", base).run();
        outcome.assert_failed().assert_report(&["cannot create", "Permission denied"]);
    }
    assert_untouched();
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn open_mpis_segments_go_with_their_step_and_no_others() {
    let cluster = Cluster::start(1);
    let other = "sm_segment.n0.65534.12340001.0";
    cluster.on("n0", &format!("install -o nobody /dev/null /dev/shm/{other}"));
    cluster.srun("-n2").program("mpi_late_finalize", "0").run().assert_ok(2);

    let job = cluster.srun("-n2").program("mpi_late_finalize", "50").spawn();
    let segments = || cluster.on("n0", "ls /dev/shm");
    wait_for(|| (segments().lines().count() >= 3).then_some(()).ok_or_else(segments));
    cluster.run("scancel 2");
    job.wait().assert_failed();
    wait_for(|| (segments().trim() == other).then_some(()).ok_or_else(segments));
}
