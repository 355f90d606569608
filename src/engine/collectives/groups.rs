//! The live groups that this node leads, and their context ids.
//!
//! A set always has the same root, and an id holds its root's step and node, so ids differ across the whole job
//! without any exchange, and overlapping constructions cannot hold each other up.

use crate::step::{Failure, Kind, Peer, ProcSet, Signature};
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

const NUMBER_BITS: u32 = 30;
const NODE_BITS: u32 = 17;
const STEP_BITS: u32 = 16;

#[derive(Default)]
pub struct Groups {
    live: HashMap<(Arc<str>, ProcSet), u64>,
    numbers_in_use: HashSet<u64>,
    last_number: u64,
}

impl Groups {
    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// The root's part in a group's construction or destruction. Returns a new group's context id.
    pub fn decide(&mut self, signature: &Signature, root: Peer, most: usize) -> Result<Option<u64>, Failure> {
        let (Kind::Construct(name) | Kind::Destruct(name)) = &signature.kind else { return Ok(None) };
        let group = (name.clone(), signature.set.clone());
        if let Some(number) = self.live.remove(&group) {
            self.numbers_in_use.remove(&number);
        }
        match signature.kind {
            // libpmix makes some groups without its host: those of `PMIx_Group_invite`, and in version 4 those within
            // one node. It knows them all, and itself refuses to destruct one that does not exist.
            Kind::Destruct(_) => return Ok(None),
            _ if self.live.len() >= most => return Err(Failure::OutOfContextIds(root)),
            _ => {}
        }
        // Open MPI destructs a group at once and goes on using its id, so a number is reused as late as possible.
        loop {
            self.last_number = self.last_number % ((1 << NUMBER_BITS) - 1) + 1;
            if self.numbers_in_use.insert(self.last_number) {
                break;
            }
        }
        self.live.insert(group, self.last_number);
        let low = |number: u32, bits: u32| u64::from(number) & ((1 << bits) - 1);
        Ok(Some(
            (low(root.step.0, STEP_BITS) << NODE_BITS | low(root.node.0, NODE_BITS)) << NUMBER_BITS
                | self.last_number,
        ))
    }
}
