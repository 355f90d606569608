use rand::{SeedableRng, rngs::SmallRng};
use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

/// Chance that depends on the seed, the time and the subject alone. An engine that gives the same outputs in
/// another order therefore meets the same delays and faults.
pub struct Dice {
    seed: u64,
    now: Duration,
    throws_now: HashMap<u64, u64>,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { seed, now: Duration::ZERO, throws_now: HashMap::new() }
    }

    pub fn throw(&mut self, now: Duration, subject: impl Hash) -> SmallRng {
        if std::mem::replace(&mut self.now, now) != now {
            self.throws_now.clear();
        }
        let mut hasher = DefaultHasher::new();
        (self.seed, now, subject).hash(&mut hasher);
        let throws = self.throws_now.entry(hasher.finish()).or_default();
        *throws += 1;
        SmallRng::seed_from_u64(hasher.finish() ^ *throws)
    }
}
