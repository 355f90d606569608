use crate::step::{Signature, limits};
use std::{collections::BTreeMap, ops::Deref};

/// State for collectives that peers name, within the limits on early rounds.
pub(super) struct KeyMap<V> {
    entries: BTreeMap<Signature, V>,
    key_bytes: u64,
}

impl<V> Default for KeyMap<V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), key_bytes: 0 }
    }
}

impl<V> Deref for KeyMap<V> {
    type Target = BTreeMap<Signature, V>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<V> KeyMap<V> {
    pub fn has_room_for(&self, key: &Signature) -> bool {
        self.len() < limits::EARLY_ROUNDS && self.key_bytes + key.weight() as u64 <= limits::EARLY_BYTES
    }

    pub fn get_mut(&mut self, key: &Signature) -> Option<&mut V> {
        self.entries.get_mut(key)
    }

    pub fn get_or_insert_with(&mut self, key: &Signature, make: impl FnOnce() -> V) -> &mut V {
        self.entries.entry(key.clone()).or_insert_with(|| {
            self.key_bytes += key.weight() as u64;
            make()
        })
    }

    pub fn remove(&mut self, key: &Signature) -> Option<V> {
        let (key, value) = self.entries.remove_entry(key)?;
        self.key_bytes -= key.weight() as u64;
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::{Kind, ProcSet, StepId};

    #[test]
    fn large_keys_fill_it_long_before_their_number_does() {
        let kind = Kind::Construct("g".repeat(16 << 20).into());
        let key = |step| Signature { kind: kind.clone(), set: ProcSet::of(StepId(step), (0..1).into()) };
        let mut map = KeyMap::default();
        while map.has_room_for(&key(0)) {
            map.get_or_insert_with(&key(map.len() as u32), || ());
        }
        assert_eq!(map.len() as u64, limits::EARLY_BYTES / (16 << 20) - 1);
        map.remove(&key(0));
        assert!(map.has_room_for(&key(0)));
    }
}
