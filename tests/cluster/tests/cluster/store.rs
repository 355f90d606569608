//! When a node's ranks share the topology and the step's description, and when each has its own.

use fenceline_cluster_tests::{Cluster, Job, Libpmix, Suite};

/// Enough ranks for every libpmix's shared store, on two nodes.
const FULL: usize = 132;
const HIDE_SHM: &str =
    "#!/bin/sh\nexec unshare -rm sh -ec 'mount -t tmpfs none /dev/shm; exec \"$@\"' - \"$@\"\n";

fn two_full_nodes() -> Cluster {
    Cluster::builder(2).cpus(FULL).start()
}

fn srun(cluster: &Cluster, ranks: usize) -> Job<'_> {
    cluster.srun(&format!("-N2 -n{ranks} --ntasks-per-node={}", ranks / 2)).limit(180)
}

/// The most that the suite's libpmix can share.
fn all() -> &'static str {
    if Suite::current() == Suite::Forky { "topology" } else { "both" }
}

#[track_caller]
fn assert_maps(job: Job<'_>, ranks: usize, expected: &str) {
    let outcome = job.program("store", "1024").run();
    outcome.assert_ok(ranks);
    let agreeing = outcome.stdout.lines().filter(|line| *line == format!("maps {expected}"));
    assert_eq!(agreeing.count(), ranks, "not every rank maps {expected}{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_more_ranks_a_program_has_the_more_they_share() {
    let cluster = two_full_nodes();
    for (ranks, expected) in [(2, "nothing"), (8, "topology"), (FULL, all())] {
        assert_maps(srun(&cluster, ranks), ranks, expected);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_container_that_hides_dev_shm_needs_no_setting() {
    let cluster = two_full_nodes();
    // Some sites preload a library that is linked with MPI into every program, and so into the wrapper.
    let libpmix = cluster.run("echo $(pkg-config --variable=libdir pmix)/libpmix.so.2");
    let job = srun(&cluster, FULL).env("LD_PRELOAD", libpmix.trim()).arg("env");
    assert_maps(job.arg(&cluster.write("hide", HIDE_SHM)), FULL, "nothing");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_site_and_the_job_can_choose() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxStore=shared").start();
    assert_maps(srun(&cluster, 2).arg("env"), 2, all());
    assert_maps(srun(&cluster, 8).env("SLURM_PMIX_STORE", "Private"), 8, "nothing");
    assert_maps(srun(&cluster, 8).env("SLURM_PMIX_STORE", "auto").arg("env"), 8, "nothing");
    assert_maps(srun(&cluster, 8).env("PMIX_MCA_gds", "hash"), 8, "topology");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn nodes_with_different_stores_exchange_data() {
    let cluster = two_full_nodes();
    let outcome = cluster.srun(&format!("-N2 -n{}", FULL + 1)).limit(180).program("store", "1024").run();
    outcome.assert_ok(FULL + 1).assert_line(&["maps nothing"]).assert_line(&["maps", all()]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_can_connect_again() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxStore=shared").start();
    srun(&cluster, 4).program("store", "1024 again").run().assert_ok(4);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_shared_store_takes_large_fences() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxStore=shared").start();
    srun(&cluster, 8).program("store", "3000000").run().assert_ok(8);
    srun(&cluster, 8).program("fence", "overwrite 200").run().assert_ok(8);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_of_another_libpmix_get_a_store_that_they_can_read() {
    let cluster = two_full_nodes();
    let library = cluster.libpmix(Libpmix::Conda("6.1.0"));
    let job = srun(&cluster, FULL).env("LD_LIBRARY_PATH", library.trim_end_matches("/libpmix.so.2"));
    let outcome = job.program("store", "1024").run();
    outcome.assert_ok(FULL);
    assert!(
        !outcome.stdout.contains("maps both") && !outcome.stdout.contains("maps description"),
        "{outcome}"
    );
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn conda_forges_libraries_share_their_stores() {
    for version in ["5.0.6", "5.0.8", "6.0.0", "6.1.0"] {
        let cluster =
            Cluster::builder(2).mpi_conf("PMIxStore=shared").libpmix(Libpmix::Conda(version)).start();
        let preload = format!("env LD_PRELOAD={}", cluster.libpmix(Libpmix::Conda(version)));
        assert_maps(srun(&cluster, 4).args(&preload), 4, "both");
        srun(&cluster, 4).args(&preload).program("store", "5000000").run().assert_ok(4);
        srun(&cluster, 4).args(&preload).program("groups", "data").run().assert_ok(4);
        cluster.assert_clean();
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_full_dev_shm_leaves_each_rank_its_own_copy() {
    let cluster = Cluster::start(2);
    for node in cluster.nodes() {
        cluster.on(&node, "mount -o remount,size=64M /dev/shm");
    }
    assert_maps(srun(&cluster, 8), 8, "nothing");
    let outcome = srun(&cluster, 8).env("SLURM_PMIX_STORE", "shared").program("store", "1024").run();
    outcome
        .assert_code(0)
        .assert_ranks_ok(0..8)
        .assert_report(&["shared store cannot be made", "less than 256 MiB are free"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_cancelled_step_leaves_nothing_in_dev_shm() {
    let cluster = Cluster::builder(2).mpi_conf("PMIxStore=shared").start();
    let script = format!("{} 1 && exec sleep 100", cluster.program("store"));
    let job = srun(&cluster, 4).args("sh -c").arg(&script).spawn();
    job.wait_for_lines(4, " ok");
    assert_eq!(cluster.on("n0", "stat -c '%U %a' /dev/shm/pmix.*").trim(), "nobody 700");
    cluster.run("scancel --signal=KILL 1");
    job.wait().assert_failed();
    cluster.assert_clean();
}

fn install_spank_plugin(cluster: &Cluster, flags: &str) {
    let version = cluster.run("srun --version");
    let numbers = version.split_whitespace().last().unwrap().split(['.', '-']).take(3);
    let number = numbers.fold(0, |high, number| high << 8 | number.parse::<u32>().unwrap());
    let (source, dir) = (cluster.program("spank_private.c"), cluster.dir().display());
    cluster.on(
        "head",
        &format!(
            "umask 022; gcc -D_GNU_SOURCE -DSLURM_VERSION_NUMBER={number} {flags} -shared -fPIC -o {dir}/private.so {source}
            echo required {dir}/private.so >{dir}/plugstack.conf"
        ),
    );
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_option_of_a_spank_plugin_may_start_a_container() {
    let cluster = Cluster::start(2);
    install_spank_plugin(&cluster, "");
    assert_maps(srun(&cluster, 8), 8, "topology");
    assert_maps(srun(&cluster, 8).arg("--image=debian"), 8, "nothing");
    assert_maps(srun(&cluster, 8).within("-N2 -n8 --image=debian"), 8, "nothing");
    assert_maps(srun(&cluster, 8).args("--image=debian --export=SLURM_TEST_WITNESS"), 8, "nothing");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_spank_plugin_may_hide_dev_shm_from_every_task() {
    let cluster = two_full_nodes();
    install_spank_plugin(&cluster, "-DPRIVATE_SHM");
    assert_maps(srun(&cluster, FULL), FULL, "nothing");
    let outcome = cluster.srun("-N2 -n2").env("SLURM_PMIX_STORE", "shared").program("mpi_exchange", "").run();
    outcome.assert_code(0).assert_ranks_ok(0..2);
    // Open MPI 4 says that it cannot open the topology's file before it turns to the XML.
    assert!(outcome.stderr.lines().all(|line| line.contains("hwloc_base_util.c")), "{outcome}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(
    suite = "bookworm",
    ignore = "a rank of libpmix 4.2.2 cannot read another node's id, under any host"
)]
fn open_mpi_reorders_ranks_with_either_store() {
    let cluster = Cluster::start(2);
    for store in ["shared", "private"] {
        let outcome = srun(&cluster, 4).env("SLURM_PMIX_STORE", store).program("mpi_reorder", "").run();
        outcome.assert_ok(4);
    }
}
