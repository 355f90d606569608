//! The settings that shape trees and rings, seen in the bytes that really leave each node.

use std::{fs, process::Command};

use fenceline_cluster_tests::{Cluster, Job, repository};

const NODES: usize = 8;
const BLOCK: u64 = 64 << 10;
/// Two switches whose nodes alternate in the node list.
const TOPOLOGY: &str = "SwitchName=even Nodes=n[0,2,4,6]
SwitchName=odd Nodes=n[1,3,5,7]
SwitchName=top Switches=even,odd
";
/// Topologies of four nodes. The default is not the first.
const TOPOLOGY_YAML: &str = "
- topology: halves
  tree:
    switches:
      - { switch: low, nodes: 'n[0-1]' }
      - { switch: high, nodes: 'n[2-3]' }
      - { switch: top, children: 'low,high' }
- topology: alternating
  cluster_default: true
  tree:
    switches:
      - { switch: even, nodes: 'n[0,2]' }
      - { switch: odd, nodes: 'n1,n3' }
      - { switch: top, children: 'even,odd' }
- topology: blocks
  block:
    block_sizes: [2, 4]
    blocks:
      - { block: even, nodes: 'n[0,2]' }
      - { block: odd, nodes: 'n[1,3]' }
- topology: none
  flat: true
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
    let nodes = cluster.nodes().count();
    let job = cluster.srun(&format!("-N{nodes} -n{nodes}")).env("SLURM_PMIX_FENCE", algorithm);
    job.program("fence", &format!("data {BLOCK}"))
}

/// How many ranks' blocks each node sends outside its group. Node `i` is in group `i % groups`.
fn blocks_sent(cluster: &Cluster, groups: usize, job: Job<'_>) -> Vec<u64> {
    let nodes = cluster.nodes().count();
    switches(cluster, &format!("count {nodes} {groups}"));
    job.run().assert_ok(nodes).assert_quiet();
    let counters = switches(cluster, &format!("read {nodes}"));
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

/// How often a ring passes between an even and an odd node: twice if those are the switches, and four times in
/// the order of a list of four nodes.
fn ring_crossings(cluster: &Cluster, variables: &[(&str, &str)]) -> usize {
    let job = variables.iter().fold(fence(cluster, "ring"), |job, (name, value)| job.env(name, value));
    blocks_sent(cluster, 2, job).iter().filter(|&&blocks| blocks > 0).count()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(slurm_before = "25.05", ignore = "Slurm has topology.yaml from 25.05")]
fn the_default_of_topology_yaml_is_followed() {
    let cluster = Cluster::builder(4).conf_file("topology.yaml", TOPOLOGY_YAML).start();
    assert_eq!(ring_crossings(&cluster, &[]), 2);
    assert_eq!(ring_crossings(&cluster, &[("SLURM_PMIX_HIERARCHY", "no")]), 4);
    let broken = cluster.write("broken.yaml", "- [");
    cluster.on("head", &format!("mount --bind {broken} {}/topology.yaml", cluster.dir().display()));
    assert_eq!(ring_crossings(&cluster, &[]), 2, "srun's own copy of the file counted");
    cluster.on("head", "scontrol update NodeName=n[1,3] Topology=alternating:even");
    assert_eq!(ring_crossings(&cluster, &[]), 4, "the nodes' move to another switch was missed");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(slurm_before = "25.05", ignore = "Slurm has topology.yaml from 25.05")]
fn a_partitions_own_topology_is_followed() {
    let cluster = Cluster::builder(4)
        .conf_file("topology.yaml", TOPOLOGY_YAML)
        .slurm_conf("PartitionName=own Nodes=ALL Hidden=YES Topology=none")
        .slurm_conf("PartitionName=all Nodes=ALL Default=YES")
        .start();
    assert_eq!(ring_crossings(&cluster, &[]), 2, "another partition's topology replaced the default");
    for (topology, crossings) in [("none", 4), ("blocks", 2), ("halves", 4)] {
        cluster.on("head", &format!("scontrol update PartitionName=own Topology={topology}"));
        assert_eq!(ring_crossings(&cluster, &[("SLURM_PARTITION", "own")]), crossings, "{topology}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_small_step_keeps_the_hierarchy_where_the_clusters_names_fill_more_than_a_variable() {
    let mut topology = "SwitchName=even Nodes=n[0,2]\nSwitchName=odd Nodes=n[1,3]\n".to_owned();
    let mut absent = String::new();
    for rack in 0..70 {
        let names: Vec<_> = (0..100).map(|slot| format!("rack{rack}-slot{slot}-compute")).collect();
        topology += &format!("SwitchName=rack{rack} Nodes={}\n", names.join(","));
        absent += &format!("NodeName={} State=FUTURE\n", names.join(","));
    }
    topology += "SwitchName=top Switches=even,odd,rack[0-69]\n";
    let cluster = Cluster::builder(4)
        .slurm_conf("TopologyPlugin=topology/tree")
        .slurm_conf("Include absent.conf")
        .conf_file("topology.conf", &topology)
        .conf_file("absent.conf", &absent)
        .start();
    let leaves = cluster.run("scontrol show topology | grep Level=0");
    assert!(leaves.len() > 128 << 10, "Slurm lists too few of the nodes: {leaves}");
    assert_eq!(ring_crossings(&cluster, &[]), 2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_step_whose_own_names_fill_more_than_a_variable_goes_without_the_hierarchy() {
    let cluster = Cluster::start(1);
    for file in ["include/fenceline.h", "tests/abi/long_names.c"].map(|file| repository().join(file)) {
        cluster.write(file.file_name().unwrap().to_str().unwrap(), &fs::read_to_string(&file).unwrap());
    }
    cluster.run("gcc -D_GNU_SOURCE -o long_names long_names.c");
    let launch = |arguments: &str| {
        let outcome =
            cluster.attempt("nobody", &format!("./long_names ../plugin/libfenceline.so {arguments}"));
        let length: usize = outcome.assert_code(0).stdout.trim().parse().unwrap();
        assert!(length < 256 << 10, "Slurm would drop a variable of {length} bytes");
        (length, outcome)
    };
    let (length, outcome) = launch("6000");
    assert!(length > 240_000, "the switches were left out of a variable that has room for them");
    outcome.assert_quiet();
    for arguments in ["7000", "3 old-glue"] {
        launch(arguments).1.assert_report(&["the step runs without the hierarchy"]);
    }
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
