//! Finds out whom a waiting collective waits for.
//!
//! A node that has waited a second nudges the root. The root sends a probe of questions down to late
//! children only, and judges the answers. A probe belongs to one round, and counts only arrivals that
//! have not gone up, so a message that outlives its round can never blame a rank that has rightly left.

use super::{Engine, Timer};
use crate::collective::{Phase, TreeView};
use crate::step::{Failure, Peer, Proc, Signature, limits};
use crate::wire::{Broadcast, Message, MissingNode, RankState, Report, StallReport, Wait};
use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) const FIRST_LOOK: Duration = Duration::from_secs(1);
/// The root's wait for a probe's answers. Each level leaves a quarter of its time for the way back.
const WAVE_BUDGET: Duration = Duration::from_millis(600);
const LEAST_TIME_BETWEEN_WAVES: Duration = Duration::from_millis(200);
/// A busy node may miss a probe without being worth a report.
pub(super) const NOTABLE_SILENCE: Duration = Duration::from_secs(2);
const MOST_WAITS_OF_A_NODE: usize = 8;

pub(super) type Vigils = super::key_map::KeyMap<Vigil>;

struct Wave {
    number: u64,
    awaited: BTreeSet<Peer>,
    stall: StallReport,
}

/// This node's part in watching one slow round.
pub(super) struct Vigil {
    pub tree: Arc<TreeView>,
    probe: Option<Wave>,
    interval: Duration,
    /// When this node last started a probe, or nudged its parent.
    last_acted: Option<Instant>,
    /// Until then the root cares about exits here.
    asked_until: Option<Instant>,
    /// The rest is the root's: the last probe's stall, and when they were complete.
    pub stall: Option<(StallReport, Instant)>,
    pub chase: super::deadlock::Chase,
    stall_said: bool,
    timeout_said: bool,
}

impl Engine {
    /// `None` if the signature is not one that this node can be a member of.
    pub(super) fn vigil(&mut self, signature: &Signature) -> Option<&mut Vigil> {
        if !self.vigils.contains_key(signature) && self.vigils.has_room_for(signature) {
            let tree = self.world.tree(&signature.set).ok()?;
            self.start_vigil(signature, &tree);
        }
        self.vigils.get_mut(signature)
    }

    pub(super) fn start_vigil(&mut self, signature: &Signature, tree: &Arc<TreeView>) {
        let vigil = self.vigils.get_or_insert_with(signature, || Vigil {
            tree: tree.clone(),
            probe: None,
            interval: FIRST_LOOK,
            last_acted: None,
            asked_until: None,
            stall: None,
            chase: Default::default(),
            stall_said: false,
            timeout_said: false,
        });
        if tree.parent().is_some() || vigil.last_acted.is_none() {
            self.timers.set(Timer::Vigil(signature.clone()), self.now);
        }
    }

    pub(super) fn drop_vigil(&mut self, signature: &Signature) {
        if let Some(vigil) = self.vigils.remove(signature) {
            self.timers.cancel(&Timer::Vigil(signature.clone()));
            self.timers.cancel(&Timer::Wave(signature.clone()));
            if let Some((parent, probe)) = vigil.tree.parent().zip(vigil.probe) {
                self.blame_nobody(parent, signature.clone(), probe.number);
            }
        }
    }

    /// Answers a probe without stall, since silence would be taken for this node's fault.
    pub(super) fn blame_nobody(&mut self, asker: Peer, signature: Signature, probe: u64) {
        self.send(asker, Message::StallReply { signature, probe, stall: StallReport::default() });
    }

    pub(super) fn vigil_timer(&mut self, signature: Signature) {
        let (now, interval) = (self.now, self.look_interval());
        let Some(vigil) = self.vigils.get_mut(&signature) else { return };
        let Some(parent) = vigil.tree.parent() else {
            if vigil.probe.is_none() {
                vigil.last_acted = Some(now);
                let number = self.next_number();
                self.open_probe(signature, number, WAVE_BUDGET);
            }
            return;
        };
        let still_asked = vigil.asked_until.filter(|&until| now < until);
        match self.registry.get(&signature).filter(|round| round.watched).map(|round| round.phase) {
            Some(phase) => {
                self.timers.set(Timer::Vigil(signature.clone()), now + interval);
                match phase {
                    Phase::Gathering => self.nudged(signature, false),
                    Phase::Sent { .. } => self.mind(parent, &signature),
                }
            }
            None => match still_asked {
                Some(until) => self.timers.set(Timer::Vigil(signature), until),
                None => self.drop_vigil(&signature),
            },
        }
    }

    pub(super) fn nudged(&mut self, signature: Signature, news: bool) {
        self.share_loss(&signature);
        let now = self.now;
        let Some(vigil) = self.vigil(&signature) else { return };
        let earliest = vigil.last_acted.map_or(now, |last| now.max(last + LEAST_TIME_BETWEEN_WAVES));
        match vigil.tree.parent() {
            Some(parent) if news || earliest == now => {
                vigil.last_acted = Some(now);
                self.send(parent, Message::StallNotice { signature: signature.clone(), news });
                self.mind(parent, &signature);
            }
            // A probe that is under way may have passed the news by.
            None if news && vigil.probe.is_some() => vigil.interval = LEAST_TIME_BETWEEN_WAVES,
            None if news => self.timers.set_by(Timer::Vigil(signature), earliest),
            _ => {}
        }
    }

    pub(super) fn tell_vigils_of_exit(&mut self, proc: Proc) {
        for signature in
            self.vigils.keys().filter(|signature| signature.set.contains(proc)).cloned().collect::<Vec<_>>()
        {
            self.nudged(signature, true);
        }
    }

    pub(super) fn asked(&mut self, from: Peer, signature: Signature, probe: u64, budget: Duration) {
        self.share_loss(&signature);
        let until = self.now + self.look_interval() * 2 + FIRST_LOOK;
        match self.vigil(&signature).filter(|vigil| vigil.tree.parent() == Some(from)) {
            Some(vigil) => {
                vigil.asked_until = Some(until);
                self.open_probe(signature, probe, budget.min(WAVE_BUDGET));
            }
            None => {
                if let Err(failure @ Failure::StepGone(_)) = self.world.tree(&signature.set) {
                    self.send(from, Message::Broadcast(Broadcast::Refused(signature.clone(), failure)));
                }
                self.blame_nobody(from, signature, probe)
            }
        }
    }

    fn open_probe(&mut self, signature: Signature, number: u64, budget: Duration) {
        // No arrival has gone up, so the round cannot have been committed, and now it never can be.
        let is_gathering = self.registry.get(&signature).is_some_and(|round| round.phase == Phase::Gathering);
        if let Some(failure) = self.known_loss(&signature.set).filter(|_| is_gathering && !self.is_doomed()) {
            let asker = self.vigils[&signature].tree.parent();
            self.break_round(&signature, &failure);
            if let Some(asker) = asker {
                self.blame_nobody(asker, signature, number);
            }
            return;
        }
        let tree = self.vigils[&signature].tree.clone();
        let mut stall = StallReport::default();
        let (entered, awaited): (bool, BTreeSet<_>) = match self.registry.get(&signature) {
            Some(round) if round.phase != Phase::Gathering => (true, BTreeSet::new()),
            Some(round) => {
                stall.waited = round.waited(self.now);
                (!round.calls.is_empty(), round.late_children().collect())
            }
            None => (false, tree.children().collect()),
        };
        // A loss that the root has yet to hear of may have released this node's ranks.
        if !entered && self.known_loss(&signature.set).is_none() {
            stall.missing.extend(self.own_missing(&signature));
        }
        for &child in &awaited {
            self.liveness.expect(child, self.now);
            self.send(
                child,
                Message::StallProbe { signature: signature.clone(), probe: number, budget: budget * 3 / 4 },
            );
        }
        let deadline = if awaited.is_empty() { self.now } else { self.now + budget };
        self.vigils.get_mut(&signature).expect("looked up above").probe =
            Some(Wave { number, awaited, stall });
        self.timers.set(Timer::Wave(signature), deadline);
    }

    fn own_missing(&self, signature: &Signature) -> Option<MissingNode> {
        let (state, ranks) = self.ranks.by_state(&signature.set).into_iter().next()?;
        // The ranks may well have called, and the server's watchdog speaks for it.
        if self.server_is_behind() && !matches!(state, RankState::Exited(_)) {
            return None;
        }
        let holds_them = |other: &Signature| {
            ranks.iter().all(|rank| other.set.contains(Proc { step: self.me.step, rank }))
        };
        let rounds = self.registry.rounds().into_iter();
        let entered = rounds.filter(|(other, round)| !round.calls.is_empty() && holds_them(other));
        let waits_in = entered
            .map(|(other, round)| (other.clone(), round.tree.root()))
            .take(MOST_WAITS_OF_A_NODE)
            .collect();
        Some(MissingNode { peer: self.me, ranks, state, waits_in })
    }

    pub(super) fn found(&mut self, from: Peer, signature: Signature, number: u64, below: StallReport) {
        let Some(probe) = self.vigils.get_mut(&signature).and_then(|vigil| vigil.probe.as_mut()) else {
            return;
        };
        if probe.number != number || !probe.awaited.remove(&from) {
            return;
        }
        probe.stall.waited = probe.stall.waited.max(below.waited);
        probe.stall.unlisted = probe.stall.unlisted.saturating_add(below.unlisted);
        for mut missing in below.missing.into_iter().take(limits::REPORTED_NODES) {
            missing.waits_in.truncate(MOST_WAITS_OF_A_NODE);
            probe.stall.missing.push(missing);
        }
        if probe.awaited.is_empty() {
            self.close_probe(signature);
        }
    }

    pub(super) fn close_probe(&mut self, signature: Signature) {
        self.timers.cancel(&Timer::Wave(signature.clone()));
        let Some(vigil) = self.vigils.get_mut(&signature) else { return };
        let Some(Wave { number, awaited, mut stall }) = vigil.probe.take() else { return };
        let parent = vigil.tree.parent();
        stall.missing.extend(awaited.into_iter().map(|child| self.silent_missing(child, &signature)));
        stall.missing.sort_by_key(|missing| (missing.state, missing.peer));
        let beyond = stall.missing.len().saturating_sub(limits::REPORTED_NODES);
        stall.unlisted = stall.unlisted.saturating_add(beyond as u32);
        stall.missing.truncate(limits::REPORTED_NODES);
        match parent {
            Some(parent) => self.send(parent, Message::StallReply { signature, probe: number, stall }),
            None => self.judge(signature, number, stall),
        }
    }

    fn judge(&mut self, signature: Signature, probe: u64, stall: StallReport) {
        let Some(waited) = stall.waited else { return self.drop_vigil(&signature) };
        let (now, timeout, longest) = (self.now, self.settings.timeout, self.look_interval());
        let vigil = self.vigils.get_mut(&signature).expect("a probe has a vigil");
        vigil.stall = Some((stall.clone(), now));
        let thresholds =
            self.settings.stall_report.into_iter().chain([timeout]).filter_map(|at| at.checked_sub(waited));
        let pause =
            thresholds.filter(|pause| !pause.is_zero()).fold(vigil.interval.min(longest), Duration::min);
        vigil.interval = (vigil.interval * 2).min(longest);
        self.timers.set(Timer::Vigil(signature.clone()), now + pause);

        // A known loss fails the round as its notice spreads. Ranks that it has released are not to blame.
        if self.known_loss(&signature.set).is_none()
            && let Some(MissingNode { peer, ranks, state: RankState::Exited(loss), .. }) =
                stall.missing.first()
            && let Some(rank) = ranks.first()
        {
            return self.lose(Failure::RankLost(Proc { step: peer.step, rank }, *loss), Some(&signature));
        }
        self.start_chase(&signature, probe);
        if !stall.missing.is_empty() {
            self.report_wait(&signature, &stall, waited);
        }
    }

    fn report_wait(&mut self, signature: &Signature, stall: &StallReport, waited: Duration) {
        let timeout = self.settings.timeout;
        let Some(vigil) = self.vigils.get_mut(signature) else { return };
        let cycle = vigil.chase.cycle(stall, self.now);
        let cycle: Option<&[Wait]> = cycle.as_deref();
        let worse_than_slow = |patience: Duration| {
            stall.missing.iter().find(|missing| match missing.state {
                RankState::Connected | RankState::Finalized => false,
                RankState::Silent(silence) => silence >= patience,
                _ => true,
            })
        };
        let bounded =
            self.settings.timeout_from_job && !(self.settings.recover && stall.missing.iter().any(is_silent));
        if waited >= timeout && (bounded || worse_than_slow(timeout).is_some()) {
            // The first look at a round cannot know of a cycle yet, and the line should name one.
            if cycle.is_some() || !vigil.chase.is_worth_waiting_for(stall) {
                self.time_out(signature, stall, cycle);
            }
            return;
        }
        let culprit = worse_than_slow(NOTABLE_SILENCE);
        let stalled = self.settings.stall_report.is_some_and(|stall| waited >= stall)
            && (cycle.is_some() || culprit.is_some());
        if (stalled && !vigil.stall_said) || (waited >= timeout && !vigil.timeout_said) {
            (vigil.stall_said, vigil.timeout_said) = (true, waited >= timeout);
            let text = self.world.stalled(signature, stall, cycle);
            let topic = match (cycle, culprit) {
                (Some(cycle), _) => self.world.cycle(cycle),
                (_, Some(missing)) if is_silent(missing) || missing.state == RankState::NotStarted => {
                    self.silence_topic(missing.peer)
                }
                _ => text.clone(),
            };
            self.say(Report::on(topic, text));
        }
    }
}

fn is_silent(missing: &MissingNode) -> bool {
    matches!(missing.state, RankState::Silent(_))
}
