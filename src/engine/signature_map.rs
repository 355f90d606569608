use crate::step::{Budget, Signature, limits, size_in_bytes};
use std::{collections::BTreeMap, ops::Deref};

/// State for collectives that peers name, within the limits on early rounds.
pub struct SignatureMap<V> {
    entries: BTreeMap<Signature, V>,
    budget: Budget<{ limits::EARLY_BYTES }, { limits::EARLY_ROUNDS }>,
}

impl<V> Default for SignatureMap<V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), budget: Budget::default() }
    }
}

impl<V> Deref for SignatureMap<V> {
    type Target = BTreeMap<Signature, V>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<V> SignatureMap<V> {
    pub fn has_room_for(&self, signature: &Signature) -> bool {
        self.budget.has_room(size_in_bytes(signature))
    }

    pub fn get_mut(&mut self, signature: &Signature) -> Option<&mut V> {
        self.entries.get_mut(signature)
    }

    pub fn get_or_insert_with(&mut self, signature: &Signature, make: impl FnOnce() -> V) -> &mut V {
        self.entries.entry(signature.clone()).or_insert_with(|| {
            self.budget.add(size_in_bytes(signature));
            make()
        })
    }

    pub fn remove(&mut self, signature: &Signature) -> Option<V> {
        let value = self.entries.remove(signature)?;
        self.budget.remove(size_in_bytes(signature));
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::{Kind, ProcSet, StepId};

    #[test]
    fn large_signatures_fill_it_long_before_their_number_does() {
        let kind = Kind::Construct("g".repeat(16 << 20).into());
        let signature =
            |step| Signature { kind: kind.clone(), set: ProcSet::of(StepId(step), (0..1).into()) };
        let mut map = SignatureMap::default();
        while map.has_room_for(&signature(0)) {
            map.get_or_insert_with(&signature(map.len() as u32), || ());
        }
        assert_eq!(map.len() as u64, limits::EARLY_BYTES / (16 << 20) - 1);
        map.remove(&signature(0));
        assert!(map.has_room_for(&signature(0)));
    }
}
