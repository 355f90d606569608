//! Direct modex: gets that the local libpmix cannot answer.
//!
//! A request travels along the step's tree, and each node on the way treats it as its own: like requests
//! merge, and the answer is kept for a moment for those that follow.

mod saved;
mod snapshots;
#[cfg(test)]
mod tests;

use super::context::Context;
use super::event::{Event, Reason};
use super::timer::Timer;
use crate::durations::SNAPSHOT_LIFE;
use crate::step::{Failure, Kind, Peer, Proc, Rank, Signature, StepId, limits};
use crate::wire::{GetRequest, Message, Report, SlowGet, Snapshot};
use bytes::Bytes;
use fenceline_common::{Reply, Ticket, channel::Command};
use rustc_hash::FxHashMap;
use saved::{NotSaved, Saved};
use snapshots::{Snapshots, suits};
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// The key only lets a kept snapshot answer, and a request that waits here must stay small.
const LONGEST_PACKED_KEY: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Requester {
    Local(Ticket),
    /// With that node's number for the request.
    Remote(Peer, u64),
}

/// A request that has gone on to the next hop, or to the local libpmix.
struct Pending {
    requester: Requester,
    request: GetRequest,
    via: Peer,
    since: Instant,
    /// Later requests, which take the answer if it suits them.
    followers: Vec<(Requester, GetRequest)>,
}

struct LocalGet {
    proc: Proc,
    since: Instant,
    deadline: Option<Instant>,
}

#[derive(Default)]
pub struct Dmodex {
    pending: BTreeMap<u64, Pending>,
    latest_for: FxHashMap<Proc, u64>,
    /// The pending requests and their followers.
    waiting: usize,
    local: FxHashMap<Ticket, LocalGet>,
    pub snapshots: Snapshots,
    /// How many fences over the whole step this node has passed. A snapshot from before the last is stale.
    epoch: u64,
    /// When local ranks last heard from others in another way, if no such fence has covered that. The epoch does not
    /// show what they have been promised since, so gets go to the rank's own node.
    heard_at: Option<Instant>,
    pub saved: Saved,
    server_has_ended: bool,
}

/// `None` if the rank is on this node, or nowhere.
fn hop_towards(cx: &Context, proc: Proc) -> Option<Peer> {
    cx.steps.host_of(proc).map(|host| cx.tree.next_hop(host)).filter(|&hop| hop != cx.me)
}

impl Dmodex {
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.local.is_empty()
    }

    pub fn collective_done(&mut self, cx: &Context, signature: &Signature, entered: Instant) {
        if signature.kind == Kind::Fence && signature.set == *cx.steps.everyone() {
            self.epoch += 1;
            // Calls that do not block may overlap, so a fence covers only what had ended when it was entered.
            self.heard_at.take_if(|at| *at < entered);
        } else {
            self.ranks_heard(cx);
        }
    }

    /// Another collective, a lookup or an event may have told a local rank that a value has been replaced.
    pub fn ranks_heard(&mut self, cx: &Context) {
        self.heard_at = Some(cx.now);
    }

    /// A local rank's get.
    pub fn get(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        proc: Proc,
        packed_key: Option<Bytes>,
        refresh: bool,
        timeout: Option<Duration>,
    ) {
        let fresh = refresh || self.heard_at.is_some() || proc.step != cx.me.step;
        let deadline = timeout.and_then(|timeout| cx.now.checked_add(timeout));
        self.local.insert(ticket, LocalGet { proc, since: cx.now, deadline });
        schedule_check(cx, ticket, deadline);
        self.serve(cx, Requester::Local(ticket), GetRequest { proc, packed_key, epoch: self.epoch, fresh });
    }

    /// A neighbour's request.
    pub fn fetch(&mut self, cx: &mut Context, from: Peer, id: u64, mut request: GetRequest) {
        request.packed_key.take_if(|key| key.len() > LONGEST_PACKED_KEY);
        self.serve(cx, Requester::Remote(from, id), request);
    }

    fn serve(&mut self, cx: &mut Context, requester: Requester, mut request: GetRequest) {
        let proc = request.proc;
        let host = match cx.steps.host_of(proc) {
            None => return self.reply(cx, requester, Err(Failure::NotFound)),
            Some(host) if cx.tree.is_dead(host) => {
                return self.reply(cx, requester, Err(Failure::NodeLost(host)));
            }
            Some(host) => host,
        };
        if let Some(snapshot) = self.snapshots.find(&request).cloned() {
            self.push_block(cx, requester, &request);
            return self.reply(cx, requester, Ok(snapshot));
        }
        if self.waiting >= limits::WAITING_REQUESTS {
            return self.reply(cx, requester, Err(Failure::TooManyRequests(cx.me)));
        }
        self.waiting += 1;
        if let Some(latest) = self.latest_for.get(&proc).and_then(|id| self.pending.get_mut(id)) {
            // While routes change, a request may come back to where it has been, and must not wait for itself.
            let has_come_back = matches!(requester, Requester::Remote(from, _) if from == latest.via);
            let may_share =
                !request.fresh && request.packed_key.is_some() && latest.request.epoch >= request.epoch;
            if may_share && !has_come_back {
                return latest.followers.push((requester, request));
            }
        }
        let (id, via) = (cx.next_number(), cx.tree.next_hop(host));
        if via == cx.me {
            request.epoch = request.epoch.max(self.epoch);
        } else {
            cx.send(via, Message::Fetch { id, request: request.clone() });
        }
        self.latest_for.insert(proc, id);
        self.pending.insert(id, Pending { requester, request, via, since: cx.now, followers: Vec::new() });
        if via == cx.me {
            self.read_local(cx, id);
        }
    }

    fn read_local(&mut self, cx: &mut Context, id: u64) {
        let Some(Pending { request: GetRequest { proc, packed_key, .. }, .. }) = self.pending.get(&id) else {
            return;
        };
        if !self.server_has_ended {
            let last_chance = cx.ranks.loss(proc.rank).is_some();
            return cx.command(Command::ReadLocal { id, rank: proc.rank, last_chance });
        }
        let data = self.saved.read(proc.rank, packed_key.as_ref()).unwrap_or_else(|NotSaved| {
            let who = cx.words().proc(*proc);
            cx.report(Report::once(format!(
                "a get from {who} fails: its PMIx server ended before the data was saved"
            )));
            None
        });
        self.local_data(cx, id, data);
    }

    pub fn local_data(&mut self, cx: &mut Context, id: u64, data: Option<Bytes>) {
        let Some(Pending { request, .. }) = self.pending.get(&id) else { return };
        let result = match data {
            Some(data) if data.len() as u64 > limits::FRAME_BYTES - limits::HEADER_BYTES => {
                let failure = Failure::RankDataTooLarge(request.proc);
                cx.report(Report::once(cx.words().cause(&failure)));
                Err(failure)
            }
            Some(data) => Ok(Snapshot { epoch: request.epoch, data: data.into() }),
            None => Err(Failure::NotFound),
        };
        self.fetched(cx, id, result);
    }

    pub fn fetched(&mut self, cx: &mut Context, id: u64, result: Result<Snapshot, Failure>) {
        let Some(Pending { requester, request, followers, .. }) = self.take(id) else { return };
        if let (Ok(snapshot), Requester::Remote(..)) = (&result, requester) {
            self.snapshots.keep(cx, request.proc, snapshot.clone(), SNAPSHOT_LIFE);
        }
        self.push_block(cx, requester, &request);
        self.reply(cx, requester, result.clone());
        for (follower, request) in followers {
            if result.as_ref().is_ok_and(|snapshot| !suits(snapshot, &request)) {
                self.serve(cx, follower, GetRequest { fresh: true, ..request });
            } else {
                self.push_block(cx, follower, &request);
                self.reply(cx, follower, result.clone());
            }
        }
    }

    /// Goes ahead of a reply, to be there when the next get is made.
    fn push_block(&mut self, cx: &mut Context, requester: Requester, request: &GetRequest) {
        if request.fresh || request.packed_key.is_none() || request.proc.step != cx.me.step {
            return;
        }
        match requester {
            Requester::Remote(peer, _) => {
                self.snapshots.push_block(cx, peer, request.proc.rank, request.epoch)
            }
            // The server uses what it is sent until its ranks next hear from others, which they may have since it asked.
            Requester::Local(_) if self.heard_at.is_some() => {}
            Requester::Local(_) => self.snapshots.push_block(cx, cx.me, request.proc.rank, self.epoch),
        }
    }

    fn select(&self, is_wanted: impl Fn(&Pending) -> bool) -> Vec<u64> {
        self.pending.iter().filter(|(_, pending)| is_wanted(pending)).map(|(&id, _)| id).collect()
    }

    fn take(&mut self, id: u64) -> Option<Pending> {
        let pending = self.pending.remove(&id)?;
        self.waiting -= 1 + pending.followers.len();
        if self.latest_for.get(&pending.request.proc) == Some(&id) {
            self.latest_for.remove(&pending.request.proc);
        }
        Some(pending)
    }

    fn reply(&mut self, cx: &mut Context, requester: Requester, result: Result<Snapshot, Failure>) {
        match requester {
            Requester::Remote(peer, id) => cx.send(peer, Message::Fetched { id, result }),
            Requester::Local(ticket) => {
                self.local.remove(&ticket);
                cx.timers.cancel(&Timer::Get(ticket));
                cx.answer(ticket, result.map(|snapshot| Reply::Data(snapshot.data)));
            }
        }
    }

    /// libpmix would wait for ever for the first commit of a rank that has gone.
    pub fn rank_exited(&mut self, cx: &mut Context, rank: Rank) {
        for id in self.select(|pending| pending.via == cx.me && pending.request.proc.rank == rank) {
            self.read_local(cx, id);
        }
    }

    pub fn server_ended(&mut self, cx: &mut Context) {
        self.server_has_ended = true;
        for id in self.select(|pending| pending.via == cx.me) {
            self.read_local(cx, id);
        }
    }

    pub fn step_ended(&mut self, cx: &mut Context, step: StepId) {
        for id in self.select(|pending| pending.request.proc.step == step) {
            self.fetched(cx, id, Err(Failure::StepGone(step)));
        }
    }

    /// Requests that went through the lost node take the new route, and its own are dropped.
    pub fn node_lost(&mut self, cx: &mut Context) {
        let has_died = |cx: &Context, requester| matches!(requester, Requester::Remote(peer, _) if cx.tree.is_dead(peer));
        let stranded = self.select(|pending| cx.tree.is_dead(pending.via) || has_died(cx, pending.requester));
        let stranded: Vec<_> = stranded.into_iter().filter_map(|id| self.take(id)).collect();
        for Pending { requester, request, followers, .. } in stranded {
            for (requester, request) in [(requester, request)].into_iter().chain(followers) {
                if !has_died(cx, requester) {
                    self.serve(cx, requester, request);
                }
            }
        }
    }

    pub fn check_get(&mut self, cx: &mut Context, ticket: Ticket) {
        let Some(&LocalGet { proc, since, deadline }) = self.local.get(&ticket) else { return };
        if deadline.is_some_and(|deadline| deadline <= cx.now) {
            return self.time_out(cx, ticket);
        }
        // A caller with a timeout of its own expects to wait, so that is no stall.
        let waited = if deadline.is_none() { cx.now - since } else { Duration::ZERO };
        // A silent hop gets the whole timeout, after which recovery may find another route.
        let silence = hop_towards(cx, proc).map_or(Duration::ZERO, |hop| cx.silence(hop));
        let hop_has_time = !silence.is_zero() && (silence < cx.settings.timeout || cx.settings.recover);
        let failed = waited >= cx.settings.timeout && !hop_has_time;
        self.trace_slow_get(cx, SlowGet { proc, waited, failed });
        if failed {
            self.time_out(cx, ticket);
        } else {
            schedule_check(cx, ticket, deadline);
        }
    }

    fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        let requester = Requester::Local(ticket);
        for id in self.select(|pending| pending.requester == requester && pending.followers.is_empty()) {
            self.take(id);
        }
        self.reply(cx, requester, Err(Failure::Timeout));
    }

    /// Each node on a slow get's route has its next hop checked on.
    pub fn trace_slow_get(&mut self, cx: &mut Context, get: SlowGet) {
        // A request that has only just come was held up elsewhere, and is about to be answered.
        let is_stuck = |pending: &Pending| {
            pending.request.proc == get.proc && cx.now - pending.since >= cx.check_interval() / 2
        };
        let latest = self.latest_for.get(&get.proc).map(|id| &self.pending[id]);
        if latest.into_iter().chain(self.pending.values()).any(is_stuck) {
            match hop_towards(cx, get.proc) {
                Some(hop) => cx.emit(Event::Awaiting(hop, Reason::Get(get))),
                None => self.explain_slow_get(cx, get),
            }
        }
    }

    /// The last node on the route that answers knows why the get waits, and says so.
    pub fn explain_slow_get(&mut self, cx: &mut Context, get: SlowGet) {
        let (SlowGet { proc, waited, failed }, hop) = (get, hop_towards(cx, get.proc));
        if let Some(hop) = hop.filter(|&hop| cx.silence(hop) < cx.check_interval() / 2) {
            return cx.send(hop, Message::SlowGet(get));
        }
        let is_unread = hop.is_none() && cx.status.server_is_behind();
        let text = cx.words().get_waits(proc, waited, hop, is_unread);
        if failed {
            cx.report(Report::on(format!("failed get from {proc:?}"), text + "; it fails"));
            // This also frees the nodes on the way.
            for id in self.select(|pending| pending.request.proc == proc && Some(pending.via) == hop) {
                self.fetched(cx, id, Err(Failure::Timeout));
            }
        } else if !is_unread && cx.settings.stall_report.is_some_and(|stall| waited >= stall) {
            let topic =
                hop.map_or_else(|| format!("slow get from {proc:?}"), |hop| cx.words().silence_topic(hop));
            cx.report(Report::on(topic, text));
        }
    }
}

fn schedule_check(cx: &mut Context, ticket: Ticket, deadline: Option<Instant>) {
    let next = cx.next_check();
    cx.timers.set(Timer::Get(ticket), deadline.map_or(next, |deadline| deadline.min(next)));
}
