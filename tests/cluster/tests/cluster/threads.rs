//! The loop's turns on libpmix's thread, and without it.

use fenceline_cluster_tests::Cluster;

use crate::paused_job::PausedJob;

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn our_own_thread_can_do_all_the_work() {
    let cluster = Cluster::builder(3).mpi_conf("PMIxShareThread=no").start();
    for (program, arguments) in [("fence", "data 300000"), ("mpi_exchange", "")] {
        cluster.srun("-N3 -n6").program(program, arguments).run().assert_ok(6);
    }
    cluster.assert_clean();
}

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn a_lost_rank_ends_the_step_while_libpmix_is_stuck() {
    let cluster = Cluster::start(2);
    let job = PausedJob::start(&cluster, cluster.srun("-N2 -n4 --ntasks-per-node=2"), 4);
    let (stepd, door) = (job.stepd(3), job.ranks_port(3));
    // libpmix reads a caller's greeting on its one thread, and waits for the rest of this one.
    let script = format!(
        r#"port=$(ss -Hltnp src 127.0.0.1 | awk '/pid={stepd},/ && sub(/.*:/, "", $4) && $4 != {door} {{print $4}}')
           exec 3<>/dev/tcp/127.0.0.1/$port
           printf x >&3
           sleep 1
           kill -SEGV $(ps -o pid= --ppid {stepd} | tail -n 1)
           while [ -e /proc/{stepd} ]; do sleep 0.1; done"#
    );
    cluster.on("n1", &format!("bash -e {}", cluster.write("stall", &script)));
    job.running.wait().assert_code(139).assert_report(&["on n1 was killed by SIGSEGV"]);
    cluster.assert_clean();
}
