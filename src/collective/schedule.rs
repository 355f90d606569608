//! Who sends which members' blocks to whom. Each schedule is a pure function of the members.

use super::members::{Place, TreeView};
use crate::step::{Algorithm, Peer};
use std::ops::Range;

const LARGEST_CHUNK: u64 = 256 << 10;
pub(super) const SWITCH_TREE_WIDTH: usize = 2;

/// Blocks that one member owes another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub to: usize,
    pub blocks: Vec<Range<usize>>,
    /// Pass on whatever has come, because the rest may depend on it. Otherwise gather a full chunk.
    pub eager: bool,
}

/// Large data moves in chunks of about this size, so that it pipelines and others can pass. A deep tree
/// delays each chunk at every level, so it needs many.
pub fn chunk_bytes(algorithm: Algorithm, total: u64) -> usize {
    match algorithm {
        Algorithm::SwitchTree => (total / 64).clamp(LARGEST_CHUNK / 8, LARGEST_CHUNK) as usize,
        _ => LARGEST_CHUNK as usize,
    }
}

/// What this member sends. Together the members' transfers bring each block to each other member once.
pub fn transfers(algorithm: Algorithm, tree: &TreeView) -> Vec<Transfer> {
    let (me, count) = (tree.position(), tree.members.peers().len());
    let all_but = |held: &Range<usize>| vec![0..held.start, held.end..count];
    match algorithm {
        Algorithm::Tree | Algorithm::SwitchTree => {
            let Place { parent, subtree, children } = place(algorithm, tree);
            let up = parent.map(|to| Transfer { to, blocks: Vec::from([subtree]), eager: false });
            let down =
                |child: &Range<usize>| Transfer { to: child.start, blocks: all_but(child), eager: false };
            up.into_iter().chain(children.iter().map(down)).collect()
        }
        Algorithm::Ring if count == 1 => Vec::new(),
        Algorithm::Ring => {
            let to = tree.members.ring_next(me);
            vec![Transfer { to, blocks: all_but(&(to..to + 1)), eager: true }]
        }
        Algorithm::Bruck => doublings(count)
            .map(|distance| {
                let end = me + distance.min(count - distance);
                let blocks = vec![me..end.min(count), 0..end.saturating_sub(count)];
                Transfer { to: (me + count - distance) % count, blocks, eager: false }
            })
            .collect(),
    }
}

/// The members that send to this one.
pub fn sources(algorithm: Algorithm, tree: &TreeView) -> Vec<Peer> {
    let (me, count) = (tree.position(), tree.members.peers().len());
    let positions: Vec<usize> = match algorithm {
        Algorithm::Tree | Algorithm::SwitchTree => {
            let place = place(algorithm, tree);
            place.parent.into_iter().chain(place.children.iter().map(|child| child.start)).collect()
        }
        Algorithm::Ring => vec![tree.members.ring_previous(me)],
        Algorithm::Bruck => doublings(count).map(|distance| (me + distance) % count).collect(),
    };
    positions.into_iter().map(|position| tree.members.peers()[position]).collect()
}

fn place(algorithm: Algorithm, tree: &TreeView) -> Place {
    if algorithm == Algorithm::SwitchTree {
        tree.members.place_at_width(tree.position(), SWITCH_TREE_WIDTH)
    } else {
        tree.place.clone()
    }
}

pub(super) fn doublings(below: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|power| 1 << power).take_while(move |&distance| distance < below)
}
