//! Follows waits from root to root, looking for a cycle. A host cannot tell a blocking call from a
//! non-blocking one, so a cycle is a likely deadlock and no proof.

use super::{
    Engine,
    survey::{FIRST_LOOK, NOTABLE_SILENCE},
};
use crate::step::{Failure, Key, Peer, limits};
use crate::wire::{Absence, Findings, Message, Presence, Report, Wait};
use std::{collections::BTreeMap, sync::Arc, time::Instant};

const MOST_PARKED: usize = 64;
const MOST_PATH_BYTES: usize = 256 << 10;

/// A root's part in the search, for one collective.
#[derive(Default)]
pub(super) struct Chase {
    /// Chases that came before this root knew whom it waits for.
    parked: Vec<(Vec<Wait>, u64)>,
    /// The last wave followed for each origin, so that paths do not multiply.
    followed: BTreeMap<(Peer, Key), u64>,
    /// With this collective's place in it, and until when it holds. Each wave finds a lasting one again.
    cycle: Option<(Arc<[Wait]>, usize, Instant)>,
    waves: u32,
}

impl Chase {
    /// The cycle through this collective, if the findings still bear it out.
    pub fn cycle(&self, findings: &Findings, now: Instant) -> Option<Arc<[Wait]>> {
        let (cycle, own, _) = self.cycle.as_ref().filter(|(.., until)| now <= *until)?;
        let (wait, next) = (&cycle[*own], &cycle[(own + 1) % cycle.len()].key);
        let absence = findings.absent.iter().find(|absence| absence.peer == wait.peer)?;
        absence.waits_in.iter().any(|(key, _)| key == next).then(|| cycle.clone())
    }

    pub fn is_worth_waiting_for(&self, findings: &Findings) -> bool {
        self.waves <= 1 && findings.absent.iter().any(|absence| !absence.waits_in.is_empty())
    }
}

impl Engine {
    pub(super) fn start_chase(&mut self, key: &Key, wave: u64) {
        let Some(vigil) = self.vigils.get_mut(key) else { return };
        vigil.chase.waves += 1;
        for (path, wave) in std::mem::take(&mut vigil.chase.parked) {
            self.chase(path, wave, key.clone());
        }
        self.extend_chase(&[], wave, key);
    }

    pub(super) fn chase(&mut self, path: Vec<Wait>, wave: u64, key: Key) {
        // A path is copied for each branch, and a cycle for each member.
        let bytes: usize =
            path.iter().map(|wait| size_of::<Wait>() + wait.key.weight() + wait.ranks.weight()).sum();
        if path.len() > limits::CYCLE_LENGTH || bytes > MOST_PATH_BYTES {
            return;
        }
        let Some(origin) = path.first().map(|wait| (wait.root, wait.key.clone())) else { return };
        let Some(vigil) = self.vigil(&key).filter(|vigil| vigil.team.parent().is_none()) else { return };
        if vigil.findings.is_none() {
            if vigil.chase.parked.len() < MOST_PARKED {
                vigil.chase.parked.push((path, wave));
            }
        } else if vigil.chase.followed.len() < limits::CYCLE_LENGTH
            && vigil.chase.followed.insert(origin.clone(), wave) != Some(wave)
        {
            if origin.1 == key {
                self.announce_cycle(path.into())
            } else {
                self.extend_chase(&path, wave, &key)
            }
        }
    }

    /// Only the least collective of a cycle gets to find it, so all name it alike.
    fn extend_chase(&mut self, path: &[Wait], wave: u64, key: &Key) {
        let Some((findings, _)) = self.vigils.get(key).and_then(|vigil| vigil.findings.clone()) else {
            return;
        };
        // Behind a silent node, some may still wait in a round that is over for all others.
        let is_silent =
            |absence: &Absence| matches!(absence.presence, Presence::Silent(time) if time >= NOTABLE_SILENCE);
        if findings.absent.iter().any(is_silent) {
            return;
        }
        let origin = path.first().map_or((self.me, key), |wait| (wait.root, &wait.key));
        for absence in findings.absent.iter().filter(|_| path.len() < limits::CYCLE_LENGTH) {
            for (next, root) in absence.waits_in.iter().filter(|(next, root)| (*root, next) >= origin) {
                let wait = Wait {
                    root: self.me,
                    key: key.clone(),
                    peer: absence.peer,
                    ranks: absence.ranks.clone(),
                };
                self.send(*root, Message::Chase { path: [path, &[wait]].concat(), wave, next: next.clone() });
            }
        }
    }

    fn announce_cycle(&mut self, cycle: Arc<[Wait]>) {
        let kind = &cycle[0].key.kind;
        if let [first, second, ..] = &cycle[..]
            && kind.group().is_some()
            && cycle.iter().all(|wait| wait.key.kind == *kind)
        {
            return self.refuse_split_group(&cycle, Failure::MembershipMismatch(first.peer, second.peer));
        }
        for wait in cycle.iter() {
            self.send(wait.root, Message::Cycle { key: wait.key.clone(), cycle: cycle.clone() });
        }
    }

    /// Nodes that wait for each other under one group name disagree about its members.
    fn refuse_split_group(&mut self, cycle: &[Wait], failure: Failure) {
        let text = self.world.collective_failed(&cycle[0].key, &failure).text;
        self.say(Report::on(format!("{:?}", cycle[0].key.kind), text));
        for wait in cycle {
            self.refuse(&wait.key, &failure);
        }
    }

    pub(super) fn cycle_found(&mut self, key: Key, cycle: Arc<[Wait]>) {
        let until = self.now + self.look_interval() + 2 * FIRST_LOOK;
        let Some((vigil, own)) = self.vigils.get_mut(&key).zip(cycle.iter().position(|wait| wait.key == key))
        else {
            return;
        };
        if vigil.chase.cycle.replace((cycle, own, until)).is_none() {
            self.nudged(key, true);
        }
    }
}
