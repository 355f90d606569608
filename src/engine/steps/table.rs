//! The steps that this node knows, and who is where in them.

use crate::collective::{Members, Shape, TreeView};
use crate::step::{
    Budget, Failure, Layout, Peer, Proc, ProcList, ProcSet, RankSet, Reservation, StepDescriptor, StepId,
    limits, size_in_bytes,
};
use std::{collections::BTreeMap, sync::Arc};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gone {
    /// It was never known here: it may not exist, or may yet turn up.
    NotFound { clean: bool },
    /// It was known. Calls have failed over its end, so it never comes back.
    Ended { clean: bool },
}

/// The rank that spawned this step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parent {
    None,
    Exists,
    /// It waits until all its children have connected.
    Waits,
}

pub struct StepTable {
    own: Arc<StepDescriptor>,
    shape: Arc<Shape>,
    /// Nearly every collective is over the whole step, so its set and tree are made once.
    everyone: ProcSet,
    whole_tree: Arc<TreeView>,
    pub(super) others: BTreeMap<StepId, (Arc<StepDescriptor>, Reservation)>,
    budget: Budget<{ limits::OTHER_STEPS_BYTES }>,
    pub(super) gone: BTreeMap<StepId, Gone>,
    /// At this step's head: the heads of the steps that it has met.
    pub(super) heads: BTreeMap<StepId, Peer>,
    pub(super) parent: Parent,
}

impl StepTable {
    pub fn new(own: Arc<StepDescriptor>, shape: Arc<Shape>, whole_tree: Arc<TreeView>) -> Self {
        Self {
            everyone: ProcSet::of(own.id, (0..own.layout.size()).into()),
            own,
            shape,
            whole_tree,
            others: BTreeMap::new(),
            budget: Budget::default(),
            gone: BTreeMap::new(),
            heads: BTreeMap::new(),
            parent: Parent::None,
        }
    }

    /// Returns false if there is no room for it.
    pub(super) fn insert(&mut self, descriptor: Arc<StepDescriptor>) -> bool {
        let Some(room) = self.budget.try_reserve(size_in_bytes(&descriptor)) else { return false };
        self.others.insert(descriptor.id, (descriptor, room));
        true
    }

    pub fn own(&self) -> &Arc<StepDescriptor> {
        &self.own
    }

    pub fn parent(&self) -> Parent {
        self.parent
    }

    pub fn everyone(&self) -> &ProcSet {
        &self.everyone
    }

    pub fn descriptor(&self, step: StepId) -> Option<&Arc<StepDescriptor>> {
        if step == self.own.id { Some(&self.own) } else { self.others.get(&step).map(|(other, _)| other) }
    }

    pub fn other_steps(&self) -> Vec<StepId> {
        self.others.keys().copied().collect()
    }

    pub fn is_gone(&self, step: StepId) -> bool {
        self.gone.contains_key(&step)
    }

    /// A step whose head was lost is taken for dead, though the rest of it may live on.
    pub fn has_given_up_on(&self, step: StepId) -> bool {
        self.gone.get(&step) == Some(&Gone::Ended { clean: false })
    }

    /// The first of the steps that is neither known nor known to be gone.
    pub fn first_unknown(&self, steps: impl IntoIterator<Item = StepId>) -> Option<StepId> {
        steps.into_iter().find(|&step| self.descriptor(step).is_none() && !self.is_gone(step))
    }

    pub fn head_of(&self, step: StepId) -> Option<Peer> {
        self.heads.get(&step).copied()
    }

    pub fn met(&self) -> Vec<StepId> {
        self.heads.keys().copied().collect()
    }

    pub fn namespaces(&self) -> Vec<String> {
        [&self.own]
            .into_iter()
            .chain(self.others.values().map(|(other, _)| other))
            .map(|step| step.namespace.clone())
            .collect()
    }

    pub fn layout(&self, step: StepId) -> Option<&Layout> {
        self.descriptor(step).map(|descriptor| &descriptor.layout)
    }

    pub fn host_of(&self, proc: Proc) -> Option<Peer> {
        Some(Peer { step: proc.step, node: self.layout(proc.step)?.node_of(proc.rank)? })
    }

    pub fn procs_on(&self, peer: Peer) -> impl Iterator<Item = Proc> + '_ {
        let ranks = self.layout(peer.step).map_or(&[][..], |layout| layout.ranks_on(peer.node));
        ranks.iter().map(move |&rank| Proc { step: peer.step, rank })
    }

    pub fn members_on(&self, peer: Peer, set: &ProcSet) -> RankSet {
        self.procs_on(peer).filter(|&proc| set.contains(proc)).map(|proc| proc.rank).collect()
    }

    pub fn resolve(&self, procs: &ProcList) -> Result<ProcSet, Failure> {
        if procs.is_all(self.own.id) {
            return Ok(self.everyone.clone());
        }
        procs.resolve(|step| self.layout(step).map(Layout::size))
    }

    /// Checks a set, which may come from a peer, and finds this node's place in its tree.
    pub fn tree_of(&self, set: &ProcSet) -> Result<Arc<TreeView>, Failure> {
        if *set == self.everyone {
            return Ok(self.whole_tree.clone());
        }
        let mut peers = Vec::new();
        for proc in set.iter() {
            self.descriptor(proc.step).ok_or(Failure::StepGone(proc.step))?;
            let peer = self.host_of(proc).ok_or(Failure::NoSuchRank(proc))?;
            if peers.last() != Some(&peer) {
                peers.push(peer);
            }
        }
        let members = match set.parts() {
            [_] => Members::new(peers, &self.shape),
            _ => Members::new(peers, &Shape::ACROSS_STEPS),
        };
        TreeView::new(Arc::new(members), self.whole_tree.me()).map(Arc::new).ok_or(Failure::NotAMember)
    }
}
