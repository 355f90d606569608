//! Finds out whom a stalled collective waits for.
//!
//! A node that has waited a second sends a stall notice up to the root. The root sends a stall probe down to
//! late children only, and judges the replies. A probe belongs to one round, and counts only arrivals that
//! have not gone up, so a message that outlives its round can never blame a rank that has rightly left.

use super::cycles::CycleSearch;
use crate::collective::{Phase, Registry, TreeView};
use crate::durations::{NOTABLE_SILENCE, STALL_DELAY, STALL_PROBE_PAUSE, STALL_PROBE_TIME};
use crate::engine::context::Context;
use crate::engine::event::{Event, Reason};
use crate::engine::timer::Timer;
use crate::step::{Failure, Peer, Proc, RankSet, Reservation, Signature, limits, size_in_bytes};
use crate::wire::{
    Broadcast, Message, MissingNode, Note, RankState, Report, StallReport, Wait, inspection::Waits,
};
use fenceline_common::channel::Command;
use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

const MOST_WAITS_OF_A_NODE: usize = 8;

/// A probe whose replies are being gathered.
struct Probe {
    number: u64,
    awaited: BTreeSet<Peer>,
    /// The server has been asked which of this node's ranks are late.
    awaits_server: bool,
    stall: StallReport,
}

/// How much has been reported of a round's wait.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Reported {
    Nothing,
    Stall,
    Timeout,
}

/// This node's part in watching one stalled round.
pub struct StallMonitor {
    pub tree: Arc<TreeView>,
    probe: Option<Probe>,
    /// When this node last started a probe, or sent a notice to its parent.
    last_acted: Option<Instant>,
    /// Until then the root is taken to be waiting, and is told of exits here.
    probed_until: Option<Instant>,
    /// The rest is the root's: the pause before its next probe, and the last one's result with its time.
    interval: Duration,
    pub latest: Option<(StallReport, Instant)>,
    pub cycles: CycleSearch,
    reported: Reported,
    _room: Reservation,
}

#[derive(Default)]
pub struct Stalls {
    monitors: BTreeMap<Signature, StallMonitor>,
    has_asked_server: bool,
}

impl Stalls {
    pub fn monitors(&self) -> impl Iterator<Item = (&Signature, &StallMonitor)> {
        self.monitors.iter()
    }

    pub fn start(&mut self, cx: &mut Context, signature: &Signature, tree: Arc<TreeView>) {
        let monitor = self.monitors.entry(signature.clone()).or_insert_with(|| StallMonitor {
            tree,
            probe: None,
            last_acted: None,
            probed_until: None,
            interval: STALL_DELAY,
            latest: None,
            cycles: CycleSearch::default(),
            reported: Reported::Nothing,
            _room: cx.early.reserve(size_in_bytes(signature)),
        });
        if monitor.tree.parent().is_some() || monitor.last_acted.is_none() {
            cx.timers.set(Timer::StallCheck(signature.clone()), cx.now);
        }
    }

    /// For a collective that a peer names. `None` if this node cannot be a member of it.
    fn get_or_start(&mut self, cx: &mut Context, signature: &Signature) -> Option<&mut StallMonitor> {
        if !self.monitors.contains_key(signature) && cx.early.has_room(size_in_bytes(signature)) {
            let tree = cx.steps.tree_of(&signature.set).ok()?;
            self.start(cx, signature, tree);
        }
        self.monitors.get_mut(signature)
    }

    pub fn stop(&mut self, cx: &mut Context, signature: &Signature) {
        let Some(monitor) = self.monitors.remove(signature) else { return };
        cx.timers.cancel(&Timer::StallCheck(signature.clone()));
        cx.timers.cancel(&Timer::StallProbe(signature.clone()));
        if let Some((parent, probe)) = monitor.tree.parent().zip(monitor.probe) {
            cx.reply_to_probe(parent, signature.clone(), probe.number);
        }
    }

    /// The root starts a probe. Any other node reminds the root, or watches the parent that has its arrival.
    pub fn check(&mut self, cx: &mut Context, registry: &Registry, signature: Signature) {
        let Some(monitor) = self.monitors.get_mut(&signature) else { return };
        let Some(parent) = monitor.tree.parent() else {
            if monitor.probe.is_none() {
                monitor.last_acted = Some(cx.now);
                let number = cx.next_number();
                self.open_probe(cx, registry, signature, number, STALL_PROBE_TIME);
            }
            return;
        };
        if let Some(round) = registry.get(&signature).filter(|round| round.is_stalled) {
            cx.timers.set(Timer::StallCheck(signature.clone()), cx.next_check());
            match round.phase {
                Phase::Gathering => self.notice(cx, signature, false),
                Phase::Sent { .. } => cx.emit(Event::Awaiting(parent, Reason::Collective(signature))),
            }
        } else if let Some(until) = monitor.probed_until.filter(|&until| cx.now < until) {
            cx.timers.set(Timer::StallCheck(signature), until);
        } else {
            self.stop(cx, &signature);
        }
    }

    /// Somebody here or below waits in the round. An urgent notice asks for a probe now.
    pub fn notice(&mut self, cx: &mut Context, signature: Signature, urgent: bool) {
        cx.emit(Event::CollectiveAwaited(signature.clone()));
        let Some(monitor) = self.get_or_start(cx, &signature) else { return };
        let earliest = monitor.last_acted.map_or(cx.now, |last| cx.now.max(last + STALL_PROBE_PAUSE));
        match monitor.tree.parent() {
            Some(parent) if urgent || earliest == cx.now => {
                monitor.last_acted = Some(cx.now);
                cx.send(parent, Message::StallNotice { signature: signature.clone(), urgent });
                cx.emit(Event::Awaiting(parent, Reason::Collective(signature)));
            }
            // The probe that is under way may have been there too early.
            None if urgent && monitor.probe.is_some() => monitor.interval = STALL_PROBE_PAUSE,
            None if urgent => cx.timers.set_by(Timer::StallCheck(signature), earliest),
            _ => {}
        }
    }

    pub fn rank_exited(&mut self, cx: &mut Context, proc: Proc) {
        let waiting_for_it = self.monitors.keys().filter(|signature| signature.set.contains(proc));
        for signature in waiting_for_it.cloned().collect::<Vec<_>>() {
            self.notice(cx, signature, true);
        }
    }

    pub fn probed(
        &mut self,
        cx: &mut Context,
        registry: &Registry,
        from: Peer,
        signature: Signature,
        probe: u64,
        budget: Duration,
    ) {
        if !cx.status.serves_ranks() {
            return cx.reply_to_probe(from, signature, probe);
        }
        cx.emit(Event::CollectiveAwaited(signature.clone()));
        // This node's call has failed with that step's end, or will, so its ranks are not to blame.
        let ended = signature.set.steps().find(|&step| cx.steps.is_gone(step));
        if let Some(step) = ended.filter(|_| !registry.has_entered(&signature)) {
            cx.send(from, Message::Broadcast(Broadcast::Refused(signature.clone(), Failure::StepGone(step))));
            return cx.reply_to_probe(from, signature, probe);
        }
        match self.get_or_start(cx, &signature).filter(|monitor| monitor.tree.parent() == Some(from)) {
            Some(monitor) => {
                monitor.probed_until = Some(cx.now + cx.check_interval() * 2 + STALL_DELAY);
                self.open_probe(cx, registry, signature, probe, budget.min(STALL_PROBE_TIME));
            }
            None => cx.reply_to_probe(from, signature, probe),
        }
    }

    fn open_probe(
        &mut self,
        cx: &mut Context,
        registry: &Registry,
        signature: Signature,
        number: u64,
        budget: Duration,
    ) {
        let Some(monitor) = self.monitors.get_mut(&signature) else { return };
        let loss = cx.known_loss(&signature.set);
        // No arrival has gone up, so the round has not been released, and without the lost member it cannot be.
        if let Some(failure) = &loss
            && registry.is_gathering(&signature)
            && !cx.status.withholds_errors(&cx.settings)
        {
            cx.emit(Event::RoundBroken(signature.clone(), failure.clone()));
            if let Some(parent) = monitor.tree.parent() {
                cx.reply_to_probe(parent, signature, number);
            }
            return;
        }
        let mut stall = StallReport::default();
        let awaited: BTreeSet<_> = match registry.get(&signature) {
            Some(round) if round.phase != Phase::Gathering => BTreeSet::new(),
            Some(round) => {
                stall.waited = round.waited(cx.now);
                round.late_children().collect()
            }
            None => monitor.tree.children().collect(),
        };
        // A loss that the root has yet to hear of may have failed this node's call already.
        if !registry.has_entered(&signature) && loss.is_none() {
            stall.missing.extend(own_missing_ranks(cx, registry, &signature, &RankSet::default()));
        }
        let awaits_server =
            stall.missing.iter().any(|own| own.state == RankState::Connected && own.ranks.len() > 1);
        if awaits_server && !mem::replace(&mut self.has_asked_server, true) {
            cx.command(Command::FindWaits(Vec::new()));
        }
        for &child in &awaited {
            cx.emit(Event::Probed(child));
            cx.send(
                child,
                Message::StallProbe { signature: signature.clone(), probe: number, budget: budget * 3 / 4 },
            );
        }
        let is_complete = awaited.is_empty() && !awaits_server;
        cx.timers.set(Timer::StallProbe(signature), if is_complete { cx.now } else { cx.now + budget });
        monitor.probe = Some(Probe { number, awaited, awaits_server, stall });
    }

    /// Narrows this node's missing ranks down to those that have not called.
    pub fn take_waits(&mut self, cx: &mut Context, registry: &Registry, waits: &Waits) {
        self.has_asked_server = false;
        let waiting = RankSet::from_iter(waits.ranks.iter().map(|&(rank, _)| rank));
        let mut complete = Vec::new();
        for (signature, monitor) in &mut self.monitors {
            let Some(probe) = monitor.probe.as_mut().filter(|probe| probe.awaits_server) else { continue };
            probe.awaits_server = false;
            probe.stall.missing.retain(|missing| missing.peer != cx.me);
            if !registry.has_entered(signature) && cx.known_loss(&signature.set).is_none() {
                probe.stall.missing.extend(own_missing_ranks(cx, registry, signature, &waiting));
            }
            if probe.awaited.is_empty() {
                complete.push(signature.clone());
            }
        }
        for signature in complete {
            self.close_probe(cx, signature);
        }
    }

    pub fn reply(
        &mut self,
        cx: &mut Context,
        from: Peer,
        signature: Signature,
        number: u64,
        below: StallReport,
    ) {
        let Some(probe) = self.monitors.get_mut(&signature).and_then(|monitor| monitor.probe.as_mut()) else {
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
        if probe.awaited.is_empty() && !probe.awaits_server {
            self.close_probe(cx, signature);
        }
    }

    /// Children that have not replied by now are listed as silent.
    pub fn close_probe(&mut self, cx: &mut Context, signature: Signature) {
        cx.timers.cancel(&Timer::StallProbe(signature.clone()));
        let Some(monitor) = self.monitors.get_mut(&signature) else { return };
        let Some(Probe { number, awaited, mut stall, .. }) = monitor.probe.take() else { return };
        stall.missing.extend(awaited.into_iter().map(|child| cx.silent_member(child, &signature.set)));
        stall.missing.sort_by_key(|missing| (missing.state, missing.peer));
        let beyond = stall.missing.len().saturating_sub(limits::REPORTED_NODES);
        stall.unlisted = stall.unlisted.saturating_add(beyond as u32);
        stall.missing.truncate(limits::REPORTED_NODES);
        match (monitor.tree.parent(), stall.waited) {
            (Some(parent), _) => cx.send(parent, Message::StallReply { signature, probe: number, stall }),
            (None, Some(waited)) => monitor.judge(cx, &signature, number, stall, waited),
            (None, None) => self.stop(cx, &signature),
        }
    }

    pub fn cycle_probe(&mut self, cx: &mut Context, path: Vec<Wait>, probe: u64, signature: &Signature) {
        if let Some(monitor) =
            self.get_or_start(cx, signature).filter(|monitor| monitor.tree.parent().is_none())
        {
            monitor.cycles.follow(
                cx,
                signature,
                monitor.latest.as_ref().map(|(stall, _)| stall),
                path,
                probe,
            );
        }
    }

    pub fn cycle_found(&mut self, cx: &mut Context, signature: Signature, cycle: Arc<[Wait]>) {
        if self
            .monitors
            .get_mut(&signature)
            .is_some_and(|monitor| monitor.cycles.record(cx, &signature, cycle))
        {
            self.notice(cx, signature, true);
        }
    }
}

impl StallMonitor {
    /// The root acts on a finished probe, and plans the next.
    fn judge(
        &mut self,
        cx: &mut Context,
        signature: &Signature,
        probe: u64,
        stall: StallReport,
        waited: Duration,
    ) {
        self.latest = Some((stall.clone(), cx.now));
        let thresholds = cx.settings.stall_report.into_iter().chain([cx.settings.timeout]);
        let remaining = thresholds.filter_map(|at| at.checked_sub(waited)).filter(|time| !time.is_zero());
        let pause = remaining.fold(self.interval.min(cx.check_interval()), Duration::min);
        self.interval = (self.interval * 2).min(cx.check_interval());
        cx.timers.set(Timer::StallCheck(signature.clone()), cx.now + pause);

        // A known loss fails the round as its broadcast spreads, and ranks that have exited since are not to blame.
        if cx.known_loss(&signature.set).is_none()
            && let Some(MissingNode { peer, ranks, state: RankState::Exited(loss), .. }) =
                stall.missing.first()
            && let Some(rank) = ranks.first()
        {
            let failure = Failure::RankLost(Proc { step: peer.step, rank }, *loss);
            return cx.emit(Event::Loss { failure, needed_by: Some(signature.clone()) });
        }
        self.cycles.start(cx, signature, &stall, probe);
        if !stall.missing.is_empty() {
            log::debug!("{}", cx.words().stalled(signature, &stall, None));
            self.report(cx, signature, &stall, waited);
        }
    }

    fn report(&mut self, cx: &mut Context, signature: &Signature, stall: &StallReport, waited: Duration) {
        let timeout = cx.settings.timeout;
        let cycle = self.cycles.current(stall, cx.now);
        let cycle = cycle.as_deref();
        // Ranks that are only slow may be computing. The site's timeout does not end a step for them.
        let worse_than_slow = |silence: Duration| {
            stall.missing.iter().find(|missing| match missing.state {
                RankState::Connected | RankState::Finalized => false,
                RankState::Silent(_) => missing.is_silent_for(silence),
                _ => true,
            })
        };
        // Under recovery a silent node gets its whole time, after which the step goes on without it.
        let may_recover =
            cx.settings.recover && stall.missing.iter().any(|node| node.is_silent_for(Duration::ZERO));
        let is_bounded = cx.settings.timeout_is_strict && !may_recover;
        if waited >= timeout && (is_bounded || worse_than_slow(timeout).is_some()) {
            // The line should name a cycle, so the first search for one is waited for.
            if cycle.is_some() || !self.cycles.may_yet_find(stall) {
                let silent = stall.missing.iter().find(|missing| missing.is_silent_for(timeout));
                let line = cx.words().timed_out(signature, timeout, stall, cycle);
                let culprit =
                    silent.or(stall.missing.first()).map(|missing| (missing.peer, missing.ranks.first()));
                cx.emit(Event::TimedOut { silent: silent.map(|missing| missing.peer), culprit, line });
            }
            return;
        }
        let culprit = worse_than_slow(NOTABLE_SILENCE);
        let due = if waited >= timeout {
            Reported::Timeout
        } else if cx.settings.stall_report.is_some_and(|time| waited >= time)
            && (cycle.is_some() || culprit.is_some())
        {
            Reported::Stall
        } else {
            Reported::Nothing
        };
        if due > self.reported {
            self.reported = due;
            let text = cx.words().stalled(signature, stall, cycle);
            let topic = match (cycle, culprit) {
                (Some(cycle), _) => cx.words().cycle(cycle),
                (_, Some(MissingNode { peer, state: RankState::Silent(_) | RankState::NotStarted, .. })) => {
                    cx.words().silence_topic(*peer)
                }
                _ => text.clone(),
            };
            cx.report(Report::on(topic, &text));
            let awaited = culprit.or(stall.missing.first()).filter(|missing| missing.peer.step == cx.me.step);
            if let Some(missing) = awaited.filter(|_| cx.settings.step_log.is_some()) {
                cx.emit(Event::Note(Note::Stall(missing.peer.node, text)));
            }
            if cycle.is_some() || due == Reported::Timeout {
                cx.emit(Event::LongWait);
            }
        }
    }
}

/// `waiting` are the ranks that seem to be in some call.
fn own_missing_ranks(
    cx: &Context,
    registry: &Registry,
    signature: &Signature,
    waiting: &RankSet,
) -> Option<MissingNode> {
    let (state, mut ranks) = cx.ranks.by_state(&signature.set).into_iter().next()?;
    // The ranks may have called without the server having read it. The server's watchdog reports that.
    if cx.status.server_is_behind() && !matches!(state, RankState::Exited(_)) {
        return None;
    }
    if state == RankState::Connected && !waiting.is_empty() {
        let entered = registry.select(|_, round| !round.calls.is_empty());
        let is_elsewhere = |rank| entered.iter().any(|other| other.set.contains(cx.proc(rank)));
        let late =
            RankSet::from_iter(ranks.iter().filter(|&rank| !waiting.contains(rank) || is_elsewhere(rank)));
        if !late.is_empty() {
            ranks = late;
        }
    }
    let holds_them = |other: &Signature| ranks.iter().all(|rank| other.set.contains(cx.proc(rank)));
    let entered = registry.select(|other, round| !round.calls.is_empty() && holds_them(other));
    let with_root = |other: Signature| registry.get(&other).map(|round| (other, round.tree.root()));
    let waits_in = entered.into_iter().filter_map(with_root).take(MOST_WAITS_OF_A_NODE).collect();
    Some(MissingNode { peer: cx.me, ranks, state, waits_in })
}
