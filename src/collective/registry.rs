use super::{Phase, Round};
use crate::step::{Peer, Signature, limits};
use rustc_hash::FxHashMap;
use std::{collections::BTreeMap, time::Instant};

#[derive(Debug)]
struct Entry {
    round: Round,
    /// Its signature in `alarms`.
    alarm: Option<(Instant, u64)>,
    /// What it holds, if this node has not entered it.
    early_bytes: Option<u64>,
}

/// The open collectives of one node. An entry exists only while somebody waits in it.
///
/// A round is taken out to be changed, and put back; that keeps the indexes right.
#[derive(Debug, Default)]
pub struct Registry {
    entries: FxHashMap<Signature, Entry>,
    alarms: BTreeMap<(Instant, u64), Signature>,
    by_serial: FxHashMap<u64, Signature>,
    alarms_set: u64,
    early_rounds: usize,
    early_bytes: u64,
}

impl Registry {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, signature: &Signature) -> Option<&Round> {
        self.entries.get(signature).map(|entry| &entry.round)
    }

    /// In the order of their keys, so that runs repeat.
    pub fn rounds(&self) -> Vec<(&Signature, &Round)> {
        let mut rounds: Vec<_> =
            self.entries.iter().map(|(signature, entry)| (signature, &entry.round)).collect();
        rounds.sort_unstable_by_key(|(signature, _)| *signature);
        rounds
    }

    /// The collective whose arrival went up under `serial`, and has not been answered.
    pub fn sent_as(&self, serial: u64) -> Option<Signature> {
        self.by_serial.get(&serial).cloned()
    }

    pub fn awaits_verdict_from(&self, root: Peer) -> bool {
        self.by_serial.values().any(|signature| self.entries[signature].round.tree.root() == root)
    }

    /// Whether another early round, holding `bytes`, is within the limits.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.early_rounds < limits::EARLY_ROUNDS && self.early_bytes + bytes as u64 <= limits::EARLY_BYTES
    }

    pub fn take(&mut self, signature: &Signature) -> Option<Round> {
        let entry = self.entries.remove(signature)?;
        if let Some(alarm) = entry.alarm {
            self.alarms.remove(&alarm);
        }
        if let Phase::Sent { serial, .. } = entry.round.phase {
            self.by_serial.remove(&serial);
        }
        if let Some(bytes) = entry.early_bytes {
            self.early_rounds -= 1;
            self.early_bytes -= bytes;
        }
        Some(entry.round)
    }

    /// Keeps the round, unless it is idle, and arms the sweep for it.
    pub fn put(&mut self, signature: Signature, round: Round, alarm: Option<Instant>) {
        if round.is_idle() {
            return;
        }
        self.alarms_set += 1;
        let alarm = alarm.map(|at| (at, self.alarms_set));
        if let Some(alarm) = alarm {
            self.alarms.insert(alarm, signature.clone());
        }
        if let Phase::Sent { serial, .. } = round.phase {
            self.by_serial.insert(serial, signature.clone());
        }
        let early_bytes = round.calls.is_empty().then(|| (signature.weight() + round.weight()) as u64);
        if let Some(bytes) = early_bytes {
            self.early_rounds += 1;
            self.early_bytes += bytes;
        }
        self.entries.insert(signature, Entry { round, alarm, early_bytes });
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.alarms.first_key_value().map(|(alarm, _)| alarm.0)
    }

    /// The collectives whose alarms have passed.
    pub fn due(&self, now: Instant) -> Vec<Signature> {
        self.alarms.range(..=(now, u64::MAX)).map(|(_, signature)| signature.clone()).collect()
    }
}
