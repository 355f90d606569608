//! Follows waits from root to root, looking for a cycle. A host cannot tell a blocking call from a
//! non-blocking one, so a cycle is a likely deadlock and no proof.

use crate::durations::{NOTABLE_SILENCE, STALL_DELAY};
use crate::engine::{context::Context, event::Event};
use crate::step::{Failure, Peer, Signature, limits, size_in_bytes};
use crate::wire::{Message, Report, StallReport, Wait};
use std::{collections::BTreeMap, mem, sync::Arc, time::Instant};

const MOST_EARLY_PROBES: usize = 64;
/// A path is copied for each branch, and a cycle for each member.
const MOST_PATH_BYTES: u64 = 256 << 10;

struct FoundCycle {
    waits: Arc<[Wait]>,
    /// Where this root's collective is in it.
    own: usize,
    /// A cycle that lasts is found again before then.
    until: Instant,
}

/// A root's part in the search, for one stalled collective.
#[derive(Default)]
pub struct CycleSearch {
    /// Cycle probes that came before this root knew whom it waits for.
    early: Vec<(Vec<Wait>, u64)>,
    /// The last probe that was followed for each collective that starts them, so that paths do not multiply.
    followed: BTreeMap<(Peer, Signature), u64>,
    found: Option<FoundCycle>,
    searches: u32,
}

impl CycleSearch {
    /// The cycle through this collective, if the latest stall report still bears it out.
    pub fn current(&self, stall: &StallReport, now: Instant) -> Option<Arc<[Wait]>> {
        let FoundCycle { waits, own, .. } = self.found.as_ref().filter(|cycle| now <= cycle.until)?;
        let (wait, next) = (&waits[*own], &waits[(own + 1) % waits.len()].signature);
        let missing = stall.missing.iter().find(|missing| missing.peer == wait.peer)?;
        missing.waits_in.iter().any(|(signature, _)| signature == next).then(|| waits.clone())
    }

    /// Whether the first search is still under way, and may find one.
    pub fn may_yet_find(&self, stall: &StallReport) -> bool {
        self.searches <= 1 && stall.missing.iter().any(|missing| !missing.waits_in.is_empty())
    }

    /// Called with each new stall report.
    pub fn start(&mut self, cx: &mut Context, signature: &Signature, stall: &StallReport, probe: u64) {
        self.searches += 1;
        for (path, probe) in mem::take(&mut self.early) {
            self.follow(cx, signature, Some(stall), path, probe);
        }
        extend(cx, signature, stall, &[], probe);
    }

    /// The collectives on `path` wait for this one.
    pub fn follow(
        &mut self,
        cx: &mut Context,
        signature: &Signature,
        stall: Option<&StallReport>,
        path: Vec<Wait>,
        probe: u64,
    ) {
        let is_within_limits = path.len() <= limits::CYCLE_LENGTH && size_in_bytes(&path) <= MOST_PATH_BYTES;
        let Some(first) = path.first().filter(|_| is_within_limits) else { return };
        let Some(stall) = stall else {
            if self.early.len() < MOST_EARLY_PROBES {
                self.early.push((path, probe));
            }
            return;
        };
        // The last node on the path waits in this collective, so a report that misses it is outdated.
        let is_outdated =
            stall.missing.iter().any(|missing| path.last().is_some_and(|wait| wait.peer == missing.peer));
        if is_outdated
            || self.followed.len() >= limits::CYCLE_LENGTH
            || self.followed.insert((first.root, first.signature.clone()), probe) == Some(probe)
        {
            return;
        }
        if first.signature == *signature {
            announce(cx, path.into());
        } else {
            extend(cx, signature, stall, &path, probe);
        }
    }

    /// Returns whether it is the first one through this collective.
    pub fn record(&mut self, cx: &Context, signature: &Signature, waits: Arc<[Wait]>) -> bool {
        let Some(own) = waits.iter().position(|wait| wait.signature == *signature) else { return false };
        let until = cx.next_check() + 2 * STALL_DELAY;
        self.found.replace(FoundCycle { waits, own, until }).is_none()
    }
}

/// Sends the path on to the collectives in which the missing ranks wait. It goes only to those that sort after
/// its first, so one collective of a cycle finds it, and all name it alike.
fn extend(cx: &mut Context, signature: &Signature, stall: &StallReport, path: &[Wait], probe: u64) {
    // Behind a silent node, some may still wait in a round that is over for all others.
    let any_silent = stall.missing.iter().any(|missing| missing.is_silent_for(NOTABLE_SILENCE));
    if any_silent || path.len() >= limits::CYCLE_LENGTH {
        return;
    }
    let first = path.first().map_or((cx.me, signature), |wait| (wait.root, &wait.signature));
    for missing in &stall.missing {
        for (next, root) in missing.waits_in.iter().filter(|(next, root)| (*root, next) >= first) {
            let wait = Wait {
                root: cx.me,
                signature: signature.clone(),
                peer: missing.peer,
                ranks: missing.ranks.clone(),
            };
            cx.send(*root, Message::CycleProbe { path: [path, &[wait]].concat(), probe, next: next.clone() });
        }
    }
}

fn announce(cx: &mut Context, cycle: Arc<[Wait]>) {
    let kind = &cycle[0].signature.kind;
    // Nodes that wait for each other under one group's name disagree about its members.
    if let [first, second, ..] = &cycle[..]
        && kind.group().is_some()
        && cycle.iter().all(|wait| wait.signature.kind == *kind)
    {
        let failure = Failure::MembershipMismatch(first.peer, second.peer);
        cx.report(Report::on(
            format!("{kind:?}"),
            cx.words().collective_failed(&first.signature, &failure).text,
        ));
        for wait in cycle.iter() {
            cx.emit(Event::RoundRefused(wait.signature.clone(), failure.clone()));
        }
        return;
    }
    for wait in cycle.iter() {
        cx.send(wait.root, Message::Cycle { signature: wait.signature.clone(), cycle: cycle.clone() });
    }
}
