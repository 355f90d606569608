//! One node's behaviour. It takes an input and the time, and returns outputs; the daemon and the
//! simulator run this same code.
//!
//! The work is done by eight parts, none of which calls another. This file says which part gets each input,
//! request, message, timer and event.
#![forbid(unsafe_code)]

mod admission;
mod collectives;
mod context;
mod diagnosis;
mod dmodex;
mod event;
mod io;
mod lifecycle;
mod notifications;
mod peers;
mod pubsub;
mod steps;
#[cfg(test)]
mod testing;
mod timer;
mod timer_queue;

pub use fenceline_common::{Collective, Reply, Request, Ticket};
pub use io::{Config, EndOutcome, Input, Output, RankEvent};
pub use timer_queue::Timers;

use crate::collective::Chunk;
use crate::step::{Failure, Peer, StepDescriptor, StepId};
use crate::step_record::StepRecord;
use crate::wire::inspection::Inspection;
use crate::wire::{
    Broadcast, HeadMessage, InspectRequest, Message, NodeStatus, Note, Optional, Routed, Snapshot,
    SurveySubject,
};
use admission::Disposition;
use context::Context;
use diagnosis::surveys::Asker;
use event::{Event, Held};
use std::{mem, sync::Arc, time::Duration, time::Instant};
use timer::Timer;

pub struct Engine {
    cx: Context,
    collectives: collectives::Collectives,
    dmodex: dmodex::Dmodex,
    pubsub: pubsub::PubSub,
    events: notifications::Events,
    peers: peers::Peers,
    steps: steps::Steps,
    lifecycle: lifecycle::Lifecycle,
    diagnosis: diagnosis::Diagnosis,
    /// The parts' clock stands still while the job is suspended, and is this far behind the caller's.
    suspended: Duration,
    /// When the last suspension ended, on that clock.
    resumed: Instant,
}

impl Engine {
    pub fn new(config: Config, now: Instant) -> Self {
        let lifecycle = lifecycle::Lifecycle::new(config.fence_errors_reach_all);
        let mut cx = Context::new(config, now);
        Self {
            collectives: Default::default(),
            dmodex: Default::default(),
            pubsub: Default::default(),
            events: Default::default(),
            peers: peers::Peers::new(&mut cx),
            steps: Default::default(),
            lifecycle,
            diagnosis: diagnosis::Diagnosis::new(&mut cx),
            suspended: Duration::ZERO,
            resumed: now,
            cx,
        }
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        if let Input::Suspended(time) = input
            && self.cx.status.is_healthy()
        {
            self.suspended += time;
            self.resumed = now - self.suspended;
        }
        self.cx.now = self.cx.now.max(now - self.suspended);
        self.take_input(input);
        self.dispatch_events();
        while let Some(message) = self.cx.loopback.pop_front() {
            self.receive(self.cx.me, message);
            self.dispatch_events();
        }
        if self.lifecycle.finish_if_due(&mut self.cx, self.steps.is_searching()) {
            self.dispatch_events();
            self.cx.output(Output::Finished);
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.cx.outputs.pop_front()
    }

    /// When to give [`Input::Tick`]. An idle engine has no deadline.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.cx.timers.next().filter(|_| !self.cx.status.has_finished()).map(|at| at + self.suspended)
    }

    /// Whether nothing is held for any request, local or remote.
    pub fn is_idle(&self) -> bool {
        self.collectives.is_idle()
            && self.dmodex.is_idle()
            && self.pubsub.is_idle()
            && self.steps.is_idle()
            && self.diagnosis.is_idle()
            && self.cx.unanswered.is_empty()
    }

    /// Whether every group that this node leads has been destructed.
    pub fn leads_no_group(&self) -> bool {
        self.collectives.leads_no_group()
    }

    pub fn server_is_behind(&self) -> bool {
        self.cx.status.server_is_behind()
    }

    /// Whether srun should wait for this node when the last task has ended; `did` is the last answer. If all ranks
    /// die together, srun could be gone before any node has called it, so the head asks while its ranks use PMIx.
    pub fn needs_srun(&self, did: bool) -> bool {
        let Context { status, tree, ranks, me, .. } = &self.cx;
        if status.is_healthy() {
            tree.head() == *me && ranks.any_connected()
        } else {
            status.owes_report() || (did && status.is_failing())
        }
    }

    pub fn node_name(&self, peer: Peer) -> String {
        self.cx.words().node(peer)
    }

    pub fn descriptor(&self, step: StepId) -> Option<&Arc<StepDescriptor>> {
        self.cx.steps.descriptor(step)
    }

    /// This node's answer to `fenceline status`.
    pub fn status(&self, now: Instant) -> NodeStatus {
        self.diagnosis.status(&self.cx, self.collectives.registry(), self.cx.now.max(now - self.suspended))
    }

    /// Completes the step's record. Returns false if that is another node's to write.
    pub fn complete_record(&self, record: &mut StepRecord) -> bool {
        self.diagnosis.recorder.complete(&self.cx, record);
        self.cx.is_head()
    }

    fn take_input(&mut self, input: Input) {
        let cx = &mut self.cx;
        match input {
            Input::Request(ticket, request) => self.serve(ticket, request),
            Input::Served(ticket, result) => cx.answer(ticket, result),
            Input::Tick => self.sweep(),
            Input::Suspended(time) if cx.status.is_healthy() => {
                self.collectives.count_suspended_time(cx, time)
            }
            Input::Suspended(_) => {}

            Input::Message(from, message) => {
                self.peers.heard_from(cx, from);
                self.receive(from, message);
            }
            Input::PeerUp(peer) => self.peers.heard_from(cx, peer),
            Input::PeerGone(peer) if peer.step == cx.me.step => self.peers.link_gone(cx, peer),
            Input::PeerGone(peer) => self.steps.peer_gone(cx, peer),

            Input::LocalData { id, data } => self.dmodex.local_data(cx, id, data),
            Input::MayCommit(rank) => self.dmodex.saved.client_connected(rank),
            Input::Saved(rank, data) => self.dmodex.saved.store(rank, data),
            Input::SavedAll(rank) => self.dmodex.saved.mark_complete(rank),
            Input::ServerBehind(is_behind) => self.lifecycle.set_server_behind(cx, is_behind),
            Input::ServerEnded => {
                self.lifecycle.set_server_behind(cx, false);
                self.dmodex.server_ended(cx);
                self.diagnosis.surveys.server_ended(cx);
            }
            Input::ServerFailed { line, maybe_cancelled } => {
                self.lifecycle.server_failed(cx, line, maybe_cancelled)
            }

            Input::Rank(rank, event) => {
                self.diagnosis.recorder.rank_changed(cx, rank, event);
                self.lifecycle.rank_changed(cx, rank, event);
                self.diagnosis.start_up.ranks_changed(cx);
                if event == RankEvent::Connected {
                    self.diagnosis.local_waits.ranks_active(cx);
                }
            }
            Input::TasksEnded => {
                self.lifecycle.tasks_ended();
                self.peers.tasks_ended(cx);
            }
            Input::StepOver => cx.broadcast(Broadcast::Over),
            Input::Fault(text) => cx.emit(Event::Fault(text)),
            Input::FaultIfUsed(text) => self.lifecycle.fault_if_used(cx, text),
            Input::OutOfMemory => self.lifecycle.ran_out_of_memory(cx),
            Input::Warning(report) => cx.report(report),
            Input::Undelivered(report) => cx.emit(Event::Undelivered(report)),
            Input::EndReported(outcome) => {
                self.diagnosis.recorder.end_reported(cx, outcome);
                self.lifecycle.end_reported(cx, outcome)
            }

            Input::RanksActive => self.diagnosis.local_waits.ranks_active(cx),
            Input::Waits(mut waits) => {
                let (registry, diagnosis) = (self.collectives.registry(), &mut self.diagnosis);
                // The kernel's clock runs on while the job is suspended.
                for (_, age) in &mut waits.ranks {
                    *age = age.saturating_sub(self.suspended).max((*age).min(cx.now - self.resumed));
                }
                diagnosis.local_waits.judge(cx, registry, &diagnosis.stalls, &waits);
                diagnosis.stalls.take_waits(cx, registry, &waits);
            }
            Input::Inspect(InspectRequest { reply_to, subject, time }) => {
                self.diagnosis.surveys.start(cx, Asker::Command(reply_to), subject, time)
            }
            Input::Inspected(id, answer) => self.diagnosis.surveys.take_answer(cx, cx.me, id, answer),
            Input::StacksPrinted => self.diagnosis.stack_reports.shown(cx, cx.me),
            Input::TimeLeft(left) => {
                self.diagnosis.stack_reports.time_left(cx, &mut self.diagnosis.surveys, left)
            }
            // Links break as a step ends, which says nothing about the network.
            Input::Note(Note::ThroughSlurm) if !cx.status.is_healthy() || cx.status.all_tasks_ended() => {}
            Input::Note(note) => cx.emit(Event::Note(note)),
            Input::LinkBlocked(peer, report) => {
                cx.report(report);
                if peer.step == cx.me.step {
                    cx.emit(Event::Note(Note::Blocked { from: cx.me.node, to: peer.node }));
                }
            }

            Input::Spawned { ticket, rank, result } => self.steps.spawned(cx, ticket, rank, result),
            Input::SpawnedBy { parent, it_waits } => self.steps.spawned_by(cx, parent, it_waits),
            Input::Introduced(introduction) => self.steps.introduced(cx, introduction),
            Input::IntroductionsSent(reached) => self.steps.introductions_sent(cx, reached),
        }
    }

    fn serve(&mut self, ticket: Ticket, request: Request) {
        let cx = &mut self.cx;
        cx.unanswered.insert(ticket);
        if let Some(step) = cx.steps.first_unknown(request.steps()).filter(|_| cx.status.serves_ranks()) {
            return self.steps.hold(cx, step, Held::Request(ticket, request));
        }
        match request {
            // A rank's last lines often explain its exit, so they are printed even while the step ends.
            Request::Log(reports) => cx.output(Output::Log(ticket, reports)),
            _ if cx.status.has_finished() => cx.answer(ticket, Err(Failure::Ending)),
            Request::Abort { rank, status, message } => {
                self.lifecycle.abort(cx, ticket, rank, status, &message)
            }
            // The rank is about to be killed. It might take any answer, even an error, for success.
            _ if !cx.status.serves_ranks() => {}

            Request::Collective(call) => self.collectives.enter(cx, ticket, call),
            Request::Fetch { proc, packed_key, refresh, timeout } => {
                self.dmodex.get(cx, ticket, proc, packed_key, refresh, timeout)
            }
            Request::Publish { rank, pairs, range, persistence } => {
                self.pubsub.client.publish(cx, ticket, rank, pairs, range, persistence)
            }
            Request::Lookup { rank, lookup } => self.pubsub.client.lookup(cx, ticket, rank, lookup),
            Request::Unpublish { rank, keys, range } => {
                self.pubsub.client.unpublish(cx, ticket, rank, &keys, range)
            }
            Request::Notify { event, whole_job } => self.events.notify(cx, ticket, event, whole_job),
            Request::Signal { ranks, signal } => {
                self.events.signal(cx, cx.me, ranks, signal);
                cx.answer(ticket, Ok(Reply::Done))
            }
            Request::Tasks { local_only } => self.diagnosis.proc_tables.query(cx, ticket, local_only),
            Request::Namespaces => cx.answer(ticket, Ok(Reply::Namespaces(cx.steps.namespaces()))),
            Request::FindStep(_) => cx.answer(ticket, Ok(Reply::Done)),
            Request::TimeLeft => cx.output(Output::AskTimeLeft(ticket)),
            Request::Spawn { rank, programs, oversubscribe } => {
                self.steps.spawn(cx, ticket, rank, programs, oversubscribe)
            }
            Request::Adopt(child) => self.steps.adopt(cx, ticket, child),
        }
    }

    fn receive(&mut self, from: Peer, message: Message) {
        match admission::admit(&self.cx, from, message) {
            Disposition::Accept(message) => self.deliver(from, message),
            Disposition::Hold(step, message) => {
                self.steps.hold(&mut self.cx, step, Held::Message(from, message))
            }
            Disposition::TurnAway => {
                self.cx.send(from, Message::HeadMessage(HeadMessage::StepExit { clean: false }))
            }
            Disposition::Drop => {}
        }
    }

    fn deliver(&mut self, from: Peer, message: Message) {
        if let Some(message) = message.optional() {
            return self.deliver_optional(from, message);
        }
        let (cx, stalls) = (&mut self.cx, &mut self.diagnosis.stalls);
        match message {
            Message::Arrive { signature, serial, contribution } => {
                self.collectives.arrive(cx, from, signature, serial, contribution)
            }
            Message::Withdraw { signature, serial } => self.collectives.withdraw(cx, from, signature, serial),
            Message::Withdrawn { serial } => self.collectives.withdrawn(cx, from, serial),
            Message::Release { serial, release } => self.collectives.release(cx, from, serial, release),
            Message::Chunk { round, spans, data } => self.collectives.chunk(cx, round, Chunk { spans, data }),

            Message::StallNotice { signature, urgent } => stalls.notice(cx, signature, urgent),
            Message::StallProbe { signature, probe, budget } => {
                stalls.probed(cx, self.collectives.registry(), from, signature, probe, budget)
            }
            Message::StallReply { signature, probe, stall } => {
                stalls.reply(cx, from, signature, probe, stall)
            }
            Message::CycleProbe { path, probe, next } => stalls.cycle_probe(cx, path, probe, &next),
            Message::Cycle { signature, cycle } => stalls.cycle_found(cx, signature, cycle),
            Message::Print { report, descending } => self.diagnosis.reports.print(cx, report, descending),

            Message::Fetch { id, request } => self.dmodex.fetch(cx, from, id, request),
            Message::Fetched { id, result } => self.dmodex.fetched(cx, id, result),
            Message::SlowGet(get) => self.dmodex.trace_slow_get(cx, get),

            Message::Ping => self.peers.answer_ping(cx, from),
            Message::Pong => {}
            Message::Done => self.peers.child_done(cx, from),
            Message::Broadcast(broadcast) => self.hear(from, broadcast),
            Message::Routed { from, to, message, .. } if to == cx.me => self.deliver_routed(from, message),
            Message::Routed { from, to, hops, message } => self.peers.forward(cx, from, to, hops, message),

            Message::FindStep(step) => {
                cx.send(from, Message::StepFound(step, cx.steps.descriptor(step).cloned()))
            }
            Message::StepFound(step, descriptor) => self.steps.found(cx, step, descriptor),
            Message::HeadMessage(message) => self.deliver_from_head(from, message),
        }
    }

    fn deliver_optional(&mut self, from: Peer, message: Optional) {
        let (cx, diagnosis) = (&mut self.cx, &mut self.diagnosis);
        match message {
            Optional::SampleStacks { id, budget } => {
                diagnosis.surveys.start(cx, Asker::Peer(from, id), SurveySubject::StepStacks, budget)
            }
            Optional::Stacks { id, stacks } => {
                diagnosis.surveys.take_answer(cx, from, id, Inspection { ranks: Vec::new(), stacks })
            }
            Optional::StacksWanted => diagnosis.stack_reports.wanted(cx, &mut diagnosis.surveys),
            Optional::StacksShown => diagnosis.stack_reports.shown(cx, from),
            Optional::Signal { ranks, signal } => self.events.signal(cx, from, ranks, signal),
            Optional::Note(note) => diagnosis.recorder.hear(cx, from, note),
            Optional::Pushed { rank, epoch, life, data } => {
                self.dmodex.snapshots.keep_pushed(cx, rank, Snapshot { epoch, data: data.into() }, life)
            }
        }
    }

    fn deliver_routed(&mut self, from: Peer, message: Routed) {
        let cx = &mut self.cx;
        match message {
            Routed::Name { id, request } => self.pubsub.head.serve(cx, (from, id), request),
            Routed::NameReply { id, result } => self.pubsub.client.reply(cx, id, result),
            Routed::NameRead(name) => self.pubsub.client.forget(name),
            Routed::NameWaits(waited) => self.pubsub.client.watch_route(cx, waited),
            Routed::ProcTable { id } => self.diagnosis.proc_tables.send_rows(cx, from, id),
            Routed::ProcTableReply { id, tasks } => self.diagnosis.proc_tables.take_rows(cx, from, id, tasks),
            Routed::Introduced(introduction) => self.steps.introduced(cx, introduction),
            Routed::Connection { step, connected } => self.steps.set_connected(cx, step, connected),
            Routed::NotifyJob(notification) => self.steps.notify_all(cx, notification),
        }
    }

    fn deliver_from_head(&mut self, from: Peer, message: HeadMessage) {
        let cx = &mut self.cx;
        match message {
            HeadMessage::Welcome { descriptor, names } => self.steps.welcomed(cx, from, descriptor, names),
            HeadMessage::StepExit { clean } => self.steps.head_left(cx, from.step, clean),
            HeadMessage::Published(names) => self.pubsub.head.add_copies(cx, from.step, names),
            HeadMessage::Removed(ids) => self.pubsub.head.remove_copies(from.step, ids),
            HeadMessage::NameRead(id) => self.pubsub.head.own_name_read(cx, id),
            HeadMessage::Event(notification) => cx.broadcast(Broadcast::Event(notification)),
        }
    }

    /// The part that a broadcast is for says whether it is news. Only then does it travel on.
    fn hear(&mut self, from: Peer, broadcast: Broadcast) {
        let cx = &mut self.cx;
        let is_news = match &broadcast {
            Broadcast::NeverConnected(proc, exit) => self.lifecycle.hear_never_connected(cx, *proc, *exit),
            Broadcast::RankLost(proc, loss) => self.lifecycle.hear_rank_lost(cx, *proc, *loss),
            Broadcast::Cancelled { sign, victim } => self.lifecycle.hear_cancelled(cx, *sign, *victim),
            Broadcast::Abort => self.lifecycle.hear_abort(cx),
            Broadcast::Over => self.lifecycle.hear_over(cx),
            Broadcast::NodeLost { peer, had_finished } => self.peers.hear_node_lost(cx, *peer, *had_finished),
            Broadcast::Refused(signature, failure) => self.collectives.hear_refusal(cx, signature, failure),
            Broadcast::Event(notification) => self.events.hear(cx, notification),
            Broadcast::StepEnded { step, clean } => self.steps.hear_step_ended(cx, *step, *clean),
        };
        self.dispatch_events();
        if is_news {
            self.peers.pass_on(&mut self.cx, from, &broadcast);
        }
    }

    fn sweep(&mut self) {
        while let Some(timer) = self.cx.timers.pop_due(self.cx.now) {
            self.expire(timer);
            self.dispatch_events();
        }
    }

    fn expire(&mut self, timer: Timer) {
        let (cx, stalls) = (&mut self.cx, &mut self.diagnosis.stalls);
        match timer {
            Timer::State => self.lifecycle.state_expired(cx),
            Timer::Completion => self.peers.check_completion(cx),
            Timer::Survey(id) => self.diagnosis.surveys.close(cx, id),
            // The other timers serve the ranks. They are put off, since the end may turn out to be a cancel.
            _ if !cx.status.serves_ranks() => cx.timers.set(timer, cx.next_check()),

            Timer::Round(signature) => self.collectives.check_round(cx, signature),
            Timer::Refusal(signature) => self.collectives.forget_refusal(&signature),
            Timer::LastRelease(signature, step) => self.collectives.fail_for_step(cx, &signature, step),
            Timer::Exchange(round) => self.collectives.check_exchange(cx, round),
            Timer::Get(ticket) => self.dmodex.check_get(cx, ticket),
            Timer::Snapshots => self.dmodex.snapshots.forget(),
            Timer::NameRequest(id) => self.pubsub.client.check_request(cx, id),
            Timer::Lookup(node, id) => self.pubsub.head.time_out(cx, (node, id)),
            Timer::Search => self.steps.check_search(cx),
            Timer::Descriptor => self.steps.check_held(cx),
            Timer::StepExit { step, clean } => self.steps.declare_ended(cx, step, clean),
            Timer::LingeringAbort => self.lifecycle.end_lingering_abort(cx),
            Timer::Unfinalized => self.lifecycle.judge_unfinalized_exit(cx),
            Timer::NeverConnected => self.lifecycle.announce_never_connected(cx),
            Timer::StallCheck(signature) => stalls.check(cx, self.collectives.registry(), signature),
            Timer::StallProbe(signature) => stalls.close_probe(cx, signature),
            Timer::ProcTable(id) => self.diagnosis.proc_tables.close(cx, id),
            Timer::StartUp => self.diagnosis.start_up.check(cx, stalls),
            Timer::LocalWaits => self.diagnosis.local_waits.ask(cx),
            Timer::HeldEnd => self.diagnosis.stack_reports.release_end(cx),
            Timer::TimeLimit => cx.output(Output::AskTimeLimit),
        }
    }

    fn dispatch_events(&mut self) {
        for event in mem::take(&mut self.cx.events) {
            self.dispatch(event);
            self.dispatch_events();
        }
    }

    fn dispatch(&mut self, event: Event) {
        let cx = &mut self.cx;
        match event {
            Event::Broadcast(broadcast) => self.hear(self.cx.me, broadcast),
            Event::Report(report) => self.diagnosis.reports.send(cx, report),
            Event::Undelivered(report) => self.diagnosis.reports.print(cx, report, false),
            Event::Answered(ticket, result) => {
                if matches!(result, Ok(Reply::Names(_))) {
                    self.dmodex.ranks_heard(cx);
                }
                cx.output(Output::Answer(ticket, result))
            }
            Event::Fault(text) => self.lifecycle.fault(cx, text),
            Event::Loss { failure, needed_by } => self.lifecycle.act_on_loss(cx, failure, needed_by),

            Event::RanksNotified => self.dmodex.ranks_heard(cx),
            Event::RankExited(proc) => {
                self.dmodex.rank_exited(cx, proc.rank);
                self.pubsub.client.rank_exited(cx, proc.rank);
                self.diagnosis.stalls.rank_exited(cx, proc);
                self.diagnosis.local_waits.rank_exited(cx, proc.rank);
            }
            Event::RankLost(proc, loss) => self.collectives.rank_lost(cx, proc, loss),
            Event::NodeLost { peer, had_finished, head_changed } => {
                self.lifecycle.node_lost(cx, peer, had_finished);
                self.collectives.node_lost(cx, peer);
                self.pubsub.client.node_lost(cx, head_changed);
                self.steps.node_lost(cx, peer, head_changed);
                self.dmodex.node_lost(cx);
            }
            Event::CutOff => {
                self.peers.announce_leaving(cx);
                self.lifecycle.hear_over(cx);
            }
            Event::Exiting => self.steps.announce_exit(cx),

            Event::Awaiting(peer, reason) => self.peers.watch(cx, peer, reason),
            Event::Probed(peer) => self.peers.expect_reply(cx, peer),
            Event::HopChecked(get) => self.dmodex.explain_slow_get(cx, get),
            Event::TimedOut { silent, culprit, line } => self.peers.timed_out(cx, silent, culprit, line),
            Event::EndsByTimeout(line) => {
                self.diagnosis.stack_reports.timed_out(cx, &mut self.diagnosis.surveys, line)
            }
            Event::LongWait => self.diagnosis.stack_reports.long_wait(cx, &mut self.diagnosis.surveys),
            Event::StacksSampled(stacks) => self.diagnosis.stack_reports.sampled(cx, &stacks),

            Event::Note(note) => self.diagnosis.recorder.note(cx, note),
            Event::Blamed(blame) => self.diagnosis.recorder.blame(blame),
            Event::Ending { cause, code } => self.diagnosis.recorder.ending(cause, code),

            Event::CollectiveAwaited(signature) => self.lifecycle.share_loss(cx, &signature.set),
            Event::RoundStalled(signature, tree) => self.diagnosis.stalls.start(cx, &signature, tree),
            Event::RoundBroken(signature, failure) => self.collectives.break_round(cx, &signature, &failure),
            Event::RoundRefused(signature, failure) => self.collectives.refuse(cx, signature, failure),
            Event::RoundClosed(signature) => self.diagnosis.stalls.stop(cx, &signature),
            Event::CollectiveDone { signature, entered, last } => {
                self.diagnosis.recorder.collective_done(cx, &signature, last);
                self.dmodex.collective_done(cx, &signature, entered);
                self.steps.collective_done(cx, &signature);
                self.peers.collective_done(cx, &signature.set);
            }
            Event::CallFailed { signature, ticket, failure } => {
                self.lifecycle.fail_call(cx, &signature, ticket, failure)
            }

            Event::SearchNeeded => self.steps.search_unless_recent(cx),
            Event::SearchEnded => self.pubsub.head.search_ended(cx),
            Event::Resumed(Held::Request(ticket, _)) if cx.status.all_tasks_ended() => {
                cx.answer(ticket, Err(Failure::Ending))
            }
            Event::Resumed(Held::Request(ticket, request)) => self.serve(ticket, request),
            Event::Resumed(Held::Message(from, message)) => self.receive(from, message),
            Event::WelcomeDue(step) => {
                self.steps.welcome(cx, step, self.pubsub.head.shared_names(cx.me.step))
            }
            Event::Welcomed(step, names) => self.pubsub.head.add_copies(cx, step, names),
            Event::HeadLeft(step) => self.pubsub.head.drop_copies(step),
            Event::StepEnded { descriptor, clean } => {
                self.collectives.step_ended(cx, descriptor.id, clean);
                self.dmodex.step_ended(cx, descriptor.id);
                self.pubsub.head.step_ended(cx, &descriptor);
                self.lifecycle.step_ended(cx, &descriptor, clean);
            }
            Event::StepForgotten(step) => {
                self.peers.forget_step(cx, step);
                self.steps.forget(cx, step);
            }
        }
    }
}
