use crate::step::{Layout, NodeId, Peer, Settings};
use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

/// What every node of a step must agree on to derive the same trees and rings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub width: usize,
    /// Each node's switch, or empty where there is no hierarchy.
    pub switch_of: Vec<u32>,
    /// Each node's turn in the ring, or empty for tree order.
    pub ring_turn: Vec<u32>,
}

impl Shape {
    /// Steps may be tuned differently, so collectives across steps use this one.
    pub const ACROSS_STEPS: Self = Self { width: 16, switch_of: Vec::new(), ring_turn: Vec::new() };

    /// `switches` holds each leaf switch's node names. A node under none counts as its own switch.
    pub fn new(settings: &Settings, layout: &Layout, switches: &[Vec<String>]) -> Self {
        let mut shape = Self { width: settings.tree_width, ..Self::ACROSS_STEPS };
        if settings.hierarchy && !switches.is_empty() {
            let named = switches
                .iter()
                .zip(0..)
                .flat_map(|(names, switch)| names.iter().map(move |name| (name, switch)));
            shape.switch_of = number_nodes(layout, named, switches.len());
        }
        if !settings.ring_order.is_empty() {
            shape.ring_turn =
                number_nodes(layout, settings.ring_order.iter().zip(0..), settings.ring_order.len());
        }
        shape
    }
}

/// Each node's first number in `named`; nodes without one follow, in the step's order.
fn number_nodes<'a>(
    layout: &Layout,
    named: impl Iterator<Item = (&'a String, u32)>,
    taken: usize,
) -> Vec<u32> {
    let mut numbers = HashMap::new();
    for (name, number) in named {
        numbers.entry(name).or_insert(number);
    }
    let spare = taken as u32..;
    layout
        .names()
        .iter()
        .zip(spare)
        .map(|(name, spare)| numbers.get(name).copied().unwrap_or(spare))
        .collect()
}

/// The nodes of a collective, in tree order: every subtree, and every switch, is one range.
#[derive(Debug)]
pub struct Members {
    peers: Vec<Peer>,
    /// Positions in `peers`, sorted by peer.
    by_peer: Vec<u32>,
    /// Where each switch starts, and then the end. Without a hierarchy all share one.
    switch_bounds: Vec<usize>,
    /// Each member's follower in the ring, or empty for tree order.
    ring_next: Vec<u32>,
    width: usize,
}

/// One member's position in the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub parent: Option<usize>,
    /// The member itself comes first.
    pub subtree: Range<usize>,
    /// The children's subtrees, in order.
    pub children: Vec<Range<usize>>,
}

impl Members {
    pub fn new(mut peers: Vec<Peer>, shape: &Shape) -> Self {
        let of = |table: &[u32], node: NodeId| table.get(node.index()).copied();
        let switch = |peer: &Peer| of(&shape.switch_of, peer.node);
        peers.sort_unstable();
        peers.dedup();
        let switches = peers.iter().map(switch).collect::<HashSet<_>>().len();
        let mut switch_bounds = vec![0];
        if switches > 1 && switches < peers.len() {
            peers.sort_by_key(switch);
            switch_bounds.extend((1..peers.len()).filter(|&at| switch(&peers[at]) != switch(&peers[at - 1])));
        }
        switch_bounds.push(peers.len());

        let mut by_peer: Vec<u32> = (0..peers.len() as u32).collect();
        let mut ring_next = Vec::new();
        if !shape.ring_turn.is_empty() {
            let mut ring = by_peer.clone();
            ring.sort_by_key(|&at| of(&shape.ring_turn, peers[at as usize].node));
            ring_next = vec![0; ring.len()];
            for (turn, &at) in ring.iter().enumerate() {
                ring_next[at as usize] = ring[(turn + 1) % ring.len()];
            }
        }
        by_peer.sort_by_key(|&at| peers[at as usize]);
        Self { peers, by_peer, switch_bounds, ring_next, width: shape.width }
    }

    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    pub fn position(&self, peer: Peer) -> Option<usize> {
        let found = self.by_peer.binary_search_by_key(&peer, |&at| self.peers[at as usize]);
        found.ok().map(|found| self.by_peer[found] as usize)
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn has_hierarchy(&self) -> bool {
        self.switch_bounds.len() > 2
    }

    pub fn ring_next(&self, member: usize) -> usize {
        self.ring_next.get(member).map_or((member + 1) % self.peers.len(), |&next| next as usize)
    }

    pub fn ring_previous(&self, member: usize) -> usize {
        let in_tree_order = (member + self.peers.len() - 1) % self.peers.len();
        self.ring_next.iter().position(|&next| next as usize == member).unwrap_or(in_tree_order)
    }

    /// Each switch's first node leads it. Leaders form a tree, and so does each switch below its leader.
    pub fn place(&self, member: usize) -> Place {
        self.place_at_width(member, self.width)
    }

    pub fn place_at_width(&self, member: usize, width: usize) -> Place {
        let bounds = &self.switch_bounds;
        let switch = bounds.partition_point(|&start| start <= member) - 1;
        let mut place = descend(bounds[switch]..bounds[switch + 1], member, width);
        if place.parent.is_none() {
            let among_leaders = descend(0..bounds.len() - 1, switch, width);
            let nodes_of = |switches: Range<usize>| bounds[switches.start]..bounds[switches.end];
            place.parent = among_leaders.parent.map(|leader| bounds[leader]);
            place.subtree = nodes_of(among_leaders.subtree);
            place.children.extend(among_leaders.children.into_iter().map(nodes_of));
        }
        place
    }
}

/// Finds `target` in the tree whose root is the range's first member and whose subtrees split the rest evenly.
fn descend(mut subtree: Range<usize>, target: usize, width: usize) -> Place {
    let mut parent = None;
    loop {
        let (first, rest) = (subtree.start + 1, subtree.len() - 1);
        let count = fan_out(rest, width);
        let mut children =
            (0..count).map(|child| first + child * rest / count..first + (child + 1) * rest / count);
        if subtree.start == target {
            return Place { parent, subtree, children: children.collect() };
        }
        parent = Some(subtree.start);
        subtree = children.find(|child| child.contains(&target)).expect("the children cover the rest");
    }
}

/// The fewest children that keep the tree as low as `width` allows. Few inner nodes mean few wake-ups.
fn fan_out(descendants: usize, width: usize) -> usize {
    let mut full_subtree = 1;
    while full_subtree * width < descendants {
        full_subtree = full_subtree * width + 1;
    }
    descendants.div_ceil(full_subtree)
}

/// A collective's members, as one of them sees them.
#[derive(Debug)]
pub struct TreeView {
    pub members: Arc<Members>,
    pub place: Place,
}

impl TreeView {
    /// `None` if `me` is no member.
    pub fn new(members: Arc<Members>, me: Peer) -> Option<Self> {
        let place = members.place(members.position(me)?);
        Some(Self { members, place })
    }

    pub fn position(&self) -> usize {
        self.place.subtree.start
    }

    pub fn me(&self) -> Peer {
        self.members.peers[self.position()]
    }

    pub fn root(&self) -> Peer {
        self.members.peers[0]
    }

    pub fn parent(&self) -> Option<Peer> {
        self.place.parent.map(|parent| self.members.peers[parent])
    }

    pub fn children(&self) -> impl Iterator<Item = Peer> + '_ {
        self.place.children.iter().map(|subtree| self.members.peers[subtree.start])
    }

    pub fn includes(&self, peer: Peer) -> bool {
        self.members.position(peer).is_some()
    }
}
