//! Names ranks, nodes, collectives and failures in the user's words.

use crate::engine::steps::table::StepTable;
use crate::step::{
    Exit, Failure, Kind, Loss, Peer, Proc, ProcSet, RankSet, Signature, StepId, hostlist, limits,
    text::{counted, one_line},
};
use crate::wire::{MissingNode, RankState, Report, StallReport, Wait};
use std::{collections::BTreeSet, time::Duration};

const LONGEST_LIST: usize = 200;
const LISTED_WAITS: usize = 16;

pub struct Wording<'a>(pub &'a StepTable);

impl Wording<'_> {
    pub fn node(&self, peer: Peer) -> String {
        let name = self.0.layout(peer.step).and_then(|layout| layout.name(peer.node));
        name.map_or_else(|| format!("node {}", peer.node), |name| one_line(name, LONGEST_LIST))
    }

    pub fn proc(&self, proc: Proc) -> String {
        let rank = self.ranks(proc.step, &[proc.rank].into_iter().collect());
        self.0.host_of(proc).map_or_else(|| rank.clone(), |host| format!("{rank} on {}", self.node(host)))
    }

    pub fn ranks(&self, step: StepId, ranks: &RankSet) -> String {
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        let of_step = if step == self.0.own().id { String::new() } else { format!(" of step {step}") };
        format!("{noun} {}{of_step}", one_line(&ranks.to_string(), LONGEST_LIST))
    }

    fn set(&self, set: &ProcSet) -> String {
        if set == self.0.everyone() && set.len() > 1 {
            return format!("all {} ranks", set.len());
        }
        set.parts().iter().map(|(step, ranks)| self.ranks(*step, ranks)).collect::<Vec<_>>().join(" and ")
    }

    pub fn collective(&self, signature: &Signature) -> String {
        let what = match &signature.kind {
            Kind::Fence => "a fence".into(),
            Kind::Barrier(_) => "a PMI barrier".into(),
            Kind::Ring => "a PMI ring exchange".into(),
            Kind::Connect => "a connect".into(),
            Kind::Disconnect => "a disconnect".into(),
            Kind::Construct(name) => {
                format!("the construction of group \"{}\"", one_line(name, LONGEST_LIST))
            }
            Kind::Destruct(name) => format!("the destruction of group \"{}\"", one_line(name, LONGEST_LIST)),
        };
        format!("{what} over {}", self.set(&signature.set))
    }

    pub fn cause(&self, failure: &Failure) -> String {
        match failure {
            Failure::RankLost(proc, loss) => format!("{} {}", self.proc(*proc), fate(*loss)),
            Failure::NodeLost(peer) if self.0.descriptor(peer.step).is_none() => {
                self.cause(&Failure::StepGone(peer.step))
            }
            Failure::NodeLost(peer) => {
                let ranks = self.ranks(peer.step, &self.0.procs_on(*peer).map(|proc| proc.rank).collect());
                format!(
                    "node {} is lost with {ranks}: its slurmstepd has gone or stopped answering",
                    self.node(*peer)
                )
            }
            Failure::StepGone(step) => format!("step {step} has ended"),
            Failure::Incomplete(peer) => {
                format!("a rank on {} disconnected from PMIx while others gathered", self.node(*peer))
            }
            Failure::Timeout => "the caller's PMIX_TIMEOUT passed".into(),
            Failure::CollectMismatch { collecting, not_collecting } => {
                let (yes, no) = (self.node(*collecting), self.node(*not_collecting));
                format!("the nodes disagree: {yes} collects data (PMIX_COLLECT_DATA) and {no} does not")
            }
            Failure::MembershipMismatch(one, other) => {
                format!("{} and {} disagree about its members", self.node(*one), self.node(*other))
            }
            Failure::NoSuchRank(proc) => format!("there is no {}", self.proc(*proc)),
            Failure::NotAMember => "the caller is not a member".into(),
            Failure::ForeignNamespace => "it names a namespace that is not this job's".into(),
            Failure::Unsupported => "it requires a directive that Fenceline does not know".into(),
            Failure::NoSuchGroup => "there is no such group".into(),
            Failure::OutOfContextIds(peer) => format!(
                "{} has run out of context ids; destruct groups, or raise SLURM_PMIX_MAX_GROUPS",
                self.node(*peer)
            ),
            Failure::DuplicateName => "the name is published already".into(),
            Failure::TooManyNames => {
                format!("the step's published names are past the limit of {} bytes", limits::NAME_BYTES)
            }
            Failure::SpawnFailed => "the spawn failed".into(),
            Failure::NotFound => "it was not found".into(),
            Failure::TooLarge { bytes } => {
                format!("its {bytes} bytes are past the limit of {}", limits::COLLECTIVE_BYTES)
            }
            Failure::RankDataTooLarge(proc) => {
                let limit = limits::FRAME_BYTES - limits::HEADER_BYTES;
                format!("the data of {} is past the limit of {limit} bytes for a get", self.proc(*proc))
            }
            Failure::TooManyEarlyRounds(peer) => {
                let (count, bytes) = (limits::EARLY_ROUNDS, limits::EARLY_BYTES);
                let limit =
                    format!("{count} collectives or {bytes} bytes that others have entered and it has not");
                self.past_limit(*peer, &limit)
            }
            Failure::TooManyRequests(peer) => {
                let (count, bytes) = (limits::WAITING_REQUESTS, limits::WAITING_NAME_BYTES);
                self.past_limit(
                    *peer,
                    &format!("{count} waiting requests, or {bytes} bytes of waiting names"),
                )
            }
            Failure::TooManyCalls(peer) => {
                let count = limits::QUEUED_CALLS;
                self.past_limit(*peer, &format!("{count} calls that wait for srun or Slurm's controller"))
            }
            Failure::MixedProtocols => {
                "some ranks speak PMI and others PMIx; build all of a step's programs with one MPI".into()
            }
            Failure::Ending => "the step is ending".into(),
        }
    }

    pub fn loss(&self, failure: &Failure, needed_by: Option<&Signature>) -> Report {
        let cause = match failure {
            Failure::StepGone(step) => {
                format!("step {step}, which step {} is connected to, was aborted or killed", self.0.own().id)
            }
            _ => self.cause(failure),
        };
        match needed_by {
            Some(signature) => {
                Report::on(&cause, format!("{cause}; {} needs it", self.collective(signature)))
            }
            None => Report::once(cause),
        }
    }

    pub fn past_limit(&self, node: Peer, limit: &str) -> String {
        format!("{} is past its limit of {limit}", self.node(node))
    }

    pub fn no_answer(&self, waiter: &str, waited: Duration, silent: Peer) -> String {
        format!("{waiter} has waited {} s for {}, which does not answer", waited.as_secs(), self.node(silent))
    }

    /// Each neighbour of a silent node notices it, and the user needs to hear that once.
    pub fn silence_topic(&self, peer: Peer) -> String {
        format!("silence of {}", self.node(peer))
    }

    /// Its topic is the cause, so a loss that has been reported is not reported again.
    pub fn collective_failed(&self, signature: &Signature, failure: &Failure) -> Report {
        let cause = self.cause(failure);
        Report::on(&cause, format!("{} failed: {cause}", self.collective(signature)))
    }

    pub fn stalled(&self, signature: &Signature, stall: &StallReport, cycle: Option<&[Wait]>) -> String {
        let seconds = stall.waited.unwrap_or_default().as_secs();
        format!(
            "{} has waited {seconds} s for {}",
            self.collective(signature),
            self.awaited(&signature.set, stall, cycle)
        )
    }

    pub fn timed_out(
        &self,
        signature: &Signature,
        timeout: Duration,
        stall: &StallReport,
        cycle: Option<&[Wait]>,
    ) -> String {
        format!(
            "{} timed out after {} s, waiting for {}",
            self.collective(signature),
            timeout.as_secs(),
            self.awaited(&signature.set, stall, cycle)
        )
    }

    /// `is_unread`: the rank's server has yet to read what it sent.
    pub fn get_waits(
        &self,
        proc: Proc,
        waited: Duration,
        silent_hop: Option<Peer>,
        is_unread: bool,
    ) -> String {
        let why = match silent_hop {
            Some(hop) => format!("and {} is silent", self.node(hop)),
            None if is_unread => "whose PMIx server is busy".into(),
            None => "which has committed no data".into(),
        };
        format!("a get has waited {} s for {}, {why}", waited.as_secs(), self.proc(proc))
    }

    pub fn lookup_waits(&self, proc: Proc, key: &[u8], waited: Duration) -> String {
        let key = one_line(&String::from_utf8_lossy(key), LONGEST_LIST);
        format!("{} has waited {} s for someone to publish \"{key}\"", self.proc(proc), waited.as_secs())
    }

    /// A node lists only some of its connected members if the others seem to have called.
    pub fn state(&self, missing: &MissingNode, set: &ProcSet) -> String {
        match missing.state {
            RankState::Connected if missing.ranks != self.0.members_on(missing.peer, set) => {
                "likely late".into()
            }
            state => state.to_string(),
        }
    }

    /// `missing` has the node's other ranks, by their states.
    pub fn local_wait(
        &self,
        node: Peer,
        waiting: &RankSet,
        waited: Duration,
        missing: &[(RankSet, &str)],
        has_timed_out: bool,
    ) -> String {
        let on_node = |ranks| format!("{} on {}", self.ranks(node.step, ranks), self.node(node));
        let missing = missing.iter().filter(|(ranks, _)| !ranks.is_empty());
        let missing = Vec::from_iter(missing.map(|(ranks, state)| format!("{} ({state})", on_node(ranks))));
        let (verb, seconds) =
            (if has_timed_out { "timed out after" } else { "has waited" }, waited.as_secs());
        let start = format!("a call of {} {verb} {seconds} s", on_node(waiting));
        if missing.is_empty() {
            format!("{start}; likely deadlock: all the node's ranks wait, in different calls")
        } else {
            format!("{start}, likely in a fence that needs {}", missing.join(" or "))
        }
    }

    pub fn task_ended(&self, proc: Proc, exit: Exit) -> String {
        format!("{} {}", self.proc(proc), ended(exit))
    }

    /// Of the own step's ranks.
    pub fn nodes_of(&self, ranks: &RankSet) -> String {
        let layout = &self.0.own().layout;
        let nodes = BTreeSet::from_iter(ranks.iter().filter_map(|rank| layout.node_of(rank)));
        hostlist::fold(nodes.into_iter().filter_map(|node| layout.name(node)))
    }

    fn awaited(&self, set: &ProcSet, stall: &StallReport, cycle: Option<&[Wait]>) -> String {
        let alike = |a: &MissingNode, b: &MissingNode| {
            a.peer.step == b.peer.step && self.state(a, set) == self.state(b, set)
        };
        let describe = |group: &[MissingNode]| {
            let ranks = RankSet::join(group.iter().map(|missing| missing.ranks.clone()));
            let mut peers: Vec<_> = group.iter().map(|missing| missing.peer).collect();
            peers.sort_unstable();
            let names: Vec<_> = peers.into_iter().map(|peer| self.node(peer)).collect();
            let nodes = hostlist::fold(names.iter().map(String::as_str));
            format!("{} on {nodes} ({})", self.ranks(group[0].peer.step, &ranks), self.state(&group[0], set))
        };
        let mut text = stall.missing.chunk_by(alike).map(describe).collect::<Vec<_>>().join(", ");
        if stall.unlisted > 0 {
            text += &format!(" and {}", counted(stall.unlisted as usize, "more node"));
        }
        cycle.map_or_else(|| text.clone(), |cycle| format!("{text}; likely deadlock: {}", self.cycle(cycle)))
    }

    pub fn cycle(&self, cycle: &[Wait]) -> String {
        let who =
            |wait: &Wait| format!("{} on {}", self.ranks(wait.peer.step, &wait.ranks), self.node(wait.peer));
        let mut names: Vec<_> = cycle.last().into_iter().chain(cycle).map(who).collect();
        if cycle.len() > LISTED_WAITS {
            names.splice(LISTED_WAITS..cycle.len(), [format!("{} more", cycle.len() - LISTED_WAITS)]);
        }
        names.join(" -> ")
    }
}

fn ended(exit: Exit) -> String {
    match exit {
        Exit::Code(code) => format!("exited with code {code}"),
        Exit::Signal(signal) => format!("was killed by {}", Exit::signal_name(signal)),
        Exit::Unknown => "exited".into(),
    }
}

fn fate(loss: Loss) -> String {
    match loss {
        Loss::Finished(exit) => format!("finalized and {}", ended(exit)),
        Loss::NeverConnected(exit) => format!("{} before PMIx_Init", ended(exit)),
        Loss::Unfinalized(exit @ Exit::Signal(_)) => ended(exit),
        Loss::Unfinalized(exit) => format!("{} without finalizing", ended(exit)),
        Loss::Disconnected => "disconnected from PMIx without finalizing".into(),
    }
}
