//! The step's published names, and a copy of those that the job's other steps have published for all.

use crate::step::{Budget, NodeId, Peer, Reservation, StepId, limits, size_in_bytes};
use crate::wire::{Client, Lookup, Name, NameId};
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Directory {
    names: BTreeMap<NameId, (Name, Reservation)>,
    by_key: BTreeSet<(Bytes, NameId)>,
    /// One for each step that has names here.
    budgets: BTreeMap<StepId, Budget<{ limits::NAME_BYTES }>>,
    /// Names whose removal reached this node before the name itself did.
    removed_before_arrival: BTreeSet<NameId>,
    /// Other steps' names that were used up by a read here. Their own head has yet to confirm the removal.
    read: BTreeSet<NameId>,
}

impl Directory {
    pub fn contains(&self, id: NameId) -> bool {
        self.names.contains_key(&id)
    }

    /// What other steps may see of this step's names.
    pub fn shared_by(&self, step: StepId) -> Vec<Name> {
        self.names
            .values()
            .map(|(name, _)| name)
            .filter(|name| name.id.0.step == step && name.range.crosses_steps())
            .cloned()
            .collect()
    }

    fn with_key(&self, key: &Bytes) -> impl Iterator<Item = &Name> {
        let least = NameId(Peer { step: StepId(0), node: NodeId(0) }, 0);
        let same_key = self.by_key.range((key.clone(), least)..).take_while(move |(other, _)| other == key);
        same_key.map(|(_, id)| &self.names[id].0)
    }

    pub fn has_key(&self, key: &Bytes) -> bool {
        self.with_key(key).next().is_some()
    }

    pub fn is_duplicate(&self, name: &Name) -> bool {
        self.with_key(&name.key).any(|other| {
            other.id != name.id && other.range == name.range && name.range.joins(&name.owner, &other.owner)
        })
    }

    /// For each key, the name with the narrowest range that both sides allow.
    pub fn find(&self, caller: &Client, lookup: &Lookup) -> Vec<Name> {
        let is_visible =
            |name: &&Name| name.range.joins(&name.owner, caller) && lookup.range.joins(&name.owner, caller);
        let narrowest = |key| self.with_key(key).filter(is_visible).min_by_key(|name| name.range as u8);
        lookup.keys.iter().filter_map(narrowest).cloned().collect()
    }

    /// Takes all of one step's new names, or none and returns false if there is no room for them.
    pub fn insert(&mut self, step: StepId, names: &[Name]) -> bool {
        let budget = self.budgets.entry(step).or_default();
        if !budget.has_room(names.iter().map(size_in_bytes).sum()) {
            return false;
        }
        for name in names {
            let is_over = self.removed_before_arrival.remove(&name.id) || self.read.contains(&name.id);
            if !is_over && !self.names.contains_key(&name.id) {
                self.by_key.insert((name.key.clone(), name.id));
                self.names.insert(name.id, (name.clone(), budget.reserve(size_in_bytes(name))));
            }
        }
        true
    }

    /// A name that has not come yet is kept from coming.
    pub fn remove(&mut self, id: NameId) -> Option<Name> {
        let name = self.take(id);
        if name.is_none() && !self.read.remove(&id) {
            // Most of these are repeated removals, whose names never come.
            if self.removed_before_arrival.len() >= limits::EARLY_ROUNDS {
                self.removed_before_arrival.pop_first();
            }
            self.removed_before_arrival.insert(id);
        }
        name
    }

    pub fn mark_copy_read(&mut self, id: NameId) {
        self.take(id);
        self.read.insert(id);
    }

    pub fn drop_step(&mut self, step: StepId) {
        for id in self.names.keys().filter(|id| id.0.step == step).copied().collect::<Vec<_>>() {
            self.take(id);
        }
        self.budgets.remove(&step);
        self.read.retain(|id| id.0.step != step);
        self.removed_before_arrival.retain(|id| id.0.step != step);
    }

    fn take(&mut self, id: NameId) -> Option<Name> {
        let (name, _) = self.names.remove(&id)?;
        self.by_key.remove(&(name.key.clone(), id));
        Some(name)
    }
}
