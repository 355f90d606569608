use crate::step::{Loss, Proc, ProcSet};
use std::collections::BTreeMap;

/// The lost ranks that all nodes know of, in a step that goes on without them.
#[derive(Default)]
pub struct Losses(BTreeMap<Proc, Loss>);

impl Losses {
    pub fn iter(&self) -> impl Iterator<Item = (Proc, Loss)> + '_ {
        self.0.iter().map(|(&proc, &loss)| (proc, loss))
    }

    pub fn contains(&self, proc: Proc) -> bool {
        self.0.contains_key(&proc)
    }

    pub fn first_in(&self, set: &ProcSet) -> Option<(Proc, Loss)> {
        self.iter().find(|&(proc, _)| set.contains(proc))
    }

    pub(super) fn insert(&mut self, proc: Proc, loss: Loss) {
        self.0.insert(proc, loss);
    }
}
