//! Direct modex. A request travels along the step's tree, and each node on the way treats it as its
//! own: like requests merge, and the answer is kept for a moment for those that follow.

use super::{Engine, Output, Reply, ServerState, Ticket, Timer, routes::Routes, saved::NotSaved};
use crate::step::{Failure, Peer, Proc, Rank, StepId, limits};
use crate::wire::{Broadcast, GetRequest, Message, Report, Snapshot};
use bytes::Bytes;
use rustc_hash::FxHashMap;
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// Ranks may agree on new data by means that we cannot see, so snapshots are kept only this long.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(1);
const LONGEST_PACKED_KEY: usize = 64;

#[derive(Clone, Copy)]
enum Asker {
    Local(Ticket),
    Remote(Peer, u64),
}

/// One request that has gone on to the next hop, or to the local libpmix.
struct Errand {
    asker: Asker,
    want: GetRequest,
    via: Peer,
    since: Instant,
    /// Later requests, which take the answer if it suits them.
    followers: Vec<(Asker, GetRequest)>,
}

struct LocalWait {
    proc: Proc,
    since: Instant,
    deadline: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Modex {
    errands: BTreeMap<u64, Errand>,
    latest_errand: FxHashMap<Proc, u64>,
    waiting: usize,
    local: FxHashMap<Ticket, LocalWait>,
    snapshots: FxHashMap<Proc, Snapshot>,
    snapshot_bytes: usize,
    /// Fences over the whole step that this node has passed.
    epoch: u64,
    /// When another collective last made promises that the epoch does not show.
    synchronised_otherwise: Option<Instant>,
}

impl Modex {
    pub fn is_idle(&self) -> bool {
        self.errands.is_empty() && self.local.is_empty()
    }

    /// It covers the collectives that had ended when it was entered. Calls that do not block may overlap.
    pub fn passed_whole_step_fence(&mut self, entered: Instant) {
        self.epoch += 1;
        self.synchronised_otherwise.take_if(|at| *at < entered);
    }

    pub fn passed_other_collective(&mut self, now: Instant) {
        self.synchronised_otherwise = Some(now);
    }

    pub fn forget_snapshots(&mut self) {
        (self.snapshots, self.snapshot_bytes) = (FxHashMap::default(), 0);
    }
}

/// Whether a snapshot that was not taken for this request still answers it.
fn suits(snapshot: &Snapshot, want: &GetRequest) -> bool {
    let holds = |key: &Bytes| memchr::memmem::find(&snapshot.data.joined(), key).is_some();
    !want.fresh && snapshot.epoch >= want.epoch && want.packed_key.as_ref().is_some_and(holds)
}

impl Engine {
    pub(super) fn fetch(
        &mut self,
        ticket: Ticket,
        proc: Proc,
        packed_key: Option<Bytes>,
        refresh: bool,
        timeout: Option<Duration>,
    ) {
        let fresh = refresh || self.modex.synchronised_otherwise.is_some() || proc.step != self.me.step;
        let deadline = timeout.and_then(|timeout| self.now.checked_add(timeout));
        let next_look = self.now + self.look_interval();
        self.modex.local.insert(ticket, LocalWait { proc, since: self.now, deadline });
        self.timers.set(Timer::Fetch(ticket), deadline.map_or(next_look, |deadline| deadline.min(next_look)));
        self.pursue(Asker::Local(ticket), GetRequest { proc, packed_key, epoch: self.modex.epoch, fresh });
    }

    pub(super) fn fetch_for(&mut self, from: Peer, id: u64, mut want: GetRequest) {
        // The key only lets a kept snapshot answer, and a waiting request must stay small.
        want.packed_key.take_if(|key| key.len() > LONGEST_PACKED_KEY);
        self.pursue(Asker::Remote(from, id), want);
    }

    fn pursue(&mut self, asker: Asker, mut want: GetRequest) {
        let host = match self.world.host_of(want.proc) {
            None => return self.deliver(asker, Err(Failure::NotFound)),
            Some(host) if self.routes.is_dead(host) => {
                return self.deliver(asker, Err(Failure::NodeLost(host)));
            }
            Some(host) => host,
        };
        if let Some(snapshot) = self.modex.snapshots.get(&want.proc).filter(|snapshot| suits(snapshot, &want))
        {
            return self.deliver(asker, Ok(snapshot.clone()));
        }
        if self.modex.waiting >= limits::WAITING_REQUESTS {
            return self.deliver(asker, Err(Failure::TooManyRequests(self.me)));
        }
        self.modex.waiting += 1;
        let latest = self.modex.latest_errand.get(&want.proc).and_then(|id| self.modex.errands.get_mut(id));
        // While routes change, a request may come back to where it has been, and must not wait for itself.
        let is_return = |errand: &Errand| matches!(asker, Asker::Remote(from, _) if from == errand.via);
        let can_follow = |errand: &&mut Errand| {
            !want.fresh && want.packed_key.is_some() && errand.want.epoch >= want.epoch && !is_return(errand)
        };
        if let Some(errand) = latest.filter(can_follow) {
            return errand.followers.push((asker, want));
        }
        let (id, via) = (self.next_number(), self.routes.next_hop(host));
        if via == self.me {
            want.epoch = want.epoch.max(self.modex.epoch);
        } else {
            self.send(via, Message::Fetch { id, want: want.clone() });
        }
        let rank = want.proc.rank;
        self.modex.latest_errand.insert(want.proc, id);
        self.modex.errands.insert(id, Errand { asker, want, via, since: self.now, followers: Vec::new() });
        if via == self.me {
            self.read_local(id, rank);
        }
    }

    fn read_local(&mut self, id: u64, rank: Rank) {
        if self.server != ServerState::Ended {
            let last_chance = self.ranks.loss(rank).is_some();
            return self.outputs.push_back(Output::ReadLocal { id, rank, last_chance });
        }
        let Some(errand) = self.modex.errands.get(&id) else { return };
        let data = self.saved.read(rank, errand.want.packed_key.as_ref()).unwrap_or_else(|NotSaved| {
            let who = self.world.proc(Proc { step: self.me.step, rank });
            self.say(Report::once(format!(
                "a get from {who} fails: its PMIx server ended before the data was saved"
            )));
            None
        });
        self.local_data(id, data);
    }

    pub(super) fn server_ended(&mut self) {
        self.server = ServerState::Ended;
        self.reread(|_| true);
    }

    fn reread(&mut self, is_wanted: impl Fn(Rank) -> bool) {
        let local = self.modex.errands.iter().filter(|(_, errand)| errand.via == self.me);
        let waiting: Vec<_> = local
            .map(|(&id, errand)| (id, errand.want.proc.rank))
            .filter(|(_, rank)| is_wanted(*rank))
            .collect();
        for (id, rank) in waiting {
            self.read_local(id, rank);
        }
    }

    pub(super) fn local_data(&mut self, id: u64, data: Option<Bytes>) {
        let Some(epoch) = self.modex.errands.get(&id).map(|errand| errand.want.epoch) else { return };
        let result = match data {
            Some(data) if data.len() as u64 > limits::FRAME_BYTES - limits::HEADER_BYTES => {
                let failure = Failure::RankDataTooLarge(self.modex.errands[&id].want.proc);
                self.say(Report::once(self.world.cause(&failure)));
                Err(failure)
            }
            Some(data) => Ok(Snapshot { epoch, data: data.into() }),
            None => Err(Failure::NotFound),
        };
        self.fetched(id, result);
    }

    pub(super) fn fetched(&mut self, id: u64, result: Result<Snapshot, Failure>) {
        let Some(Errand { asker, want, followers, .. }) = self.take_errand(id) else { return };
        if let (Ok(snapshot), Asker::Remote(..)) = (&result, asker)
            && self.modex.snapshot_bytes + snapshot.data.len() <= limits::SNAPSHOT_BYTES
        {
            self.modex.snapshot_bytes += snapshot.data.len();
            self.modex.snapshots.insert(want.proc, snapshot.clone());
            self.timers.set_by(Timer::Snapshots, self.now + SNAPSHOT_LIFE);
        }
        self.deliver(asker, result.clone());
        for (asker, want) in followers {
            match &result {
                Ok(snapshot) if !suits(snapshot, &want) => {
                    self.pursue(asker, GetRequest { fresh: true, ..want })
                }
                _ => self.deliver(asker, result.clone()),
            }
        }
    }

    fn take_errand(&mut self, id: u64) -> Option<Errand> {
        let errand = self.modex.errands.remove(&id)?;
        self.modex.waiting -= 1 + errand.followers.len();
        if self.modex.latest_errand.get(&errand.want.proc) == Some(&id) {
            self.modex.latest_errand.remove(&errand.want.proc);
        }
        Some(errand)
    }

    fn deliver(&mut self, asker: Asker, result: Result<Snapshot, Failure>) {
        match asker {
            Asker::Remote(peer, id) => self.send(peer, Message::Fetched { id, result }),
            Asker::Local(ticket) => {
                self.modex.local.remove(&ticket);
                self.timers.cancel(&Timer::Fetch(ticket));
                self.answer(ticket, result.map(|snapshot| Reply::Data(snapshot.data)));
            }
        }
    }

    /// libpmix would wait for ever for the first commit of a rank that has gone.
    pub(super) fn reread_for_exited(&mut self, rank: Rank) {
        self.reread(|other| other == rank);
    }

    pub(super) fn fail_fetches_from(&mut self, step: StepId) {
        let stranded = self.modex.errands.iter().filter(|(_, errand)| errand.want.proc.step == step);
        for id in stranded.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fetched(id, Err(Failure::StepGone(step)));
        }
    }

    pub(super) fn reroute_fetches(&mut self) {
        let has_died =
            |routes: &Routes, asker| matches!(asker, Asker::Remote(peer, _) if routes.is_dead(peer));
        let is_stranded =
            |errand: &Errand| self.routes.is_dead(errand.via) || has_died(&self.routes, errand.asker);
        let stranded = self.modex.errands.iter().filter(|(_, errand)| is_stranded(errand));
        let stranded: Vec<_> = stranded.map(|(&id, _)| id).collect();
        for errand in stranded.into_iter().filter_map(|id| self.take_errand(id)).collect::<Vec<_>>() {
            for (asker, want) in [(errand.asker, errand.want)].into_iter().chain(errand.followers) {
                if !has_died(&self.routes, asker) {
                    self.pursue(asker, want);
                }
            }
        }
    }

    fn give_up_fetch(&mut self, ticket: Ticket) {
        let is_for_it_alone = |errand: &Errand| {
            matches!(errand.asker, Asker::Local(asker) if asker == ticket) && errand.followers.is_empty()
        };
        if let Some((&id, _)) = self.modex.errands.iter().find(|(_, errand)| is_for_it_alone(errand)) {
            self.take_errand(id);
        }
        self.deliver(Asker::Local(ticket), Err(Failure::Timeout));
    }

    pub(super) fn fetch_timer(&mut self, ticket: Ticket) {
        let Some(&LocalWait { proc, since, deadline }) = self.modex.local.get(&ticket) else { return };
        if deadline.is_some_and(|deadline| deadline <= self.now) {
            return self.give_up_fetch(ticket);
        }
        let (waited, timeout) = (self.now - since, self.settings.timeout);
        // A silent hop gets the whole timeout, after which recovery may find another route.
        let silence =
            self.hop_towards(proc).map_or(Duration::ZERO, |hop| self.liveness.silence(hop, self.now));
        let hop_has_time = !silence.is_zero() && (silence < timeout || self.settings.recover);
        let failed = deadline.is_none() && waited >= timeout && !hop_has_time;
        // A caller with a timeout of its own expects to wait, so that is no stall.
        self.trace(proc, if deadline.is_none() { waited } else { Duration::ZERO }, failed);
        if failed {
            return self.give_up_fetch(ticket);
        }
        if self.modex.local.contains_key(&ticket) {
            let next_look = self.now + self.look_interval();
            self.timers
                .set(Timer::Fetch(ticket), deadline.map_or(next_look, |deadline| deadline.min(next_look)));
        }
    }

    fn hop_towards(&self, proc: Proc) -> Option<Peer> {
        self.world.host_of(proc).map(|host| self.routes.next_hop(host)).filter(|&hop| hop != self.me)
    }

    pub(super) fn trace(&mut self, proc: Proc, waited: Duration, failed: bool) {
        // A request that has only just come was held up elsewhere, and is about to be answered.
        let is_stuck =
            |errand: &Errand| errand.want.proc == proc && self.now - errand.since >= self.look_interval() / 2;
        let latest = self.modex.latest_errand.get(&proc).map(|id| &self.modex.errands[id]);
        if !latest.into_iter().chain(self.modex.errands.values()).any(is_stuck) {
            return;
        }
        let hop = self.hop_towards(proc);
        if let Some(hop) = hop {
            let silence = self.silence_of(hop);
            // The hop was first pinged a look or two after the get began.
            let head_start = if failed { 3 * self.look_interval() } else { Duration::ZERO };
            if !silence.is_zero() && silence + head_start >= self.settings.timeout && self.settings.recover {
                return self.spread(Broadcast::NodeLost { peer: hop, had_finished: false });
            } else if silence < self.look_interval() / 2 {
                return self.send(hop, Message::SlowGet { proc, waited, failed });
            }
        }
        let is_unread = hop.is_none() && self.server_is_behind();
        let text = self.world.fetch_waits(proc, waited, hop, is_unread);
        if failed {
            self.say(Report::on(format!("failed get from {proc:?}"), text + "; it fails"));
            // This also frees the nodes on the way.
            let is_lost = |errand: &Errand| errand.want.proc == proc && Some(errand.via) == hop;
            let lost: Vec<_> =
                self.modex.errands.iter().filter(|(_, errand)| is_lost(errand)).map(|(&id, _)| id).collect();
            lost.into_iter().for_each(|id| self.fetched(id, Err(Failure::Timeout)));
        } else if !is_unread && self.settings.stall_report.is_some_and(|stall| waited >= stall) {
            let topic = hop.map_or_else(|| format!("slow get from {proc:?}"), |hop| self.silence_topic(hop));
            self.say(Report::on(topic, text));
        }
    }
}
