//! The facts about each Debian release on which other tests' `ignore` attributes rest. If a release gains a
//! feature, this fails, so that the tests of that feature do not stay ignored.

use fenceline_cluster_tests::{Cluster, Suite};

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn it_has_the_software_that_decides_which_tests_apply() {
    let cluster = Cluster::start(1);
    let expected = match Suite::current() {
        Suite::Bookworm => (4, Some("pmix_v4")),
        Suite::Trixie => (5, Some("pmix_v5")),
        Suite::Forky => (6, None),
    };
    let open_mpi = cluster.run("mpirun --version | sed -n '1s/.*) \\([0-9]*\\)\\..*/\\1/p'");
    let stock = cluster.run("srun --mpi=list 2>&1 | grep -om1 'pmix_v[0-9]*' || true");
    assert_eq!((open_mpi.trim().parse().unwrap(), stock.lines().next()), expected);
    let slurm = cluster.run("srun --version | cut -d' ' -f2");
    assert_eq!(slurm.as_str() < "25.05", cfg!(slurm_before = "25.05"), "Slurm is {slurm}");
}
