use super::{Failure, Proc, Rank, RankSet, StepId};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc};

/// The members of a collective. It is canonical: neither order nor spelling shows in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<(StepId, RankSet)>")]
pub struct ProcSet(Arc<[(StepId, RankSet)]>);

impl From<Vec<(StepId, RankSet)>> for ProcSet {
    fn from(parts: Vec<(StepId, RankSet)>) -> Self {
        if matches!(&parts[..], [(_, ranks)] if !ranks.is_empty()) {
            return Self(parts.into());
        }
        let mut by_step = BTreeMap::<StepId, Vec<RankSet>>::new();
        for (step, ranks) in parts.into_iter().filter(|part| !part.1.is_empty()) {
            by_step.entry(step).or_default().push(ranks);
        }
        Self(by_step.into_iter().map(|(step, sets)| (step, RankSet::join(sets))).collect())
    }
}

impl ProcSet {
    pub fn of(step: StepId, ranks: RankSet) -> Self {
        vec![(step, ranks)].into()
    }

    pub fn parts(&self) -> &[(StepId, RankSet)] {
        &self.0
    }

    pub fn steps(&self) -> impl Iterator<Item = StepId> + '_ {
        self.0.iter().map(|part| part.0)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|part| part.1.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, proc: Proc) -> bool {
        self.0.iter().any(|(step, ranks)| *step == proc.step && ranks.contains(proc.rank))
    }

    pub fn iter(&self) -> impl Iterator<Item = Proc> + '_ {
        self.0.iter().flat_map(|(step, ranks)| ranks.iter().map(|rank| Proc { step: *step, rank }))
    }
}

/// Processes as a caller spelled them, where `None` is every rank of the step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcList(pub Vec<(StepId, Option<Rank>)>);

impl ProcList {
    pub fn all(step: StepId) -> Self {
        Self(vec![(step, None)])
    }

    pub fn is_all(&self, step: StepId) -> bool {
        self.0 == [(step, None)]
    }

    pub fn steps(&self) -> impl Iterator<Item = StepId> + '_ {
        self.0.chunk_by(|a, b| a.0 == b.0).map(|run| run[0].0)
    }

    pub fn names(&self, proc: Proc) -> bool {
        self.0.iter().any(|&(step, rank)| step == proc.step && rank.is_none_or(|rank| rank == proc.rank))
    }

    /// Makes the list canonical, given each step's size.
    pub fn resolve(&self, size_of: impl Fn(StepId) -> Option<u32>) -> Result<ProcSet, Failure> {
        let mut parts = Vec::new();
        for run in self.0.chunk_by(|a, b| a.0 == b.0) {
            let step = run[0].0;
            let size = size_of(step).ok_or(Failure::StepGone(step))?;
            let range = |&(_, rank): &(StepId, Option<Rank>)| match rank {
                None => Ok((0, size)),
                Some(rank) if rank.0 < size => Ok((rank.0, rank.0 + 1)),
                Some(rank) => Err(Failure::NoSuchRank(Proc { step, rank })),
            };
            parts.push((step, run.iter().map(range).collect::<Result<Vec<_>, _>>()?.into()));
        }
        Ok(parts.into())
    }
}
