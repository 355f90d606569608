//! The tree of all the step's nodes. It closes around dead nodes: their children move up, and the first
//! live node takes the place of a dead head.

use crate::collective::TreeView;
use crate::step::{Peer, limits};
use crate::wire::Broadcast;
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

pub struct StepTree {
    /// The tree as it was before any death.
    whole: Arc<TreeView>,
    head: Peer,
    parent: Option<Peer>,
    /// Each child's subtree, as positions among the members.
    children: Vec<Range<usize>>,
    /// Of this step and of others, each with whether its tasks had ended.
    dead: BTreeMap<Peer, bool>,
    /// Children in whose subtrees all tasks have ended.
    done: BTreeSet<Peer>,
}

impl StepTree {
    pub fn new(whole: Arc<TreeView>) -> Self {
        let (head, parent, children) = (whole.root(), whole.parent(), whole.place.children.clone());
        Self { whole, head, parent, children, dead: BTreeMap::new(), done: BTreeSet::new() }
    }

    pub fn head(&self) -> Peer {
        self.head
    }

    pub fn parent(&self) -> Option<Peer> {
        self.parent
    }

    pub fn children(&self) -> impl Iterator<Item = Peer> + '_ {
        self.children.iter().map(|subtree| self.whole.members.peers()[subtree.start])
    }

    pub fn neighbours(&self) -> Vec<Peer> {
        self.parent.into_iter().chain(self.children()).collect()
    }

    /// The route of everything that travels to one node. Nodes of other steps are reached directly.
    pub fn next_hop(&self, target: Peer) -> Peer {
        let members = &self.whole.members;
        let Some(position) = members.position(target).filter(|_| target != self.whole.me()) else {
            return target;
        };
        let below = self.children.iter().find(|subtree| subtree.contains(&position));
        below.map(|subtree| members.peers()[subtree.start]).or(self.parent).unwrap_or(target)
    }

    pub fn is_done(&self, child: Peer) -> bool {
        self.done.contains(&child)
    }

    /// The first child in whose subtree some task still runs.
    pub fn busy_child(&self) -> Option<Peer> {
        self.children().find(|&child| !self.is_done(child))
    }

    pub fn is_dead(&self, peer: Peer) -> bool {
        self.dead.contains_key(&peer)
    }

    /// Whether the node is gone, and its tasks had ended before that.
    pub fn had_finished(&self, peer: Peer) -> bool {
        self.dead.get(&peer) == Some(&true)
    }

    pub fn dead(&self) -> impl Iterator<Item = Peer> + '_ {
        self.dead.keys().copied()
    }

    pub fn first_dead_in(&self, collective: &TreeView) -> Option<Peer> {
        self.dead().find(|&peer| collective.includes(peer))
    }

    pub fn broadcast_of_death(&self, peer: Peer) -> Broadcast {
        Broadcast::NodeLost { peer, had_finished: self.had_finished(peer) }
    }

    pub(super) fn mark_done(&mut self, child: Peer) {
        self.done.insert(child);
    }

    /// Returns whether this is news.
    pub(super) fn mark_dead(&mut self, peer: Peer, had_finished: bool) -> bool {
        let is_past_limit = self.dead.len() >= limits::PEERS && !self.whole.includes(peer);
        if peer == self.whole.me() || is_past_limit || self.is_dead(peer) {
            return false;
        }
        self.dead.insert(peer, had_finished);
        let members = self.whole.members.clone();
        let alive = |position: usize| !self.is_dead(members.peers()[position]);
        let me = self.whole.position();
        let head = (0..me).find(|&position| alive(position)).unwrap_or(me);
        let mut ancestors =
            std::iter::successors(self.whole.place.parent, |&above| members.place(above).parent);
        let parent = ancestors.find(|&above| alive(above)).or((head != me).then_some(head));

        let mut unsorted = self.whole.place.children.clone();
        if head == me && me != 0 {
            unsorted.push(0..members.peers().len());
        }
        let mut children = Vec::new();
        while let Some(subtree) = unsorted.pop() {
            if !alive(subtree.start) {
                unsorted.extend(members.place(subtree.start).children);
            } else if subtree.start != me {
                children.push(subtree);
            }
        }
        children.sort_by_key(|subtree| subtree.start);
        self.head = members.peers()[head];
        self.parent = parent.map(|position| members.peers()[position]);
        self.children = children;
        true
    }
}
