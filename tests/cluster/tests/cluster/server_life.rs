//! The server is a plain process of the job's user, and lives as long as its node's tasks.

use std::collections::BTreeSet;

use fenceline_cluster_tests::{Cluster, wait_for};

use crate::paused_job::PausedJob;

const SPREAD: &str = "-N2 --ntasks-per-node=2";
const TRACKERS: [&str; 2] = ["linuxproc", "pgid"];

fn tracking_with(tracker: &str) -> Cluster {
    Cluster::builder(2).slurm_conf(&format!("ProctrackType=proctrack/{tracker}")).start()
}

/// What a process's descriptors refer to.
fn open_files(cluster: &Cluster, process: &str) -> BTreeSet<String> {
    cluster
        .on("n0", &format!("find /proc/{process}/fd -type l -printf '%l\\n'"))
        .lines()
        .map(Into::into)
        .collect()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn it_is_slurmstepds_child_with_the_users_ids_and_no_privilege() {
    let cluster = Cluster::start(1);
    let job = PausedJob::start(&cluster, cluster.srun("-n2").user("alice"), 2);
    let process = format!("/proc/{}", cluster.server("n0"));
    assert!(cluster.on("n0", &format!("readlink {process}/exe")).ends_with("/fenceline-server\n"));
    assert_eq!(cluster.on("n0", &format!("cat {process}/oom_score_adj")), "0\n");

    // Ids and capabilities belong to each thread.
    let field = |name: &str| {
        let values = cluster.on("n0", &format!("sed -n 's/^{name}://p' {process}/task/*/status"));
        BTreeSet::from_iter(values.split_whitespace().map(String::from))
    };
    let only = |value: &str| BTreeSet::from([value.to_owned()]);
    assert_eq!(field("PPid"), only(job.stepd(0)));
    assert_eq!((field("Uid"), field("Gid")), (only("64101"), only("64101")));
    assert!(field("Groups").is_subset(&only("64101")), "{:?}", field("Groups"));
    for set in ["CapInh", "CapPrm", "CapEff", "CapAmb"] {
        assert_eq!(field(set), only("0000000000000000"), "{set}");
    }
    job.finish().assert_ok(2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn it_inherits_no_descriptor_or_variable_but_the_sites() {
    let cluster = Cluster::builder(1).mpi_conf("PMIxEnv=FROM_THE_SITE=1").start();
    let job = PausedJob::start(&cluster, cluster.srun("-n2").env("FROM_THE_JOB", "1"), 2);
    let server = cluster.server("n0").to_string();

    let environment = cluster.on("n0", &format!("tr '\\0' '\\n' </proc/{server}/environ"));
    assert!(environment.lines().any(|line| line == "FROM_THE_SITE=1"), "{environment}");
    // The last two are in slurmd's environment.
    for stray in ["FROM_THE_JOB=", "SLURM_", "CLUSTER=", "HOME=/root"] {
        assert!(!environment.lines().any(|line| line.starts_with(stray)), "{environment}");
    }

    let (files, roots) = (open_files(&cluster, &server), open_files(&cluster, job.stepd(0)));
    for file in &files {
        let is_harmless =
            ["/dev/null", "/memfd:", "anon_inode:", "pipe:"].iter().any(|k| file.starts_with(k));
        let is_own_socket = file.starts_with("socket:") && !roots.contains(file);
        assert!(is_harmless || is_own_socket, "the server has {file}, among {files:?}");
    }
    job.finish().assert_ok(2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn slurmstepd_maps_no_library_that_the_server_needs() {
    let cluster = Cluster::start(1);
    let job = PausedJob::start(&cluster, cluster.srun("-n2"), 2);
    let maps = cluster.on("n0", &format!("cat /proc/{}/maps", job.stepd(0)));
    assert!(maps.contains("libfenceline.so"), "{maps}");
    // Slurm links to hwloc itself.
    let slurms_own = cluster.on("n0", "ldd /usr/sbin/slurmstepd");
    for library in ["libpmix", "libevent", "libhwloc"] {
        assert!(!maps.contains(library) || slurms_own.contains(library), "slurmstepd has {library}:\n{maps}");
    }
    job.finish().assert_ok(2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn it_survives_suspension() {
    let cluster = Cluster::start(2);
    let job = PausedJob::start(&cluster, cluster.srun(SPREAD), 4);
    cluster.on("head", "scontrol suspend 1; touch go; sleep 16; scontrol resume 1");
    job.finish().assert_code(0).assert_ranks_ok(0..4).assert_unreported();
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn it_survives_the_signals_that_users_send_to_a_step() {
    let signals = "HUP INT QUIT USR1 USR2 PIPE ALRM TERM TSTP TTIN TTOU URG XCPU";
    let cluster = Cluster::start(2);
    let ignore_signals = cluster.write("deaf", &format!("#!/bin/sh\ntrap '' {signals}\nexec \"$@\"\n"));
    let job = PausedJob::start(&cluster, cluster.srun(SPREAD).arg(&ignore_signals), 4);
    let server = cluster.server("n1");
    // procps has the names that scancel lacks.
    cluster.run(&format!("for name in {signals}; do scancel --signal=$(/bin/kill -l $name) 1.0; done"));
    cluster.run("scancel --signal=STOP 1.0; sleep 1; scancel --signal=CONT 1.0");
    assert_eq!(cluster.server("n1"), server);
    job.finish().assert_code(0).assert_ranks_ok(0..4).assert_unreported();
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn it_goes_with_its_nodes_last_task_and_leaves_their_data() {
    for tracker in TRACKERS {
        let cluster = tracking_with(tracker);
        let running = cluster.srun(SPREAD).program("early_leavers", "go").spawn();
        running.wait_for_lines(2, " ok");
        wait_for(|| if cluster.servers("n1").is_empty() { Ok(()) } else { Err("n1 has a server".into()) });
        cluster.server("n0");
        cluster.write("go", "");
        running.wait().assert_ok(4);
        cluster.assert_clean();
        assert_eq!(cluster.run("sinfo -h -t drain,down -o %N").trim(), "", "under {tracker}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_stopped_server_goes_with_the_last_task_too() {
    for tracker in TRACKERS {
        let cluster = tracking_with(tracker);
        let running =
            cluster.srun("-n1 sh -c").arg("echo waits; until [ -e go ]; do sleep 0.1; done").spawn();
        running.wait_for_lines(1, "waits");
        cluster.on("n0", &format!("kill -STOP {}; touch go", cluster.server("n0")));
        running.wait().assert_code(0).assert_quiet();
        cluster.assert_clean();
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn scancel_takes_it_and_open_mpis_shared_memory_without_a_line() {
    for tracker in TRACKERS {
        let cluster = tracking_with(tracker);
        for (job, command) in [(1, "scancel"), (2, "scancel --signal=KILL")] {
            let running = cluster.srun(SPREAD).program("mpi_late_finalize", "50").spawn();
            for node in cluster.nodes() {
                let segments = || cluster.on(&node, "ls /dev/shm");
                wait_for(|| if segments().lines().count() >= 2 { Ok(()) } else { Err(segments()) });
            }
            cluster.run(&format!("sleep 1; {command} {job}"));
            running.wait().assert_failed().assert_unreported();
            cluster.assert_clean();
        }
    }
}
