//! What this node knows of its own ranks.

use crate::engine::io::RankEvent;
use crate::step::{Loss, Proc, ProcSet, Rank, RankSet, StepId};
use crate::wire::RankState::{self, Connected, Exited, Finalized, NotConnected};
use std::{collections::BTreeMap, mem};

pub struct LocalRanks {
    step: StepId,
    states: BTreeMap<Rank, RankState>,
    /// How many ranks are in each state.
    counts: BTreeMap<RankState, usize>,
    pids: BTreeMap<Rank, i32>,
    /// A task may outlive its rank's connection.
    exited_tasks: usize,
}

impl LocalRanks {
    pub fn new(step: StepId, ranks: &[Rank]) -> Self {
        Self {
            step,
            counts: BTreeMap::from([(NotConnected, ranks.len())]),
            pids: BTreeMap::new(),
            exited_tasks: 0,
            states: ranks.iter().map(|&rank| (rank, NotConnected)).collect(),
        }
    }

    /// Returns the loss if the rank has just gone. Finalizing is not going: the task may start another program.
    pub(super) fn apply(&mut self, rank: Rank, event: RankEvent) -> Option<Loss> {
        let state = self.states.get_mut(&rank)?;
        self.exited_tasks += usize::from(matches!(event, RankEvent::Exited(_)));
        let next = match (*state, event) {
            (_, RankEvent::Forked { pid }) => {
                self.pids.insert(rank, pid);
                return None;
            }
            (Exited(_), _) | (_, RankEvent::Signalled(_)) => return None,
            (_, RankEvent::Connected) => Connected,
            (_, RankEvent::Finalized) => Finalized,
            (Connected, RankEvent::Disconnected) => Exited(Loss::Disconnected),
            (_, RankEvent::Disconnected) => return None,
            (Connected, RankEvent::Exited(exit)) => Exited(Loss::Unfinalized(exit)),
            (Finalized, RankEvent::Exited(exit)) => Exited(Loss::Finished(exit)),
            (_, RankEvent::Exited(exit)) => Exited(Loss::NeverConnected(exit)),
        };
        *self.counts.entry(mem::replace(state, next)).or_default() -= 1;
        *self.counts.entry(next).or_default() += 1;
        self.loss(rank)
    }

    pub fn states(&self) -> impl Iterator<Item = (Rank, RankState)> + '_ {
        self.states.iter().map(|(&rank, &state)| (rank, state))
    }

    pub fn in_state(&self, wanted: impl Fn(RankState) -> bool) -> RankSet {
        self.states().filter(|&(_, state)| wanted(state)).map(|(rank, _)| rank).collect()
    }

    pub fn loss(&self, rank: Rank) -> Option<Loss> {
        match self.states.get(&rank) {
            Some(Exited(loss)) => Some(*loss),
            _ => None,
        }
    }

    pub fn pid(&self, rank: Rank) -> Option<i32> {
        self.pids.get(&rank).copied()
    }

    /// Each with its process id.
    pub fn running_tasks(&self) -> Vec<(Rank, i32)> {
        self.pids
            .iter()
            .filter(|(rank, _)| self.loss(**rank).is_none())
            .map(|(&rank, &pid)| (rank, pid))
            .collect()
    }

    pub fn any_connected(&self) -> bool {
        self.any_in(Connected)
    }

    pub fn any_unconnected(&self) -> bool {
        self.any_in(NotConnected)
    }

    pub fn any_running(&self) -> bool {
        [NotConnected, Connected, Finalized].into_iter().any(|state| self.any_in(state))
    }

    fn any_in(&self, state: RankState) -> bool {
        self.counts.get(&state).is_some_and(|&count| count > 0)
    }

    pub fn all_tasks_have_exited(&self) -> bool {
        self.exited_tasks >= self.states.len()
    }

    pub fn first_gone(&self, set: &ProcSet) -> Option<(Proc, Loss)> {
        self.states().find_map(|(rank, state)| match (Proc { step: self.step, rank }, state) {
            (proc, Exited(loss)) if set.contains(proc) => Some((proc, loss)),
            _ => None,
        })
    }

    /// The set's local members by state, gravest first.
    pub fn by_state(&self, set: &ProcSet) -> Vec<(RankState, RankSet)> {
        let mut groups = BTreeMap::<RankState, Vec<Rank>>::new();
        for (rank, state) in self.states().filter(|&(rank, _)| set.contains(Proc { step: self.step, rank })) {
            groups.entry(state).or_default().push(rank);
        }
        groups.into_iter().map(|(state, ranks)| (state, ranks.into_iter().collect())).collect()
    }
}
