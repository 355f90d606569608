use crate::engine::event::Held;
use crate::step::{Budget, StepId, limits, size_in_bytes};
use crate::wire::Message;
use std::collections::BTreeMap;

/// Requests and messages that wait for the descriptor of a step that they name.
#[derive(Default)]
pub struct HeldWork {
    by_step: BTreeMap<StepId, Vec<Held>>,
    budget: Budget<{ limits::EARLY_BYTES }, { limits::EARLY_ROUNDS }>,
}

/// A request is counted where the server's messages are admitted.
fn size(held: &Held) -> u64 {
    match held {
        Held::Message(_, message @ Message::Arrive { contribution, .. }) => {
            size_in_bytes(message) + contribution.data.len() as u64
        }
        Held::Message(_, message) => size_in_bytes(message),
        Held::Request(..) => 0,
    }
}

impl HeldWork {
    pub fn is_empty(&self) -> bool {
        self.by_step.is_empty()
    }

    pub fn awaits(&self, step: StepId) -> bool {
        self.by_step.contains_key(&step)
    }

    pub fn steps(&self) -> Vec<StepId> {
        self.by_step.keys().copied().collect()
    }

    /// Returns false if there is no room for it.
    pub fn push(&mut self, step: StepId, held: Held) -> bool {
        let has_room = self.budget.try_add(size(&held));
        if has_room {
            self.by_step.entry(step).or_default().push(held);
        }
        has_room
    }

    pub fn take(&mut self, step: StepId) -> Vec<Held> {
        let work = self.by_step.remove(&step).unwrap_or_default();
        for held in &work {
            self.budget.remove(size(held));
        }
        work
    }
}
