//! Each part of a heterogeneous or multi-program step is an application.

use fenceline_cluster_tests::{Cluster, Job};

use crate::description::assert_layout;
use crate::view::View;

/// `applications` gives each rank's application number.
#[track_caller]
fn assert_applications(job: Job, applications: &[usize]) {
    let views = View::all(&job.run(), applications.len());
    for (rank, view) in views.iter().enumerate() {
        let mine = applications[rank];
        let members: Vec<_> = (0..views.len()).filter(|&r| applications[r] == mine).collect();
        view.expect("appnum", mine);
        view.expect("apps", applications.iter().max().unwrap() + 1);
        view.expect("app_rank", members.binary_search(&rank).unwrap());
        view.expect("app_size", members.len());
        view.expect("app_leader", members[0]);
        // Open MPI 5 overruns its memory if it finds this key.
        view.expect("pset_name", "?");
    }
    assert_layout(&views);
}

fn two_parts<'a>(cluster: &'a Cluster, first: &str, second: &str) -> Job<'a> {
    cluster.srun(first).program("describe", "").arg(":").args(second).program("describe", "")
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_plain_step_is_one_application() {
    let cluster = Cluster::start(2);
    assert_applications(cluster.srun("-N2 -n4").program("describe", ""), &[0; 4]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_heterogeneous_job_has_one_for_each_part() {
    let cluster = Cluster::start(4);
    assert_applications(two_parts(&cluster, "-N2 -n2 -w n0,n1", "-N2 -n4 -w n2,n3"), &[0, 0, 1, 1, 1, 1]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_parts_need_not_follow_the_order_of_their_hosts() {
    let cluster = Cluster::start(4);
    assert_applications(two_parts(&cluster, "-N2 -n3 -w n2,n3", "-N2 -n2 -w n0,n1"), &[0, 0, 0, 1, 1]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_heterogeneous_step_in_a_plain_job_has_one_for_each_part() {
    let cluster = Cluster::start(4);
    let job = two_parts(&cluster, "-N1 -n2", "-N3 -n6").within("-N4 --ntasks-per-node=2");
    assert_applications(job, &[0, 0, 1, 1, 1, 1, 1, 1]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_heterogeneous_job_spawns_on_the_nodes_of_its_first_part() {
    let cluster = Cluster::builder(3).cpus(3).start();
    let program = cluster.program("mpi_spawn.py");
    let parts = format!("-N2 -n2 -c3 -w n0,n1 {program} generations 3 : -N1 -n1 -w n2");
    let outcome =
        crate::spawn::yield_when_idle(cluster.srun(&parts)).program("mpi_spawn.py", "generations 3").run();
    outcome.assert_ok(3).assert_line(&["step 1 rank 2 on n1"]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn multi_prog_has_one_for_each_line() {
    let cluster = Cluster::start(4);
    let describe = cluster.program("describe");
    let lines = format!("0,3 {describe} a\n1-2 {describe} b\n# the rest\n* {describe} c\n");
    let job = cluster.srun("-N4 -n7 --multi-prog").arg(&cluster.write("programs.conf", &lines));
    assert_applications(job, &[0, 1, 1, 0, 2, 2, 2]);
}
