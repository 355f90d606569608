//! What this node knows of its own ranks.

use super::RankEvent;
use crate::step::{Loss, Proc, ProcSet, Rank, RankSet, StepId};
use crate::wire::RankState;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Started,
    Connected,
    /// Finalizing is not leaving: the task may start another program.
    Finalized,
    Gone(Loss),
}

pub struct Ranks {
    step: StepId,
    states: BTreeMap<Rank, State>,
    pids: BTreeMap<Rank, i32>,
}

impl Ranks {
    pub fn new(step: StepId, ranks: &[Rank]) -> Self {
        Self {
            step,
            pids: BTreeMap::new(),
            states: ranks.iter().map(|&rank| (rank, State::Started)).collect(),
        }
    }

    /// Returns the loss if the rank has just gone.
    pub fn apply(&mut self, rank: Rank, event: RankEvent) -> Option<Loss> {
        let state = self.states.get_mut(&rank)?;
        *state = match (*state, event) {
            (_, RankEvent::Forked { pid }) => {
                self.pids.insert(rank, pid);
                return None;
            }
            (State::Gone(_), _) | (_, RankEvent::Signalled(_)) => return None,
            (_, RankEvent::Connected) => State::Connected,
            (_, RankEvent::Finalized) => State::Finalized,
            (State::Connected, RankEvent::Disconnected) => State::Gone(Loss::Disconnected),
            (_, RankEvent::Disconnected) => return None,
            (State::Started, RankEvent::Exited(exit)) => State::Gone(Loss::NeverConnected(exit)),
            (State::Connected, RankEvent::Exited(exit)) => State::Gone(Loss::Unfinalized(exit)),
            (State::Finalized, RankEvent::Exited(exit)) => State::Gone(Loss::Finished(exit)),
        };
        self.loss(rank)
    }

    pub fn loss(&self, rank: Rank) -> Option<Loss> {
        match self.states.get(&rank) {
            Some(State::Gone(loss)) => Some(*loss),
            _ => None,
        }
    }

    pub fn pid(&self, rank: Rank) -> Option<i32> {
        self.pids.get(&rank).copied()
    }

    pub fn any_connected(&self) -> bool {
        self.states.values().any(|state| *state == State::Connected)
    }

    pub fn any_unconnected(&self) -> bool {
        self.states.values().any(|state| *state == State::Started)
    }

    pub fn any_running(&self) -> bool {
        self.states.values().any(|state| !matches!(state, State::Gone(_)))
    }

    pub fn first_gone(&self, set: &ProcSet) -> Option<(Proc, Loss)> {
        let gone =
            self.states.keys().filter_map(|&rank| Some((Proc { step: self.step, rank }, self.loss(rank)?)));
        gone.into_iter().find(|(proc, _)| set.contains(*proc))
    }

    /// The set's local members by state, gravest first.
    pub fn by_state(&self, set: &ProcSet) -> Vec<(RankState, RankSet)> {
        let mut groups = BTreeMap::<RankState, Vec<Rank>>::new();
        for (&rank, state) in
            self.states.iter().filter(|(rank, _)| set.contains(Proc { step: self.step, rank: **rank }))
        {
            let state = match state {
                State::Started => RankState::NotConnected,
                State::Connected => RankState::Connected,
                State::Finalized => RankState::Finalized,
                State::Gone(loss) => RankState::Exited(*loss),
            };
            groups.entry(state).or_default().push(rank);
        }
        groups.into_iter().map(|(state, ranks)| (state, ranks.into_iter().collect())).collect()
    }
}
