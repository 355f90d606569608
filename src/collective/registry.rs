use super::round::{Phase, Round};
use crate::step::{Peer, Signature};
use rustc_hash::FxHashMap;

/// The open collectives of one node. An entry exists only while somebody waits in it.
///
/// A round is taken out to be changed, and put back; that keeps the index right.
#[derive(Debug, Default)]
pub struct Registry {
    rounds: FxHashMap<Signature, Round>,
    /// The rounds whose arrival has gone up, by its serial.
    sent: FxHashMap<u64, Signature>,
}

impl Registry {
    pub fn is_empty(&self) -> bool {
        self.rounds.is_empty()
    }

    pub fn get(&self, signature: &Signature) -> Option<&Round> {
        self.rounds.get(signature)
    }

    /// Whether this node's own members wait in the collective.
    pub fn has_entered(&self, signature: &Signature) -> bool {
        self.get(signature).is_some_and(|round| !round.calls.is_empty())
    }

    pub fn is_gathering(&self, signature: &Signature) -> bool {
        self.get(signature).is_some_and(|round| round.phase == Phase::Gathering)
    }

    /// They are sorted, so that runs repeat.
    pub fn select(&self, is_wanted: impl Fn(&Signature, &Round) -> bool) -> Vec<Signature> {
        let wanted = self.rounds.iter().filter(|(signature, round)| is_wanted(signature, round));
        let mut signatures: Vec<_> = wanted.map(|(signature, _)| signature.clone()).collect();
        signatures.sort_unstable();
        signatures
    }

    pub fn awaits_release_from(&self, root: Peer) -> bool {
        self.sent.values().any(|signature| self.rounds[signature].tree.root() == root)
    }

    pub fn take(&mut self, signature: &Signature) -> Option<Round> {
        let round = self.rounds.remove(signature)?;
        if let Phase::Sent { serial, .. } = round.phase {
            self.sent.remove(&serial);
        }
        Some(round)
    }

    /// Takes the round whose arrival went up to this parent under this serial.
    pub fn take_sent(&mut self, parent: Peer, serial: u64) -> Option<(Signature, Round)> {
        let is_parents = |signature: &&Signature| self.rounds[signature].tree.parent() == Some(parent);
        let signature = self.sent.get(&serial).filter(is_parents)?.clone();
        self.take(&signature).map(|round| (signature, round))
    }

    /// Keeps the round, unless it is idle.
    pub fn put(&mut self, signature: Signature, round: Round) {
        if round.is_idle() {
            return;
        }
        if let Phase::Sent { serial, .. } = round.phase {
            self.sent.insert(serial, signature.clone());
        }
        self.rounds.insert(signature, round);
    }
}
