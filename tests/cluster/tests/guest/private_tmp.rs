//! A job has its own `/tmp` and `/dev/shm`. slurmstepd sees the node's, unless `EntireStepInNS` is set.

use fenceline_cluster_tests::{Cluster, wait_for};

use crate::site::{PausedStep, assert_idle, job_id, on_site, srun, wait_for_output};

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn the_server_sees_the_jobs_directories() {
    on_site(assert_server_sees_them);
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn scancel_of_a_step_removes_its_directories_and_open_mpis_segments() {
    on_site(assert_scancel_empties_them);
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn both_hold_when_slurmstepd_is_in_the_jobs_namespace() {
    let conf = "AutoBasePath=true\nBasePath=/run/jobs\nEntireStepInNS=true\n";
    let cluster = Cluster::builder(2).cgroups().conf_file("job_container.conf", conf).start();
    for check in [assert_server_sees_them, assert_scancel_empties_them] {
        check(&cluster);
        assert_idle(&cluster);
    }
}

fn assert_server_sees_them(cluster: &Cluster) {
    let step = PausedStep::start(cluster, "");
    let inodes = |process| {
        let output = cluster.on("n0", &format!("cd /proc/{process}/root; stat -c %d:%i tmp dev/shm"));
        Vec::from_iter(output.lines().map(String::from))
    };
    let (of_job, of_node) = (inodes(step.rank(0)), inodes(1));
    assert!(of_job.iter().all(|inode| !of_node.contains(inode)), "the job has the node's directories");
    assert_eq!(inodes(step.server(0)), of_job);
    step.finish().assert_ok(2);
}

/// The job outlives the step, because Slurm would take the job's directories away with it.
fn assert_scancel_empties_them(cluster: &Cluster) {
    cluster.run("salloc -Q --no-shell -N1 -n2 -w n0");
    let job = job_id(cluster);
    let running = srun(cluster, &format!("--jobid={job} -n2")).program("mpi_late_finalize", "170").spawn();
    // The steps that look for files must not take the number 0.
    wait_for_output("1", || cluster.run(&format!("squeue -h -s -o %i | grep -cx {job}.0 || true")));
    let spool = cluster.spool("n0").display().to_string();
    let find = format!("find /tmp /dev/shm -mindepth 1 -maxdepth 1; find {spool} -maxdepth 1 -name pmix.\\*");
    let files = || cluster.run(&format!("srun --jobid={job} --overlap --mpi=none -n1 sh -c '{find}'"));
    wait_for(|| {
        let files = files();
        let has_all = files.matches("/dev/shm/sm_segment.").count() == 2
            && files.contains("/tmp/spmix_appdir_")
            && files.contains("/spool/pmix.");
        if has_all { Ok(()) } else { Err(format!("the step has only these files:\n{files}")) }
    });

    cluster.run(&format!("scancel {job}.0"));
    let outcome = running.wait();
    assert!(outcome.assert_failed().reports().is_empty(), "{outcome}");
    wait_for_output("", files);
    cluster.run(&format!("scancel {job}"));
}
