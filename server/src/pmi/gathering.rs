//! Gathers a node's ranks for a barrier or a ring exchange, as libpmix does for a fence.

use super::call::{self, Caller, Refusal};
use super::store::Entry;
use crate::durations::PROTOCOL_CHECK_INTERVAL;
use fenceline_common::channel::LocalStep;
use fenceline_common::step::{Kind, NodeId, Rank, RankSet};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Group {
    pub kind: Kind,
    pub ranks: RankSet,
}

impl Group {
    pub fn whole_step(kind: Kind, step: &LocalStep) -> Self {
        Self { kind, ranks: (0..step.layout.size()).into() }
    }

    /// Reads `WORLD`, `NODE` or a list of ranks, followed by a colon and a tag.
    pub fn parse(text: &[u8], caller: Rank, step: &LocalStep) -> Result<Self, Refusal> {
        let mut parts = text.splitn(2, |&byte| byte == b':');
        let members = parts.next().unwrap_or_default();
        let tag = parts.next().map_or(Ok(0), |tag| call::number("tag", tag))?;
        let ranks: RankSet = match members {
            b"WORLD" => (0..step.layout.size()).into(),
            b"NODE" => step.local_ranks().iter().copied().collect(),
            b"SELF" => [caller].into_iter().collect(),
            list => {
                let rank = |word| call::number("rank", word).map(Rank);
                list.split(|&byte| byte == b',').map(rank).collect::<Result<_, _>>()?
            }
        };
        if !ranks.contains(caller) || ranks.last() >= Some(Rank(step.layout.size())) {
            return Err(Refusal::Invalid("group for this rank", text.into()));
        }
        Ok(Self { kind: Kind::Barrier(tag), ranks })
    }
}

pub struct Gathering {
    pub group: Group,
    /// Each caller, with its values for its left and its right neighbour if this is a ring exchange.
    pub callers: BTreeMap<Rank, (Caller, Entry)>,
    pub missing: BTreeSet<Rank>,
    since: Instant,
    next_check: Instant,
}

#[derive(Default)]
pub struct Gatherings(HashMap<Group, Gathering>);

impl Gatherings {
    /// Returns the gathering if it is over: all local members have entered, or a missing one `is_gone`.
    pub fn enter(
        &mut self,
        group: Group,
        (caller, values): (Caller, Entry),
        local_ranks: &[Rank],
        is_gone: impl Fn(Rank) -> bool,
    ) -> Result<Option<Gathering>, Refusal> {
        let gathering = self.0.entry(group.clone()).or_insert_with(|| Gathering {
            missing: local_ranks.iter().copied().filter(|&rank| group.ranks.contains(rank)).collect(),
            group: group.clone(),
            callers: BTreeMap::new(),
            since: Instant::now(),
            next_check: Instant::now() + PROTOCOL_CHECK_INTERVAL,
        });
        if !gathering.missing.remove(&caller.rank) {
            return Err(Refusal::RepeatedBarrier);
        }
        let lacks_member =
            gathering.callers.is_empty() && gathering.missing.iter().any(|&rank| is_gone(rank));
        gathering.callers.insert(caller.rank, (caller, values));
        Ok(if lacks_member || gathering.missing.is_empty() { self.0.remove(&group) } else { None })
    }

    pub fn take_waiting_for(&mut self, rank: Rank) -> Vec<Gathering> {
        self.0.extract_if(|_, gathering| gathering.missing.contains(&rank)).map(|(_, taken)| taken).collect()
    }

    /// Each caller, with the age of the gathering that it waits in.
    pub fn calls(&self) -> impl Iterator<Item = (Rank, Duration)> {
        self.0
            .values()
            .flat_map(|gathering| gathering.callers.keys().map(|&rank| (rank, gathering.since.elapsed())))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.0.values().map(|gathering| gathering.next_check).min()
    }

    /// Takes those that have long waited for a rank which `uses_pmix`.
    pub fn take_mixed(&mut self, now: Instant, uses_pmix: impl Fn(Rank) -> bool) -> Vec<Gathering> {
        let is_mixed = |_: &Group, gathering: &mut Gathering| {
            if now < gathering.next_check {
                return false;
            }
            gathering.next_check = now + PROTOCOL_CHECK_INTERVAL;
            gathering.missing.iter().any(|&rank| uses_pmix(rank))
        };
        self.0.extract_if(is_mixed).map(|(_, taken)| taken).collect()
    }
}

impl Gathering {
    /// A ring goes through the nodes in order, so other nodes need only this one's outermost values.
    pub fn ends_of_ring(&self) -> Vec<Entry> {
        let (first, last) = (self.callers.values().next(), self.callers.values().next_back());
        Vec::from_iter(first.zip(last).map(|((_, first), (_, last))| (first.0.clone(), last.1.clone())))
    }

    /// For each caller in turn: its place in the ring, and what its left and its right neighbour gave for it.
    pub fn places_in_ring(
        &self,
        step: &LocalStep,
        ends: &[(NodeId, Vec<Entry>)],
    ) -> Option<Vec<(usize, Entry)>> {
        let nodes = step.layout.nodes().len() as u32;
        let ends_at =
            |distance| ends.iter().find(|block| block.0.0 == (step.node.0 + distance) % nodes)?.1.first();
        let own = self.callers.values().map(|(_, values)| values);
        let line: Vec<_> = [ends_at(nodes - 1)?].into_iter().chain(own).chain([ends_at(1)?]).collect();
        let earlier_nodes = step.layout.nodes().take(step.node.index());
        let first_place: usize = earlier_nodes.map(|node| step.layout.ranks_on(node).len()).sum();
        Some(
            (first_place..)
                .zip(line.windows(3).map(|three| (three[0].1.clone(), three[2].0.clone())))
                .collect(),
        )
    }
}
