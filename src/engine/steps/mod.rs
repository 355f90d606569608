//! The job's other steps: finding them, spawning them, being connected to them, and hearing of their end.
//!
//! A node learns of a step when a request or a message first names it, by asking its way up the tree. The
//! head then has Slurm take an introduction to every running step, whose head answers with a welcome. Of any
//! two steps that both search, the later finds the earlier.
//!
//! A rank with libpmix 5 or later can read another step's size only if its node knows that step already. So the
//! head sends a connected step's descriptor down the tree unasked.

pub mod table;
#[cfg(test)]
mod tests;

use super::event::{Event, Held, Reason};
use super::timer::Timer;
use super::{context::Context, io::Output};
use crate::durations::{INTRODUCTION_RETRY, PARENT_TIME, SEARCH_LIFE, STEP_EXIT_DELAY, WELCOME_TIME};
use crate::step::{
    Failure, Kind, Peer, Proc, Rank, Reservation, Signature, StepDescriptor, StepId, limits, size_in_bytes,
};
use crate::wire::{
    self, Broadcast, HeadMessage, Introduction, Message, Name, Notification, Program, Report, Routed,
    SpawnPlan, Spawned,
};
use fenceline_common::channel::{Command, OtherStep};
use fenceline_common::{Reply, Request, Ticket};
use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Instant,
};
use table::{Gone, Parent};

const MOST_WAITING_EVENTS: usize = 4096;

struct Search {
    /// Unknown steps that were asked for before the search began. If it does not find them, they are gone.
    sought: Vec<StepId>,
    /// Steps that took the introduction and have not answered; `None` until Slurm has been asked.
    awaited: Option<BTreeSet<StepId>>,
    since: Instant,
    /// Events for the whole job that came meanwhile, each with the steps that have had it.
    events: Vec<(Notification, Vec<StepId>)>,
}

/// All but `held` is used at the head alone.
#[derive(Default)]
pub struct Steps {
    /// Requests and messages that wait for the descriptor of a step that they name.
    held: BTreeMap<StepId, Vec<(Held, Reservation)>>,
    search: Option<Search>,
    searched_at: Option<Instant>,
    /// Steps whose welcome has come.
    welcomed: BTreeSet<StepId>,
    /// Steps whose failure ends this one.
    connected: BTreeSet<StepId>,
    has_announced_exit: bool,
}

impl Steps {
    pub fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    pub fn is_searching(&self) -> bool {
        self.search.is_some()
    }

    /// Keeps the work until the step is known, or known to be gone.
    pub fn hold(&mut self, cx: &mut Context, step: StepId, held: Held) {
        let has_asked = self.held.contains_key(&step);
        // This node waits for its parent, and must not be taken for the silent one.
        if has_asked && let Held::Message(from, Message::StallProbe { signature, probe, .. }) = &held {
            cx.reply_to_probe(*from, signature.clone(), *probe);
        }
        let bytes = match &held {
            Held::Message(_, message @ Message::Arrive { contribution, .. }) => {
                size_in_bytes(message) + contribution.data.len() as u64
            }
            Held::Message(_, message) => size_in_bytes(message),
            // A request is counted where the server's messages are admitted.
            Held::Request(..) => 0,
        };
        let Some(room) = cx.early.try_reserve(bytes) else {
            return cx.emit(Event::Fault(cx.words().cause(&Failure::TooManyEarlyRounds(cx.me))));
        };
        self.held.entry(step).or_default().push((held, room));
        if !has_asked {
            self.ask_for(cx, step);
            cx.timers.set_by(Timer::Descriptor, cx.next_check());
        }
    }

    fn ask_for(&mut self, cx: &mut Context, step: StepId) {
        match cx.tree.parent() {
            Some(parent) => cx.send(parent, Message::FindStep(step)),
            None => self.search(cx),
        }
    }

    pub fn check_held(&mut self, cx: &mut Context) {
        let Some((parent, &step)) = cx.tree.parent().zip(self.held.keys().next()) else { return };
        cx.timers.set(Timer::Descriptor, cx.next_check());
        cx.emit(Event::Awaiting(parent, Reason::Descriptor(step)));
    }

    /// `None` says that the step is gone.
    pub fn found(&mut self, cx: &mut Context, step: StepId, descriptor: Option<Arc<StepDescriptor>>) {
        if cx.steps.first_unknown([step]).is_some() && !remembers_too_many(cx) {
            match descriptor.filter(|descriptor| descriptor.id == step) {
                Some(descriptor) if cx.steps.insert(descriptor.clone()) => {
                    let StepDescriptor { namespace, layout, .. } = (*descriptor).clone();
                    cx.command(Command::Describe(OtherStep { id: step, namespace, layout }));
                    if !cx.is_head() {
                        tell_children(cx, step);
                    }
                }
                Some(_) => {
                    let limit =
                        format!("{} bytes for the descriptions of other steps", limits::OTHER_STEPS_BYTES);
                    return cx.emit(Event::Fault(cx.words().past_limit(cx.me, &limit)));
                }
                None => _ = cx.steps.gone.insert(step, Gone::NotFound { clean: false }),
            }
        }
        self.resume(cx, step);
    }

    fn resume(&mut self, cx: &mut Context, step: StepId) {
        if remembers_too_many(cx) {
            let limit = format!("{} other steps that have ended", limits::ENDED_STEPS);
            return cx.emit(Event::Fault(cx.words().past_limit(cx.me, &limit)));
        }
        for (held, _) in self.held.remove(&step).unwrap_or_default() {
            cx.emit(Event::Resumed(held));
        }
    }

    /// A step that only listens introduces itself to nobody, so one search is not enough for ever.
    pub fn search_unless_recent(&mut self, cx: &mut Context) {
        if self.searched_at.is_none_or(|at| at + SEARCH_LIFE <= cx.now) {
            self.search(cx);
        }
    }

    fn search(&mut self, cx: &mut Context) {
        if self.search.is_none() {
            log::debug!("the search for the job's other steps starts");
            let sought = Vec::from_iter(self.held.keys().copied());
            self.search = Some(Search { sought, awaited: None, since: cx.now, events: Vec::new() });
            self.introduce(cx);
        }
    }

    fn introduce(&self, cx: &mut Context) {
        let known = self.welcomed.iter().copied().chain([cx.me.step]).collect();
        cx.output(Output::Introduce { descriptor: cx.steps.own().clone(), known });
    }

    pub fn introductions_sent(&mut self, cx: &mut Context, reached: Vec<StepId>) {
        let Some(search) = &mut self.search else { return };
        let owes_welcome = |step: &StepId| !self.welcomed.contains(step) && !cx.steps.is_gone(*step);
        search.awaited = Some(reached.into_iter().filter(owes_welcome).collect());
        cx.timers.set(Timer::Search, cx.now + INTRODUCTION_RETRY);
        self.stop_awaiting(cx, cx.me.step);
    }

    pub fn check_search(&mut self, cx: &mut Context) {
        match &mut self.search {
            Some(search) if cx.now < search.since + WELCOME_TIME => {
                search.awaited = None;
                self.introduce(cx);
            }
            _ => self.end_search(cx),
        }
    }

    fn stop_awaiting(&mut self, cx: &mut Context, step: StepId) {
        let Some(awaited) = self.search.as_mut().and_then(|search| search.awaited.as_mut()) else { return };
        awaited.remove(&step);
        if awaited.is_empty() {
            self.end_search(cx);
        }
    }

    fn end_search(&mut self, cx: &mut Context) {
        let Some(search) = self.search.take() else { return };
        log::debug!("the search for the job's other steps ends after {:.3?}", cx.now - search.since);
        cx.timers.cancel(&Timer::Search);
        if self.searched_at.replace(cx.now).is_none() && cx.steps.parent == Parent::Waits {
            // So far only the parent is connected. If it has not been met, it died during the spawn.
            for &step in self.connected.iter().filter(|&&step| cx.steps.descriptor(step).is_none()) {
                cx.timers.set_by(Timer::StepExit { step, clean: false }, cx.now + PARENT_TIME);
            }
        }
        // Once this step is over nobody looks for names, and the other steps have stopped answering it.
        for step in search.awaited.filter(|_| !cx.status.all_tasks_ended()).into_iter().flatten() {
            cx.report(Report::once(format!(
                "step {step} of this job does not answer, so its names are not seen"
            )));
        }
        for step in search.sought {
            self.found(cx, step, None);
        }
        cx.emit(Event::SearchEnded);
        for (notification, told) in search.events {
            for step in cx.steps.met().into_iter().filter(|step| !told.contains(step)) {
                cx.send_to_step(step, HeadMessage::Event(notification.clone()));
            }
        }
        if !self.held.is_empty() {
            self.search(cx);
        }
    }

    /// Slurm delivers an introduction to a step's first node, which need not be its head.
    pub fn introduced(&mut self, cx: &mut Context, introduction: Introduction) {
        if !cx.is_head() {
            return cx.route_to_head(Routed::Introduced(introduction));
        }
        let step = introduction.descriptor.id;
        self.meet(cx, introduction.head, introduction.descriptor);
        cx.emit(Event::WelcomeDue(step));
    }

    pub fn welcome(&mut self, cx: &mut Context, step: StepId, names: Vec<Name>) {
        cx.send_to_step(step, HeadMessage::Welcome { descriptor: cx.steps.own().clone(), names });
        if self.has_announced_exit {
            cx.send_to_step(step, HeadMessage::StepExit { clean: cx.status.is_healthy() });
        }
    }

    pub fn welcomed(
        &mut self,
        cx: &mut Context,
        head: Peer,
        descriptor: Arc<StepDescriptor>,
        names: Vec<Name>,
    ) {
        if self.meet(cx, head, descriptor) {
            cx.emit(Event::WelcomeDue(head.step));
        }
        // A repeated welcome may hold names that have been removed since.
        if self.welcomed.insert(head.step) {
            cx.emit(Event::Welcomed(head.step, names));
        }
        self.stop_awaiting(cx, head.step);
    }

    /// Returns whether the step is new.
    fn meet(&mut self, cx: &mut Context, head: Peer, descriptor: Arc<StepDescriptor>) -> bool {
        let step = descriptor.id;
        if step == cx.me.step || head.step != step {
            return false;
        }
        if let Some(known) = cx.steps.head_of(step) {
            if known != head {
                self.head_left(cx, step, false);
            }
            return false;
        }
        if matches!(cx.steps.gone.get(&step), Some(Gone::Ended { .. })) {
            return false;
        }
        cx.steps.gone.remove(&step);
        cx.timers.cancel(&Timer::StepExit { step, clean: false });
        cx.steps.heads.insert(step, head);
        cx.output(Output::KeepLink(head));
        self.found(cx, step, Some(descriptor));
        true
    }

    /// Gives a rank's event to the job's other steps.
    pub fn notify_all(&mut self, cx: &mut Context, notification: Notification) {
        cx.send_to_other_steps(&HeadMessage::Event(notification.clone()));
        self.search_unless_recent(cx);
        if let Some(search) = self.search.as_mut().filter(|search| search.events.len() < MOST_WAITING_EVENTS)
        {
            search.events.push((notification, cx.steps.met()));
        }
    }

    pub fn spawn(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        rank: Rank,
        programs: Vec<Program>,
        oversubscribe: bool,
    ) {
        let parent = (cx.steps.own().namespace.clone(), rank.0);
        let plan = SpawnPlan { parent_step: cx.me.step, parent, programs, oversubscribe };
        let refusal = if !cx.settings.spawn {
            "the site has turned spawning off (PMIxSpawn=no)".into()
        } else if wire::encode(&plan).len() > limits::SPAWN_BYTES {
            format!("its arguments and environment are past the limit of {} bytes", limits::SPAWN_BYTES)
        } else {
            return cx.output(Output::Spawn { ticket, rank, plan });
        };
        self.spawned(cx, ticket, rank, Err(refusal));
    }

    pub fn spawned(&mut self, cx: &mut Context, ticket: Ticket, rank: Rank, result: Result<Spawned, String>) {
        match result {
            // The parent may ask about its children at once, so it is answered only when their step is known.
            Ok(child) => cx.emit(Event::Resumed(Held::Request(ticket, Request::Adopt(child)))),
            Err(cause) => {
                cx.report(Report::once(format!("{} cannot spawn: {cause}", cx.words().proc(cx.proc(rank)))));
                cx.answer(ticket, Err(Failure::SpawnFailed));
            }
        }
    }

    pub fn adopt(&mut self, cx: &mut Context, ticket: Ticket, child: Spawned) {
        cx.route_to_head(Routed::Connection { step: child.step, connected: true });
        cx.answer(ticket, Ok(Reply::Spawned(child.namespace)));
    }

    /// A child meets its parent at once, so that each hears if the other fails.
    pub fn spawned_by(&mut self, cx: &mut Context, parent: StepId, it_waits: bool) {
        cx.steps.parent = if it_waits { Parent::Waits } else { Parent::Exists };
        if cx.is_head() {
            self.set_connected(cx, parent, true);
            self.search(cx);
        }
    }

    /// The node of this step's first member tells the head of a connect or a disconnect.
    pub fn collective_done(&mut self, cx: &mut Context, signature: &Signature) {
        if !matches!(signature.kind, Kind::Connect | Kind::Disconnect) {
            return;
        }
        let own_step = cx.me.step;
        let first = signature.set.iter().find(|proc: &Proc| proc.step == own_step);
        if first.and_then(|proc| cx.steps.host_of(proc)) == Some(cx.me) {
            for step in signature.set.steps().filter(|&step| step != own_step) {
                cx.route_to_head(Routed::Connection { step, connected: signature.kind == Kind::Connect });
            }
        }
    }

    pub fn set_connected(&mut self, cx: &mut Context, step: StepId, connected: bool) {
        match (connected, cx.steps.gone.get(&step)) {
            (true, None) => {
                if self.connected.insert(step) {
                    tell_children(cx, step);
                }
            }
            // A child that ends at once may have left Slurm's list, and still be about to introduce itself.
            (true, Some(Gone::NotFound { clean: false })) => {
                self.connected.insert(step);
                cx.timers.set_by(Timer::StepExit { step, clean: false }, cx.now + WELCOME_TIME);
            }
            (true, Some(Gone::Ended { clean: false })) => {
                cx.emit(Event::Loss { failure: Failure::StepGone(step), needed_by: None })
            }
            _ => _ = self.connected.remove(&step),
        }
    }

    pub fn announce_exit(&mut self, cx: &mut Context) {
        if !mem::replace(&mut self.has_announced_exit, true) {
            cx.send_to_other_steps(&HeadMessage::StepExit { clean: cx.status.is_healthy() });
        }
    }

    /// Steps are joined by their heads, so only a head's going says that its step is gone.
    pub fn peer_gone(&mut self, cx: &mut Context, peer: Peer) {
        // A welcome that arrives after the head's word of a clean exit makes the head known again.
        let has_exited = cx.timers.is_set(&Timer::StepExit { step: peer.step, clean: true });
        if cx.steps.head_of(peer.step) == Some(peer) && !has_exited {
            self.head_left(cx, peer.step, false);
        }
    }

    pub fn node_lost(&mut self, cx: &mut Context, peer: Peer, head_changed: bool) {
        self.peer_gone(cx, peer);
        // The other steps take this one to have ended with its head, so it does the same with them.
        if head_changed {
            for step in cx.steps.other_steps() {
                self.hear_step_ended(cx, step, false);
            }
        }
        // The lost node may have had the questions in hand.
        for step in Vec::from_iter(self.held.keys().copied()) {
            self.ask_for(cx, step);
        }
    }

    pub fn head_left(&mut self, cx: &mut Context, step: StepId, clean: bool) {
        cx.steps.heads.remove(&step);
        cx.emit(Event::HeadLeft(step));
        cx.timers
            .set_by(Timer::StepExit { step, clean }, if clean { cx.now + STEP_EXIT_DELAY } else { cx.now });
    }

    /// At the head: tells the step's nodes that another step has ended.
    pub fn declare_ended(&mut self, cx: &mut Context, step: StepId, clean: bool) {
        self.disconnect(cx, step, clean);
        cx.broadcast(Broadcast::StepEnded { step, clean });
        self.stop_awaiting(cx, step);
    }

    fn disconnect(&mut self, cx: &mut Context, step: StepId, clean: bool) {
        self.welcomed.remove(&step);
        cx.steps.heads.remove(&step);
        cx.emit(Event::HeadLeft(step));
        if self.connected.remove(&step) && !clean {
            cx.emit(Event::Loss { failure: Failure::StepGone(step), needed_by: None });
        }
    }

    /// Returns whether the nodes below may know the step, which they can only if this one did.
    pub fn hear_step_ended(&mut self, cx: &mut Context, step: StepId, clean: bool) -> bool {
        if step == cx.me.step || remembers_too_many(cx) {
            return false;
        }
        if let Some(Gone::NotFound { clean: known } | Gone::Ended { clean: known }) =
            cx.steps.gone.get_mut(&step)
        {
            *known = clean;
            return false;
        }
        let Some(descriptor) = cx.steps.descriptor(step).cloned() else {
            cx.steps.gone.insert(step, Gone::NotFound { clean });
            self.resume(cx, step);
            return false;
        };
        log::debug!(target: "loss", "step {step} has {}", if clean { "ended" } else { "failed" });
        cx.steps.gone.insert(step, Gone::Ended { clean });
        self.disconnect(cx, step, clean);
        cx.emit(Event::StepEnded { descriptor, clean });
        cx.emit(Event::StepForgotten(step));
        true
    }

    pub fn forget(&mut self, cx: &mut Context, step: StepId) {
        let Some((descriptor, _)) = cx.steps.others.remove(&step) else { return };
        for node in descriptor.layout.nodes() {
            cx.output(Output::DropLink(Peer { step, node }));
        }
        cx.command(Command::Forget(step, descriptor.namespace.clone()));
        self.resume(cx, step);
    }
}

fn tell_children(cx: &mut Context, step: StepId) {
    let Some(descriptor) = cx.steps.descriptor(step).cloned() else { return };
    let parent = cx.tree.parent();
    for child in cx.tree.neighbours().into_iter().filter(|&peer| Some(peer) != parent) {
        cx.send(child, Message::StepFound(step, Some(descriptor.clone())));
    }
}

fn remembers_too_many(cx: &Context) -> bool {
    cx.steps.gone.len() > limits::ENDED_STEPS
}
