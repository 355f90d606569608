//! The tree of all the step's nodes, which carries notices and rare traffic. It closes around dead
//! nodes: their children move up, and the first live node takes the place of a dead head.

use crate::collective::TreeView;
use crate::step::{Peer, limits};
use std::{collections::BTreeSet, ops::Range, sync::Arc};

pub struct Routes {
    tree: Arc<TreeView>,
    dead: BTreeSet<Peer>,
    head: Peer,
    parent: Option<Peer>,
    children: Vec<Range<usize>>,
}

impl Routes {
    pub fn new(tree: Arc<TreeView>) -> Self {
        let (head, parent, children) = (tree.root(), tree.parent(), tree.place.children.clone());
        Self { tree, dead: BTreeSet::new(), head, parent, children }
    }

    pub fn head(&self) -> Peer {
        self.head
    }

    pub fn parent(&self) -> Option<Peer> {
        self.parent
    }

    pub fn children(&self) -> impl Iterator<Item = Peer> + '_ {
        self.children.iter().map(|subtree| self.tree.members.peers()[subtree.start])
    }

    pub fn neighbours(&self) -> impl Iterator<Item = Peer> + '_ {
        self.parent.into_iter().chain(self.children())
    }

    pub fn is_dead(&self, peer: Peer) -> bool {
        self.dead.contains(&peer)
    }

    pub fn dead(&self) -> impl Iterator<Item = Peer> + '_ {
        self.dead.iter().copied()
    }

    /// Nodes of other steps are reached directly.
    pub fn next_hop(&self, target: Peer) -> Peer {
        let members = &self.tree.members;
        let Some(position) = members.position(target).filter(|_| target != self.tree.me()) else {
            return target;
        };
        let below = self.children.iter().find(|subtree| subtree.contains(&position));
        below.map(|subtree| members.peers()[subtree.start]).or(self.parent).unwrap_or(target)
    }

    /// Returns whether this is news.
    pub fn bury(&mut self, peer: Peer) -> bool {
        let is_one_too_many = self.dead.len() >= limits::PEERS && !self.tree.includes(peer);
        if peer == self.tree.me() || is_one_too_many || !self.dead.insert(peer) {
            return false;
        }
        let members = self.tree.members.clone();
        let alive = |position: usize| !self.dead.contains(&members.peers()[position]);
        let me = self.tree.position();
        let head = (0..me).find(|&position| alive(position)).unwrap_or(me);
        let mut ancestors =
            std::iter::successors(self.tree.place.parent, |&above| members.place(above).parent);
        let parent = ancestors.find(|&above| alive(above)).or((head != me).then_some(head));

        let mut unsorted = self.tree.place.children.clone();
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
