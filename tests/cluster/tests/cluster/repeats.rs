//! What every member already has is not moved again.

use fenceline_cluster_tests::{Cluster, Suite};

#[test]
#[ignore = "needs root and Slurm: run make test"]
fn unchanged_data_is_not_carried_again() {
    let cluster = Cluster::start(4);
    for ranks in [4, 12] {
        let job = cluster.srun(&format!("-N4 -n{ranks}")).env("SLURM_PMIX_SUMMARY", "1");
        let outcome = job.program("repeats", "").run();
        outcome.assert_code(0).assert_ranks_ok(0..ranks);
        let whole_step = outcome.reports().into_iter().filter(|line| line.contains("a fence over all"));
        let bytes: Vec<usize> = whole_step
            .filter_map(|line| line.split(" bytes").next()?.rsplit(' ').next()?.parse().ok())
            .collect();
        assert!(bytes[0] > ranks * 100_000, "{outcome}");
        // Forky's libpmix leaves repeats out itself, but for a few bytes that name each rank.
        let unchanged = if Suite::current() == Suite::Forky { ranks * 100 } else { 0 };
        assert!(bytes[1] <= unchanged, "{outcome}");
    }
}
