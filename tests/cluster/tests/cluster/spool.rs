//! A spool directory that is named after the host, on nodes whose own names differ.

use fenceline_cluster_tests::Cluster;

use crate::command::fenceline;
use crate::paused_job::PausedJob;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn messages_through_slurm_find_a_directory_with_the_hosts_name() {
    let cluster = Cluster::builder(2)
        .slurm_conf("NodeName=node[0-1] NodeHostname=n[0-1] CPUs=4 RealMemory=20000")
        .slurm_conf("SlurmdSpoolDir=/tmp/spool-%h")
        .slurm_conf("SlurmdPidFile=/tmp/slurmd.pid")
        .slurm_conf("SlurmdLogFile=/tmp/slurmd.log")
        .start();
    let job = PausedJob::start(&cluster, cluster.srun("-N2 -n2").env("SLURM_PMIX_DIRECT_CONN", "no"), 2);
    let status = format!("{} status 1", fenceline(&cluster));
    cluster.attempt("nobody", &status).assert_code(0);
    job.finish().assert_ok(2);
}
