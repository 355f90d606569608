//! The settings that shape trees and rings, seen in the bytes that really leave each node.

use std::process::Command;

use fenceline_cluster_tests::{Cluster, Job, repository};

const NODES: usize = 8;
const BLOCK: u64 = 64 << 10;
/// Two switches whose nodes alternate in the node list.
const TOPOLOGY: &str = "SwitchName=even Nodes=n[0,2,4,6]
SwitchName=odd Nodes=n[1,3,5,7]
SwitchName=top Switches=even,odd
";

fn switches(cluster: &Cluster, arguments: &str) -> String {
    let mut command = Command::new(repository().join("bench/switches"));
    let script = cluster.script();
    command.envs(script.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let result = command.args(arguments.split(' ')).output().unwrap();
    assert!(result.status.success(), "{command:?}: {}", String::from_utf8_lossy(&result.stderr));
    String::from_utf8(result.stdout).unwrap()
}

fn fence<'a>(cluster: &'a Cluster, algorithm: &str) -> Job<'a> {
    let job = cluster.srun(&format!("-N{NODES} -n{NODES}")).env("SLURM_PMIX_FENCE", algorithm);
    job.program("fence", &format!("data {BLOCK}"))
}

/// How many ranks' blocks each node sends outside its group. Node `i` is in group `i % groups`.
fn blocks_sent(cluster: &Cluster, groups: usize, job: Job<'_>) -> Vec<u64> {
    switches(cluster, &format!("count {NODES} {groups}"));
    job.run().assert_ok(NODES);
    let counters = switches(cluster, &format!("read {NODES}"));
    let bytes = counters.lines().map(|line| line.split_once(' ').unwrap().1.parse::<u64>().unwrap());
    bytes.map(|bytes| bytes / BLOCK).collect()
}

fn crossing(cluster: &Cluster, job: Job<'_>) -> u64 {
    blocks_sent(cluster, 2, job).iter().sum()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_hierarchy_sends_fewer_bytes_between_switches() {
    let builder = Cluster::builder(NODES).slurm_conf("TopologyPlugin=topology/tree");
    let cluster = builder.conf_file("topology.conf", TOPOLOGY).start();
    for algorithm in ["tree", "ring"] {
        let with = crossing(&cluster, fence(&cluster, algorithm));
        let without = crossing(&cluster, fence(&cluster, algorithm).env("SLURM_PMIX_HIERARCHY", "no"));
        assert!(with >= NODES as u64, "every block must cross, but {with} did");
        assert!(2 * with < without, "{algorithm}: {with} blocks with the hierarchy, {without} without");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "bookworm", ignore = "Slurm 22.05 has no topology/block")]
fn blocks_count_as_switches() {
    let blocks = "BlockName=even Nodes=n[0,2,4,6]\nBlockName=odd Nodes=n[1,3,5,7]\nBlockSizes=4,8\n";
    let builder = Cluster::builder(NODES).slurm_conf("TopologyPlugin=topology/block");
    let cluster = builder.conf_file("topology.conf", blocks).start();
    let with = crossing(&cluster, fence(&cluster, "ring"));
    let without = crossing(&cluster, fence(&cluster, "ring").env("SLURM_PMIX_HIERARCHY", "no"));
    assert!(2 * with < without, "{with} ranks' data crossed with the hierarchy, {without} without");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_narrower_tree_lightens_the_root() {
    let cluster = Cluster::start(NODES);
    let from_root =
        |width| blocks_sent(&cluster, NODES, fence(&cluster, "tree").env("SLURM_PMIX_TREE_WIDTH", width))[0];
    let (narrow, wide) = (from_root("2"), from_root("7"));
    assert!(narrow > 0 && 2 * narrow < wide, "the root sent {narrow} blocks to 2 children, and {wide} to 7");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_ring_follows_the_order_that_the_user_gives() {
    let cluster = Cluster::start(NODES);
    let job = fence(&cluster, "ring").env("SLURM_PMIX_RING_ORDER", "n2,n0,n6,n4,n7,n5,n1,n3");
    let sent = blocks_sent(&cluster, 2, job);
    let crossers: Vec<_> = (0..NODES).filter(|&node| sent[node] > 0).collect();
    assert_eq!(crossers, [3, 4], "the blocks that each node sent to the other half: {sent:?}");
}
