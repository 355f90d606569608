//! This node's answer to `fenceline status`.

use super::{Engine, survey::Vigil};
use crate::step::{Key, Peer, RankSet};
use crate::wire::{Awaited, Findings, NodeStatus, Presence, WaitStatus};
use std::time::Instant;

impl Engine {
    pub fn status(&self, now: Instant) -> NodeStatus {
        let ranks = self.ranks.by_presence(self.world.everyone());
        NodeStatus {
            node: self.world.node(self.me),
            ranks: ranks.iter().map(|(presence, ranks)| self.awaited(self.me, ranks, *presence)).collect(),
            waits: self.vigils.iter().filter_map(|(key, vigil)| self.wait_status(key, vigil, now)).collect(),
        }
    }

    fn wait_status(&self, key: &Key, vigil: &Vigil, now: Instant) -> Option<WaitStatus> {
        let (findings, found_at) = match vigil.team.parent() {
            None => vigil.findings.clone()?,
            Some(parent) if self.liveness.silence(parent, now) > super::survey::FIRST_LOOK => {
                let waited = self.registry.get(key)?.waited(now);
                (Findings { waited, absent: vec![self.silent_absence(parent, key)], unlisted: 0 }, now)
            }
            Some(_) => return None,
        };
        Some(WaitStatus {
            collective: self.world.collective(key),
            waited: findings.waited?.saturating_add(now - found_at),
            waiting_for: findings
                .absent
                .iter()
                .map(|absent| self.awaited(absent.peer, &absent.ranks, absent.presence))
                .collect(),
            unlisted_nodes: findings.unlisted,
            likely_deadlock: vigil.chase.cycle(&findings, now).map(|cycle| self.world.cycle(&cycle)),
        })
    }

    fn awaited(&self, peer: Peer, ranks: &RankSet, presence: Presence) -> Awaited {
        Awaited { node: self.world.node(peer), ranks: ranks.to_string(), state: presence.to_string() }
    }
}
