//! This node's answer to `fenceline status`.

use super::{Engine, survey::Vigil};
use crate::step::{Peer, RankSet, Signature};
use crate::wire::{Awaited, NodeStatus, RankState, StallReport, WaitStatus};
use std::time::Instant;

impl Engine {
    pub fn status(&self, now: Instant) -> NodeStatus {
        let ranks = self.ranks.by_state(self.world.everyone());
        NodeStatus {
            node: self.world.node(self.me),
            ranks: ranks.iter().map(|(state, ranks)| self.awaited(self.me, ranks, *state)).collect(),
            waits: self
                .vigils
                .iter()
                .filter_map(|(signature, vigil)| self.wait_status(signature, vigil, now))
                .collect(),
        }
    }

    fn wait_status(&self, signature: &Signature, vigil: &Vigil, now: Instant) -> Option<WaitStatus> {
        let (stall, found_at) = match vigil.tree.parent() {
            None => vigil.stall.clone()?,
            Some(parent) if self.liveness.silence(parent, now) > super::survey::FIRST_LOOK => {
                let waited = self.registry.get(signature)?.waited(now);
                (
                    StallReport {
                        waited,
                        missing: vec![self.silent_missing(parent, signature)],
                        unlisted: 0,
                    },
                    now,
                )
            }
            Some(_) => return None,
        };
        Some(WaitStatus {
            collective: self.world.collective(signature),
            waited: stall.waited?.saturating_add(now - found_at),
            waiting_for: stall
                .missing
                .iter()
                .map(|missing| self.awaited(missing.peer, &missing.ranks, missing.state))
                .collect(),
            unlisted_nodes: stall.unlisted,
            likely_deadlock: vigil.chase.cycle(&stall, now).map(|cycle| self.world.cycle(&cycle)),
        })
    }

    fn awaited(&self, peer: Peer, ranks: &RankSet, state: RankState) -> Awaited {
        Awaited { node: self.world.node(peer), ranks: ranks.to_string(), state: state.to_string() }
    }
}
