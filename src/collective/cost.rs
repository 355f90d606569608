//! Chooses how a round's data travels, from an estimate of each schedule's time.

use super::members::{Members, TreeView};
use super::schedule::{SWITCH_TREE_WIDTH, chunk_bytes, doublings};
use crate::step::{Algorithm, Settings};

/// In seconds, as is typical of TCP on Ethernet. Both ends of a message pay the CPU times.
const LATENCY: f64 = 25e-6;
const CPU_PER_MESSAGE: f64 = 5e-6;
const CPU_PER_BYTE: f64 = 0.25e-9;
/// The tree may be this much slower than the best. It sends the fewest messages, over links that are open
/// already, and the estimates count neither a busy CPU nor the time to connect. The aim is 1.3, less their error.
const TREE_MARGIN: f64 = 1.28;
/// The most data that rides with the arrivals, where it is not split into chunks.
const INLINE_BYTES: u64 = 320 << 10;

/// Whether a node sends its subtree's `bytes` along with its arrival.
pub fn rides_with_arrival(settings: &Settings, tree: &TreeView, bytes: u64) -> bool {
    if bytes > INLINE_BYTES {
        return false;
    }
    if let Some(forced) = settings.algorithm {
        return forced == Algorithm::Tree;
    }
    // Data that rides in vain delays the round, so a node guesses the total from its own subtree. The guess
    // is wrong where only a few nodes have data, so what costs less than one more message rides anyway.
    let likely_total = bytes * tree.members.peers().len() as u64 / tree.place.subtree.len() as u64;
    bytes as f64 * (CPU_PER_BYTE + wire_per_byte(settings)) <= CPU_PER_MESSAGE
        || choose(settings, &tree.members, likely_total) == Algorithm::Tree
}

/// The algorithm for `total` bytes. Only the root's answer binds the members.
pub fn choose(settings: &Settings, members: &Members, total: u64) -> Algorithm {
    if let Some(forced) = settings.algorithm {
        return forced;
    }
    let block = total as f64 / members.peers().len() as f64;
    let model = Model { members, total, block, wire_per_byte: wire_per_byte(settings) };
    // Bruck's exchange brings the result into a switch once for each node there, and the others once in all.
    let few_steps = if members.has_hierarchy() { Algorithm::SwitchTree } else { Algorithm::Bruck };
    let [by_tree, by_few_steps, by_ring] =
        [Algorithm::Tree, few_steps, Algorithm::Ring].map(|algorithm| model.time(algorithm));
    if by_tree <= TREE_MARGIN * by_few_steps.min(by_ring) {
        Algorithm::Tree
    } else if by_few_steps < by_ring {
        few_steps
    } else {
        Algorithm::Ring
    }
}

fn wire_per_byte(settings: &Settings) -> f64 {
    8e-9 / settings.link_speed
}

/// A round in which all members enter at once, with a `block` of the mean size each. Times are in seconds.
struct Model<'a> {
    members: &'a Members,
    total: u64,
    block: f64,
    wire_per_byte: f64,
}

impl Model<'_> {
    fn time(&self, algorithm: Algorithm) -> f64 {
        let nodes = self.members.peers().len();
        let chunk = chunk_bytes(algorithm, self.total) as f64;
        let exchange = match algorithm {
            Algorithm::Tree if self.total <= INLINE_BYTES => {
                return self.round(self.block, self.total as f64);
            }
            Algorithm::Tree => self.tree(self.members.width(), chunk),
            Algorithm::SwitchTree => self.tree(SWITCH_TREE_WIDTH, chunk),
            Algorithm::Ring => {
                let steps = (nodes - 1) as f64;
                self.stream(steps * self.block, chunk).max(steps * self.hop(1.0, self.block.min(chunk)))
            }
            Algorithm::Bruck => {
                let step = |distance: usize| {
                    let blocks = distance.min(nodes - distance);
                    let bytes = blocks as f64 * self.block;
                    // A short last step does not wait for the one before it.
                    if 2 * blocks <= distance { self.send(bytes) } else { self.stream(bytes, chunk) }
                };
                doublings(nodes).map(step).sum()
            }
        };
        // The release of an exchange lists each member's offset, in a byte for every seven bits.
        let share_above = |bytes| (1.0 - 128f64.powi(bytes) / self.total as f64).max(0.0);
        let mean_offset_bytes: f64 = (0..4).map(share_above).sum();
        self.round(0.0, mean_offset_bytes * nodes as f64) + exchange
    }

    /// The arrivals go up the tree with `block` bytes of each member, and a `release` of that many comes down.
    fn round(&self, block: f64, release: f64) -> f64 {
        let level = |(children, below)| self.hop(children, below * block) + self.hop(children, release);
        self.levels(self.members.width()).into_iter().map(level).sum()
    }

    /// The first chunk goes up and down every level, and the rest follow at the pace of the widest.
    fn tree(&self, width: usize, chunk: f64) -> f64 {
        let (levels, total) = (self.levels(width), self.total as f64);
        let level = |&(children, below): &(f64, f64)| {
            let up = below * self.block;
            self.hop(children, up.min(chunk)) + self.hop(children, (total - up).min(chunk))
        };
        let widest = levels.iter().map(|level| level.0).fold(0.0, f64::max);
        let later_chunks = (total / chunk - 1.0).max(0.0);
        levels.iter().map(level).sum::<f64>() + later_chunks * widest * self.send(chunk)
    }

    /// For each level on the way to the last member: the number of children, and the members of the last one's subtree.
    fn levels(&self, width: usize) -> Vec<(f64, f64)> {
        let (mut levels, mut children) = (Vec::new(), self.members.place_at_width(0, width).children);
        while let Some(last) = children.last() {
            levels.push((children.len() as f64, last.len() as f64));
            children = self.members.place_at_width(last.start, width).children;
        }
        levels
    }

    /// From one node to another, in chunks, while the sender receives as much.
    fn stream(&self, bytes: f64, chunk: f64) -> f64 {
        let first = bytes.min(chunk);
        self.hop(1.0, first) + (bytes - first) * self.wire_per_byte.max(2.0 * CPU_PER_BYTE)
    }

    /// Until one node has exchanged a message with the last of `peers` others.
    fn hop(&self, peers: f64, bytes: f64) -> f64 {
        let one = LATENCY + 2.0 * CPU_PER_MESSAGE + bytes * (2.0 * CPU_PER_BYTE + self.wire_per_byte);
        one + (peers - 1.0) * self.send(bytes)
    }

    /// How long a message holds up the next. The CPU and the port work side by side.
    fn send(&self, bytes: f64) -> f64 {
        (CPU_PER_MESSAGE + bytes * CPU_PER_BYTE).max(bytes * self.wire_per_byte)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::Shape;
    use crate::step::{NodeId, Peer, StepId, settings::resolve};
    use Algorithm::{Bruck, Ring, SwitchTree, Tree};
    use std::sync::Arc;

    const KIB: u64 = 1024;

    fn peer(node: u32) -> Peer {
        Peer { step: StepId(0), node: NodeId(node) }
    }

    fn members(nodes: u32, switches: u32) -> Members {
        let switch_of = (0..nodes).map(|node| node % switches).collect();
        Members::new((0..nodes).map(peer).collect(), &Shape { switch_of, ..Shape::ACROSS_STEPS })
    }

    fn at_speed(link_speed: f64) -> Settings {
        Settings { link_speed, ..resolve(&[], &[]).settings }
    }

    fn choice(link_speed: f64, nodes: u32, switches: u32, block: u64) -> Algorithm {
        choose(&at_speed(link_speed), &members(nodes, switches), u64::from(nodes) * block)
    }

    fn last_node(nodes: u32) -> TreeView {
        TreeView::new(Arc::new(members(nodes, 1)), peer(nodes - 1)).unwrap()
    }

    #[test]
    fn more_nodes_or_more_bytes_leave_the_tree() {
        assert_eq!([64, 4096].map(|nodes| choice(10.0, nodes, 1, 64)), [Tree, Bruck]);
        assert_eq!([0, 64, 8 * KIB].map(|block| choice(10.0, 64, 1, block)), [Tree, Tree, Bruck]);
    }

    #[test]
    fn fast_links_keep_the_tree_even_where_it_is_a_little_slower() {
        // libpmix adds a few dozen bytes to a rank's data.
        assert_eq!([10.0, 100.0].map(|speed| choice(speed, 64, 1, KIB + 64)), [Bruck, Tree]);
        let wire_per_byte = wire_per_byte(&at_speed(100.0));
        let model = Model { members: &members(64, 1), total: 64 * KIB, block: KIB as f64, wire_per_byte };
        assert!(model.time(Bruck) < model.time(Tree));
    }

    #[test]
    fn with_switches_the_result_enters_each_once() {
        assert_eq!([8, KIB, 128 * KIB].map(|block| choice(10.0, 1024, 33, block)), [Tree, SwitchTree, Ring]);
    }

    #[test]
    fn a_leaf_keeps_back_data_that_the_root_would_not_send_down_the_tree() {
        let rides = |nodes, bytes| rides_with_arrival(&at_speed(10.0), &last_node(nodes), bytes);
        assert_eq!([2, 64].map(|nodes| rides(nodes, 8 * KIB)), [true, false]);
        assert!(rides(4096, KIB), "it may be the only node with data");
    }

    #[test]
    fn a_forced_algorithm_is_obeyed_and_only_the_tree_rides() {
        for algorithm in [Tree, Ring, Bruck] {
            let settings = Settings { algorithm: Some(algorithm), ..at_speed(10.0) };
            assert_eq!(choose(&settings, &members(64, 1), 64 * KIB), algorithm);
            assert_eq!(rides_with_arrival(&settings, &last_node(64), INLINE_BYTES), algorithm == Tree);
            assert!(!rides_with_arrival(&settings, &last_node(64), INLINE_BYTES + 1));
        }
    }

    #[test]
    fn a_lone_node_keeps_to_the_tree() {
        assert_eq!([0, 1, 1 << 30].map(|block| choice(10.0, 1, 1, block)), [Tree; 3]);
    }
}
