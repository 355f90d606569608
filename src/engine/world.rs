//! The steps that this node knows, and who is where in them.

use crate::collective::{Members, Shape, TreeView};
use crate::step::{
    Failure, Layout, Peer, Proc, ProcList, ProcSet, RankSet, StepDescriptor, StepId, limits, open_mpi,
};
use std::{collections::BTreeMap, sync::Arc};

pub struct World {
    own: Arc<StepDescriptor>,
    others: BTreeMap<StepId, Arc<StepDescriptor>>,
    shape: Arc<Shape>,
    /// Nearly every collective is over the whole step, so its set and tree are made once.
    everyone: ProcSet,
    whole_tree: Arc<TreeView>,
}

impl World {
    pub fn new(own: Arc<StepDescriptor>, shape: Arc<Shape>, whole_tree: Arc<TreeView>) -> Self {
        let everyone = ProcSet::of(own.id, (0..own.layout.size()).into());
        Self { own, others: BTreeMap::new(), shape, everyone, whole_tree }
    }

    pub fn own(&self) -> &Arc<StepDescriptor> {
        &self.own
    }

    pub fn everyone(&self) -> &ProcSet {
        &self.everyone
    }

    pub fn descriptor(&self, step: StepId) -> Option<&Arc<StepDescriptor>> {
        if step == self.own.id { Some(&self.own) } else { self.others.get(&step) }
    }

    pub fn has_room_for(&self, descriptor: &StepDescriptor) -> bool {
        self.others.values().map(|other| other.weight()).sum::<usize>() + descriptor.weight()
            <= limits::OTHER_STEPS_BYTES
    }

    pub fn learn(&mut self, descriptor: Arc<StepDescriptor>) {
        self.others.insert(descriptor.id, descriptor);
    }

    pub fn forget(&mut self, step: StepId) {
        self.others.remove(&step);
    }

    pub fn other_steps(&self) -> Vec<StepId> {
        self.others.keys().copied().collect()
    }

    pub fn namespaces(&self) -> Vec<String> {
        [&self.own]
            .into_iter()
            .chain(self.others.values())
            .map(|descriptor| descriptor.namespace.clone())
            .collect()
    }

    pub fn knows_open_mpi_job(&self, job: u32) -> bool {
        self.namespaces().iter().any(|namespace| open_mpi::job_numbers(namespace).contains(&job))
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

    /// Whether the set's first rank of this step is on this node.
    pub fn leads_own_part(&self, set: &ProcSet) -> bool {
        let first = set.parts().iter().find(|part| part.0 == self.own.id).and_then(|part| part.1.first());
        first.and_then(|rank| self.own.layout.node_of(rank)) == Some(self.whole_tree.me().node)
    }

    pub fn resolve(&self, procs: &ProcList) -> Result<ProcSet, Failure> {
        if procs.is_all(self.own.id) {
            return Ok(self.everyone.clone());
        }
        procs.resolve(|step| self.layout(step).map(Layout::size))
    }

    /// Checks a set, which may come from a peer, and finds this node's place in it.
    pub fn tree(&self, set: &ProcSet) -> Result<Arc<TreeView>, Failure> {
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
