//! Bindings, the shared topology and its cache.

use std::fs;
use std::os::unix::fs::MetadataExt;

use fenceline_cluster_tests::{Cluster, Outcome};

const TWO_SOCKETS: &str = r#"PMIxEnv="HWLOC_SYNTHETIC=package:2 numa:1 core:1 pu:1""#;

fn binding_cluster(mpi_conf: &str) -> Cluster {
    Cluster::builder(2).cpus(2).slurm_conf("TaskPlugin=task/affinity").mpi_conf(mpi_conf).start()
}

fn sorted(output: &str) -> Vec<&str> {
    let mut lines: Vec<_> = output.lines().filter(|line| line.contains(": ")).collect();
    lines.sort_unstable();
    lines
}

fn alternately_bound(cluster: &Cluster, program: &str) -> Outcome {
    cluster.srun("-N1 -n3 --overcommit --cpu-bind=map_cpu:0,1,0").within("-N1 -n2").program(program, "").run()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_learn_their_own_and_their_peers_bindings() {
    let outcome = alternately_bound(&binding_cluster(TWO_SOCKETS), "locality");
    outcome.assert_ok(3);
    for (line, (cpu, package_rank, next)) in
        sorted(&outcome.stdout).iter().zip([(0, 0, 1), (1, 0, 0), (0, 1, 0)])
    {
        assert!(
            line.contains(&format!("cpuset hwloc:{cpu}, package rank {package_rank}, locality SK{cpu}:")),
            "{outcome}"
        );
        assert!(line.contains(&format!("next SK{next}:")), "{outcome}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn splitting_follows_the_sockets() {
    let outcome = alternately_bound(&binding_cluster(TWO_SOCKETS), "mpi_split");
    outcome.assert_code(0).assert_quiet();
    assert_eq!(
        sorted(&outcome.stdout),
        ["rank 0: socket 2, numa 2", "rank 1: socket 1, numa 1", "rank 2: socket 2, numa 2"]
    );
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn splitting_gives_what_mpirun_gives() {
    let cluster = binding_cluster("");
    let outcome = cluster.srun("-N1 -n2 --cpu-bind=cores").program("mpi_split", "").run();
    outcome.assert_code(0).assert_quiet();
    let mpirun = cluster.run(&format!(
        "timeout 60 mpirun -n 2 --map-by core --bind-to core {}",
        cluster.program("mpi_split")
    ));
    assert_eq!(sorted(&outcome.stdout), sorted(&mpirun));
    assert_eq!(sorted(&mpirun).len(), 2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_that_may_run_on_every_socket_is_not_bound() {
    let cluster = Cluster::builder(1).mpi_conf(TWO_SOCKETS).start();
    let outcome = cluster.srun("-n2").program("locality", "").run();
    outcome.assert_ok(2);
    assert!(outcome.stdout.contains("rank 0: cpuset none, package rank none, locality none"), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_that_only_inherit_slurmds_cpus_are_not_bound() {
    let cluster = Cluster::builder(1).mpi_conf(TWO_SOCKETS).start();
    cluster.on("n0", "taskset --all-tasks --cpu-list --pid 1 $(pgrep -x slurmd)");
    let outcome = cluster.srun("-n2").program("locality", "").run();
    outcome.assert_ok(2).assert_line(&["rank 1: cpuset none, package rank 1, locality none, next none"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_cached_topology_has_no_jobs_view_of_the_gpus() {
    let cluster = Cluster::builder(1).mpi_conf("PMIxEnv=\"HWLOC_PLUGINS_PATH=/run/hwloc\"").start();
    let source = cluster.program("hwloc_plugin.c");
    cluster.on(
        "n0",
        &format!(
            "mkdir /run/hwloc; for name in cuda nvml rsmi fabric; do
                gcc -shared -fPIC -DNAME=$name -o /run/hwloc/hwloc_$name.so {source} -lhwloc
            done"
        ),
    );
    cluster.srun("-n1").program("locality", "").run().assert_ok(1);
    let cache = fs::read(cluster.spool("n0").join("fenceline.topology")).unwrap();
    let cache = String::from_utf8_lossy(&cache);
    let plugins = Vec::from_iter(cache.lines().filter(|line| line.contains("SeenBy")));
    assert!(matches!(plugins[..], [only] if only.contains("fabric")), "{plugins:?}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_topology_is_cached_until_it_is_stale_or_damaged() {
    let cluster = Cluster::start(1);
    let cache = cluster.spool("n0").join("fenceline.topology");
    let inode_after_a_job = || {
        cluster.srun("-n1").program("locality", "").run().assert_ok(1);
        let file = fs::metadata(&cache).unwrap();
        assert_eq!((file.uid(), file.mode() & 0o022), (0, 0), "only root may write the cache");
        // A second link keeps the file system from giving the inode's number to the next cache.
        let _ = fs::hard_link(&cache, cluster.dir().join(format!("cache-{}", file.ino())));
        file.ino()
    };
    let first = inode_after_a_job();
    assert_eq!(inode_after_a_job(), first);

    let whole = fs::read(&cache).unwrap();
    fs::write(&cache, &whole[..whole.len() / 2]).unwrap();
    let repaired = inode_after_a_job();
    assert_ne!(repaired, first);

    cluster.on("n0", "echo another > /tmp/boot && mount --bind /tmp/boot /proc/sys/kernel/random/boot_id");
    assert_ne!(inode_after_a_job(), repaired);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn each_step_has_a_transport_key_of_its_own() {
    let cluster = Cluster::start(2);
    let key = || {
        let outcome = cluster.srun("-N2 printenv OMPI_MCA_orte_precondition_transports").run();
        let [one, other] = outcome.stdout.lines().collect::<Vec<_>>()[..] else { panic!("{outcome}") };
        assert_eq!((one, one.len(), one.find('-')), (other, 33, Some(16)));
        one.to_owned()
    };
    assert_ne!(key(), key());
}
