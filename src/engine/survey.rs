//! Finds out whom a waiting collective waits for.
//!
//! A node that has waited a second nudges the root. The root sends a wave of questions down to late
//! children only, and judges the answers. A wave belongs to one round, and counts only arrivals that
//! have not gone up, so a message that outlives its round can never blame a rank that has rightly left.

use super::{Engine, Timer};
use crate::collective::{Phase, Team};
use crate::step::{Failure, Key, Peer, Proc, limits};
use crate::wire::{Absence, Findings, Message, Notice, Presence, Report, Wait};
use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) const FIRST_LOOK: Duration = Duration::from_secs(1);
/// The root's wait for a wave's answers. Each level leaves a quarter of its time for the way back.
const WAVE_BUDGET: Duration = Duration::from_millis(600);
const LEAST_TIME_BETWEEN_WAVES: Duration = Duration::from_millis(200);
/// A busy node may miss a wave without being worth a report.
pub(super) const NOTABLE_SILENCE: Duration = Duration::from_secs(2);
const MOST_WAITS_OF_A_NODE: usize = 8;

pub(super) type Vigils = super::key_map::KeyMap<Vigil>;

struct Wave {
    number: u64,
    awaited: BTreeSet<Peer>,
    findings: Findings,
}

/// This node's part in watching one slow round.
pub(super) struct Vigil {
    pub team: Arc<Team>,
    wave: Option<Wave>,
    interval: Duration,
    /// When this node last started a wave, or nudged its parent.
    last_acted: Option<Instant>,
    /// Until then the root cares about exits here.
    asked_until: Option<Instant>,
    /// The rest is the root's: the last wave's findings, and when they were complete.
    pub findings: Option<(Findings, Instant)>,
    pub chase: super::deadlock::Chase,
    stall_said: bool,
    timeout_said: bool,
}

impl Engine {
    /// `None` if the key is not one that this node can be a member of.
    pub(super) fn vigil(&mut self, key: &Key) -> Option<&mut Vigil> {
        if !self.vigils.contains_key(key) && self.vigils.has_room_for(key) {
            let team = self.world.team(&key.set).ok()?;
            self.start_vigil(key, &team);
        }
        self.vigils.get_mut(key)
    }

    pub(super) fn start_vigil(&mut self, key: &Key, team: &Arc<Team>) {
        let vigil = self.vigils.get_or_insert_with(key, || Vigil {
            team: team.clone(),
            wave: None,
            interval: FIRST_LOOK,
            last_acted: None,
            asked_until: None,
            findings: None,
            chase: Default::default(),
            stall_said: false,
            timeout_said: false,
        });
        if team.parent().is_some() || vigil.last_acted.is_none() {
            self.timers.set(Timer::Vigil(key.clone()), self.now);
        }
    }

    pub(super) fn drop_vigil(&mut self, key: &Key) {
        if let Some(vigil) = self.vigils.remove(key) {
            self.timers.cancel(&Timer::Vigil(key.clone()));
            self.timers.cancel(&Timer::Wave(key.clone()));
            if let Some((parent, wave)) = vigil.team.parent().zip(vigil.wave) {
                self.blame_nobody(parent, key.clone(), wave.number);
            }
        }
    }

    /// Answers a wave without findings, since silence would be taken for this node's fault.
    pub(super) fn blame_nobody(&mut self, asker: Peer, key: Key, wave: u64) {
        self.send(asker, Message::Found { key, wave, findings: Findings::default() });
    }

    pub(super) fn vigil_timer(&mut self, key: Key) {
        let (now, interval) = (self.now, self.look_interval());
        let Some(vigil) = self.vigils.get_mut(&key) else { return };
        let Some(parent) = vigil.team.parent() else {
            if vigil.wave.is_none() {
                vigil.last_acted = Some(now);
                let number = self.next_number();
                self.open_wave(key, number, WAVE_BUDGET);
            }
            return;
        };
        let still_asked = vigil.asked_until.filter(|&until| now < until);
        match self.registry.get(&key).filter(|round| round.watched).map(|round| round.phase) {
            Some(phase) => {
                self.timers.set(Timer::Vigil(key.clone()), now + interval);
                match phase {
                    Phase::Gathering => self.nudged(key, false),
                    Phase::Sent { .. } => self.mind(parent, &key),
                }
            }
            None => match still_asked {
                Some(until) => self.timers.set(Timer::Vigil(key), until),
                None => self.drop_vigil(&key),
            },
        }
    }

    pub(super) fn nudged(&mut self, key: Key, news: bool) {
        self.share_loss(&key);
        let now = self.now;
        let Some(vigil) = self.vigil(&key) else { return };
        let earliest = vigil.last_acted.map_or(now, |last| now.max(last + LEAST_TIME_BETWEEN_WAVES));
        match vigil.team.parent() {
            Some(parent) if news || earliest == now => {
                vigil.last_acted = Some(now);
                self.send(parent, Message::Nudge { key: key.clone(), news });
                self.mind(parent, &key);
            }
            // A wave that is under way may have passed the news by.
            None if news && vigil.wave.is_some() => vigil.interval = LEAST_TIME_BETWEEN_WAVES,
            None if news => self.timers.set_by(Timer::Vigil(key), earliest),
            _ => {}
        }
    }

    pub(super) fn tell_vigils_of_exit(&mut self, proc: Proc) {
        for key in self.vigils.keys().filter(|key| key.set.contains(proc)).cloned().collect::<Vec<_>>() {
            self.nudged(key, true);
        }
    }

    pub(super) fn asked(&mut self, from: Peer, key: Key, wave: u64, budget: Duration) {
        self.share_loss(&key);
        let until = self.now + self.look_interval() * 2 + FIRST_LOOK;
        match self.vigil(&key).filter(|vigil| vigil.team.parent() == Some(from)) {
            Some(vigil) => {
                vigil.asked_until = Some(until);
                self.open_wave(key, wave, budget.min(WAVE_BUDGET));
            }
            None => {
                if let Err(failure @ Failure::StepGone(_)) = self.world.team(&key.set) {
                    self.send(from, Message::Notice(Notice::Refused(key.clone(), failure)));
                }
                self.blame_nobody(from, key, wave)
            }
        }
    }

    fn open_wave(&mut self, key: Key, number: u64, budget: Duration) {
        // No arrival has gone up, so the round cannot have been committed, and now it never can be.
        let is_gathering = self.registry.get(&key).is_some_and(|round| round.phase == Phase::Gathering);
        if let Some(failure) = self.known_loss(&key.set).filter(|_| is_gathering && !self.is_doomed()) {
            let asker = self.vigils[&key].team.parent();
            self.break_round(&key, &failure);
            if let Some(asker) = asker {
                self.blame_nobody(asker, key, number);
            }
            return;
        }
        let team = self.vigils[&key].team.clone();
        let mut findings = Findings::default();
        let (entered, awaited): (bool, BTreeSet<_>) = match self.registry.get(&key) {
            Some(round) if round.phase != Phase::Gathering => (true, BTreeSet::new()),
            Some(round) => {
                findings.waited = round.waited(self.now);
                (!round.calls.is_empty(), round.late_children().collect())
            }
            None => (false, team.children().collect()),
        };
        // A loss that the root has yet to hear of may have released this node's ranks.
        if !entered && self.known_loss(&key.set).is_none() {
            findings.absent.extend(self.own_absence(&key));
        }
        for &child in &awaited {
            self.liveness.expect(child, self.now);
            self.send(child, Message::Ask { key: key.clone(), wave: number, budget: budget * 3 / 4 });
        }
        let deadline = if awaited.is_empty() { self.now } else { self.now + budget };
        self.vigils.get_mut(&key).expect("looked up above").wave = Some(Wave { number, awaited, findings });
        self.timers.set(Timer::Wave(key), deadline);
    }

    fn own_absence(&self, key: &Key) -> Option<Absence> {
        let (presence, ranks) = self.ranks.by_presence(&key.set).into_iter().next()?;
        // The ranks may well have called, and the server's watchdog speaks for it.
        if self.server_is_behind() && !matches!(presence, Presence::Exited(_)) {
            return None;
        }
        let holds_them =
            |other: &Key| ranks.iter().all(|rank| other.set.contains(Proc { step: self.me.step, rank }));
        let rounds = self.registry.rounds().into_iter();
        let entered = rounds.filter(|(other, round)| !round.calls.is_empty() && holds_them(other));
        let waits_in = entered
            .map(|(other, round)| (other.clone(), round.team.root()))
            .take(MOST_WAITS_OF_A_NODE)
            .collect();
        Some(Absence { peer: self.me, ranks, presence, waits_in })
    }

    pub(super) fn found(&mut self, from: Peer, key: Key, number: u64, below: Findings) {
        let Some(wave) = self.vigils.get_mut(&key).and_then(|vigil| vigil.wave.as_mut()) else { return };
        if wave.number != number || !wave.awaited.remove(&from) {
            return;
        }
        wave.findings.waited = wave.findings.waited.max(below.waited);
        wave.findings.unlisted = wave.findings.unlisted.saturating_add(below.unlisted);
        for mut absence in below.absent.into_iter().take(limits::REPORTED_NODES) {
            absence.waits_in.truncate(MOST_WAITS_OF_A_NODE);
            wave.findings.absent.push(absence);
        }
        if wave.awaited.is_empty() {
            self.close_wave(key);
        }
    }

    pub(super) fn close_wave(&mut self, key: Key) {
        self.timers.cancel(&Timer::Wave(key.clone()));
        let Some(vigil) = self.vigils.get_mut(&key) else { return };
        let Some(Wave { number, awaited, mut findings }) = vigil.wave.take() else { return };
        let parent = vigil.team.parent();
        findings.absent.extend(awaited.into_iter().map(|child| self.silent_absence(child, &key)));
        findings.absent.sort_by_key(|absence| (absence.presence, absence.peer));
        let beyond = findings.absent.len().saturating_sub(limits::REPORTED_NODES);
        findings.unlisted = findings.unlisted.saturating_add(beyond as u32);
        findings.absent.truncate(limits::REPORTED_NODES);
        match parent {
            Some(parent) => self.send(parent, Message::Found { key, wave: number, findings }),
            None => self.judge(key, number, findings),
        }
    }

    fn judge(&mut self, key: Key, wave: u64, findings: Findings) {
        let Some(waited) = findings.waited else { return self.drop_vigil(&key) };
        let (now, timeout, longest) = (self.now, self.settings.timeout, self.look_interval());
        let vigil = self.vigils.get_mut(&key).expect("a wave has a vigil");
        vigil.findings = Some((findings.clone(), now));
        let thresholds =
            self.settings.stall_report.into_iter().chain([timeout]).filter_map(|at| at.checked_sub(waited));
        let pause =
            thresholds.filter(|pause| !pause.is_zero()).fold(vigil.interval.min(longest), Duration::min);
        vigil.interval = (vigil.interval * 2).min(longest);
        self.timers.set(Timer::Vigil(key.clone()), now + pause);

        // A known loss fails the round as its notice spreads. Ranks that it has released are not to blame.
        if self.known_loss(&key.set).is_none()
            && let Some(Absence { peer, ranks, presence: Presence::Exited(loss), .. }) =
                findings.absent.first()
            && let Some(rank) = ranks.first()
        {
            return self.lose(Failure::RankLost(Proc { step: peer.step, rank }, *loss), Some(&key));
        }
        self.start_chase(&key, wave);
        if !findings.absent.is_empty() {
            self.report_wait(&key, &findings, waited);
        }
    }

    fn report_wait(&mut self, key: &Key, findings: &Findings, waited: Duration) {
        let timeout = self.settings.timeout;
        let Some(vigil) = self.vigils.get_mut(key) else { return };
        let cycle = vigil.chase.cycle(findings, self.now);
        let cycle: Option<&[Wait]> = cycle.as_deref();
        let worse_than_slow = |patience: Duration| {
            findings.absent.iter().find(|absence| match absence.presence {
                Presence::Connected | Presence::Finalized => false,
                Presence::Silent(silence) => silence >= patience,
                _ => true,
            })
        };
        let bounded = self.settings.timeout_from_job
            && !(self.settings.recover && findings.absent.iter().any(is_silent));
        if waited >= timeout && (bounded || worse_than_slow(timeout).is_some()) {
            // The first look at a round cannot know of a cycle yet, and the line should name one.
            if cycle.is_some() || !vigil.chase.is_worth_waiting_for(findings) {
                self.time_out(key, findings, cycle);
            }
            return;
        }
        let culprit = worse_than_slow(NOTABLE_SILENCE);
        let stalled = self.settings.stall_report.is_some_and(|stall| waited >= stall)
            && (cycle.is_some() || culprit.is_some());
        if (stalled && !vigil.stall_said) || (waited >= timeout && !vigil.timeout_said) {
            (vigil.stall_said, vigil.timeout_said) = (true, waited >= timeout);
            let text = self.world.stalled(key, findings, cycle);
            let topic = match (cycle, culprit) {
                (Some(cycle), _) => self.world.cycle(cycle),
                (_, Some(absence)) if is_silent(absence) || absence.presence == Presence::NotStarted => {
                    self.silence_topic(absence.peer)
                }
                _ => text.clone(),
            };
            self.say(Report::on(topic, text));
        }
    }
}

fn is_silent(absence: &Absence) -> bool {
    matches!(absence.presence, Presence::Silent(_))
}
