use rustc_hash::FxHashMap;
use std::{collections::BTreeSet, hash::Hash, time::Instant};

/// At most one deadline for each name.
pub struct Timers<T> {
    queue: BTreeSet<(Instant, T)>,
    deadlines: FxHashMap<T, Instant>,
}

impl<T> Default for Timers<T> {
    fn default() -> Self {
        Self { queue: BTreeSet::new(), deadlines: FxHashMap::default() }
    }
}

impl<T: Clone + Ord + Hash> Timers<T> {
    pub fn set(&mut self, timer: T, at: Instant) {
        if self.deadlines.get(&timer) != Some(&at) {
            self.cancel(&timer);
            self.deadlines.insert(timer.clone(), at);
            self.queue.insert((at, timer));
        }
    }

    /// Sets the timer, unless it is due sooner already.
    pub fn set_by(&mut self, timer: T, at: Instant) {
        if self.deadlines.get(&timer).is_none_or(|&current| at < current) {
            self.set(timer, at);
        }
    }

    pub fn is_set(&self, timer: &T) -> bool {
        self.deadlines.contains_key(timer)
    }

    pub fn deadline(&self, timer: &T) -> Option<Instant> {
        self.deadlines.get(timer).copied()
    }

    pub fn cancel(&mut self, timer: &T) {
        if let Some((timer, at)) = self.deadlines.remove_entry(timer) {
            self.queue.remove(&(at, timer));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.queue.first().map(|first| first.0)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        self.next().filter(|&at| at <= now)?;
        let (_, timer) = self.queue.pop_first()?;
        self.deadlines.remove(&timer);
        Some(timer)
    }
}
