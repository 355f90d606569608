//! Follows waits from root to root, looking for a cycle. A host cannot tell a blocking call from a
//! non-blocking one, so a cycle is a likely deadlock and no proof.

use super::{
    Engine,
    survey::{FIRST_LOOK, NOTABLE_SILENCE},
};
use crate::step::{Failure, Peer, Signature, limits};
use crate::wire::{Message, MissingNode, RankState, Report, StallReport, Wait};
use std::{collections::BTreeMap, sync::Arc, time::Instant};

const MOST_PARKED: usize = 64;
const MOST_PATH_BYTES: usize = 256 << 10;

/// A root's part in the search, for one collective.
#[derive(Default)]
pub(super) struct Chase {
    /// Chases that came before this root knew whom it waits for.
    parked: Vec<(Vec<Wait>, u64)>,
    /// The last probe followed for each origin, so that paths do not multiply.
    followed: BTreeMap<(Peer, Signature), u64>,
    /// With this collective's place in it, and until when it holds. Each probe finds a lasting one again.
    cycle: Option<(Arc<[Wait]>, usize, Instant)>,
    waves: u32,
}

impl Chase {
    /// The cycle through this collective, if the stall still bear it out.
    pub fn cycle(&self, stall: &StallReport, now: Instant) -> Option<Arc<[Wait]>> {
        let (cycle, own, _) = self.cycle.as_ref().filter(|(.., until)| now <= *until)?;
        let (wait, next) = (&cycle[*own], &cycle[(own + 1) % cycle.len()].signature);
        let missing = stall.missing.iter().find(|missing| missing.peer == wait.peer)?;
        missing.waits_in.iter().any(|(signature, _)| signature == next).then(|| cycle.clone())
    }

    pub fn is_worth_waiting_for(&self, stall: &StallReport) -> bool {
        self.waves <= 1 && stall.missing.iter().any(|missing| !missing.waits_in.is_empty())
    }
}

impl Engine {
    pub(super) fn start_chase(&mut self, signature: &Signature, probe: u64) {
        let Some(vigil) = self.vigils.get_mut(signature) else { return };
        vigil.chase.waves += 1;
        for (path, probe) in std::mem::take(&mut vigil.chase.parked) {
            self.chase(path, probe, signature.clone());
        }
        self.extend_chase(&[], probe, signature);
    }

    pub(super) fn chase(&mut self, path: Vec<Wait>, probe: u64, signature: Signature) {
        // A path is copied for each branch, and a cycle for each member.
        let bytes: usize =
            path.iter().map(|wait| size_of::<Wait>() + wait.signature.weight() + wait.ranks.weight()).sum();
        if path.len() > limits::CYCLE_LENGTH || bytes > MOST_PATH_BYTES {
            return;
        }
        let Some(origin) = path.first().map(|wait| (wait.root, wait.signature.clone())) else { return };
        let Some(vigil) = self.vigil(&signature).filter(|vigil| vigil.tree.parent().is_none()) else {
            return;
        };
        if vigil.stall.is_none() {
            if vigil.chase.parked.len() < MOST_PARKED {
                vigil.chase.parked.push((path, probe));
            }
        } else if vigil.chase.followed.len() < limits::CYCLE_LENGTH
            && vigil.chase.followed.insert(origin.clone(), probe) != Some(probe)
        {
            if origin.1 == signature {
                self.announce_cycle(path.into())
            } else {
                self.extend_chase(&path, probe, &signature)
            }
        }
    }

    /// Only the least collective of a cycle gets to find it, so all name it alike.
    fn extend_chase(&mut self, path: &[Wait], probe: u64, signature: &Signature) {
        let Some((stall, _)) = self.vigils.get(signature).and_then(|vigil| vigil.stall.clone()) else {
            return;
        };
        // Behind a silent node, some may still wait in a round that is over for all others.
        let is_silent = |missing: &MissingNode| matches!(missing.state, RankState::Silent(time) if time >= NOTABLE_SILENCE);
        if stall.missing.iter().any(is_silent) {
            return;
        }
        let origin = path.first().map_or((self.me, signature), |wait| (wait.root, &wait.signature));
        for missing in stall.missing.iter().filter(|_| path.len() < limits::CYCLE_LENGTH) {
            for (next, root) in missing.waits_in.iter().filter(|(next, root)| (*root, next) >= origin) {
                let wait = Wait {
                    root: self.me,
                    signature: signature.clone(),
                    peer: missing.peer,
                    ranks: missing.ranks.clone(),
                };
                self.send(
                    *root,
                    Message::CycleProbe { path: [path, &[wait]].concat(), probe, next: next.clone() },
                );
            }
        }
    }

    fn announce_cycle(&mut self, cycle: Arc<[Wait]>) {
        let kind = &cycle[0].signature.kind;
        if let [first, second, ..] = &cycle[..]
            && kind.group().is_some()
            && cycle.iter().all(|wait| wait.signature.kind == *kind)
        {
            return self.refuse_split_group(&cycle, Failure::MembershipMismatch(first.peer, second.peer));
        }
        for wait in cycle.iter() {
            self.send(wait.root, Message::Cycle { signature: wait.signature.clone(), cycle: cycle.clone() });
        }
    }

    /// Nodes that wait for each other under one group name disagree about its members.
    fn refuse_split_group(&mut self, cycle: &[Wait], failure: Failure) {
        let text = self.world.collective_failed(&cycle[0].signature, &failure).text;
        self.say(Report::on(format!("{:?}", cycle[0].signature.kind), text));
        for wait in cycle {
            self.refuse(&wait.signature, &failure);
        }
    }

    pub(super) fn cycle_found(&mut self, signature: Signature, cycle: Arc<[Wait]>) {
        let until = self.now + self.look_interval() + 2 * FIRST_LOOK;
        let Some((vigil, own)) =
            self.vigils.get_mut(&signature).zip(cycle.iter().position(|wait| wait.signature == signature))
        else {
            return;
        };
        if vigil.chase.cycle.replace((cycle, own, until)).is_none() {
            self.nudged(signature, true);
        }
    }
}
