//! A step's placement in MPICH's notation: blocks of (first node, nodes, ranks on each).

use fenceline_common::step::{Layout, NodeId, Rank};
use std::fmt::Write;

pub fn of(layout: &Layout) -> String {
    from_nodes(&Vec::from_iter((0..layout.size()).filter_map(|rank| layout.node_of(Rank(rank)))))
}

fn from_nodes(node_of_rank: &[NodeId]) -> String {
    let mut blocks: Vec<(u32, u32, usize)> = Vec::new();
    for run in shortest_period(node_of_rank).chunk_by(|a, b| a == b) {
        match blocks.last_mut() {
            Some((first, nodes, each)) if *first + *nodes == run[0].0 && *each == run.len() => *nodes += 1,
            _ => blocks.push((run[0].0, 1, run.len())),
        }
    }
    let mut map = String::from("(vector");
    for (first, nodes, each) in blocks {
        let _ = write!(map, ",({first},{nodes},{each})");
    }
    map + ")"
}

/// Readers repeat a map that is shorter than the job, so a cyclic placement needs one turn. MPICH starts the
/// repeat at the first block of node 0, so the turn must begin there.
fn shortest_period(all: &[NodeId]) -> &[NodeId] {
    let returns = (1..all.len()).find(|&rank| all[rank] == all[0] && all[rank - 1] != all[0]);
    match returns {
        Some(period) if all[0] == NodeId(0) && all[period..] == all[..all.len() - period] => &all[..period],
        _ => all,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_describe_block_cyclic_and_uneven_placement() {
        let map = |nodes: &[u32]| from_nodes(&Vec::from_iter(nodes.iter().copied().map(NodeId)));
        assert_eq!(map(&[0, 0, 1, 1]), "(vector,(0,2,2))");
        assert_eq!(map(&[0, 1, 0, 1, 0]), "(vector,(0,2,1))");
        assert_eq!(map(&[1, 0, 1]), "(vector,(1,1,1),(0,2,1))");
        assert_eq!(map(&[0, 0, 1]), "(vector,(0,1,2),(1,1,1))");
        assert_eq!(map(&[1, 0, 1, 1]), "(vector,(1,1,1),(0,1,1),(1,1,2))");
    }
}
