use std::{collections::BTreeMap, time::Duration};

/// The virtual clock, and what is to happen. Events of one instant keep their order.
pub struct Agenda<E> {
    now: Duration,
    added: u64,
    events: BTreeMap<(Duration, u64), Box<E>>,
}

impl<E> Agenda<E> {
    pub fn new() -> Self {
        Self { now: Duration::ZERO, added: 0, events: BTreeMap::new() }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn backlog(&self) -> usize {
        self.events.len()
    }

    pub fn at(&mut self, time: Duration, event: E) {
        self.added += 1;
        self.events.insert((time.max(self.now), self.added), Box::new(event));
    }

    pub fn after(&mut self, delay: Duration, event: E) {
        self.at(self.now + delay, event);
    }

    pub fn advance(&mut self) -> Option<E> {
        let ((time, _), event) = self.events.pop_first()?;
        self.now = time;
        Some(*event)
    }
}
