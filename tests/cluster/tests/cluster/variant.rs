//! The ways in which a fence can travel, for tests that must hold in all of them.

use fenceline_cluster_tests::{Cluster, Job};

pub const NODES: usize = 4;

const ROUTES: [Option<(&str, &str)>; 5] = [
    None,
    Some(("SLURM_PMIX_FENCE", "tree")),
    Some(("SLURM_PMIX_FENCE", "ring")),
    Some(("SLURM_PMIX_FENCE", "bruck")),
    Some(("SLURM_PMIX_DIRECT_CONN", "no")),
];

pub struct Variant<'a> {
    pub cluster: &'a Cluster,
    pub ranks: usize,
    setting: Option<(&'static str, &'static str)>,
}

impl Variant<'_> {
    /// An srun with equally many ranks on each of the four nodes.
    pub fn srun(&self) -> Job<'_> {
        let per_node = self.ranks / NODES;
        let options = format!("-N{NODES} -n{} --ntasks-per-node={per_node}", self.ranks);
        let job = self.cluster.srun(&options);
        match self.setting {
            Some((name, value)) => job.env(name, value),
            None => job,
        }
    }
}

/// Calls `test` for every route, with one and with three ranks a node, all on one cluster.
pub fn in_every_variant(test: impl Fn(&Variant)) {
    let cluster = &Cluster::start(NODES);
    for setting in ROUTES {
        for ranks in [NODES, 3 * NODES] {
            test(&Variant { cluster, ranks, setting });
        }
    }
}

/// Joins numbers with commas.
pub fn list(numbers: impl IntoIterator<Item = usize>) -> String {
    let words: Vec<_> = numbers.into_iter().map(|n| n.to_string()).collect();
    words.join(",")
}
