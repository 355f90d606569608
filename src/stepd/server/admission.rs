//! Checks what the server sends before the engine sees it. The job's owner can make it send anything.

use crate::engine::{Request, Ticket};
use crate::step::{Budget, Rank, RankSet, Reservation, limits, text::one_line};
use fenceline_common::channel::{KnownBug, Notice};
use fenceline_common::inspection::Inspection;
use std::{collections::HashMap, time::Duration};

/// `PMIX_TIMEOUT` is a 32-bit number of seconds.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);
const LONGEST_PACKED_KEY: usize = 1024;
const LONGEST_LINE: usize = 1000;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("a message of the start-up, after that")]
    OutOfTurn,
    #[error("word of rank {0}, which is not on its node")]
    ForeignRank(Rank),
    #[error("two calls with one number")]
    RepeatedTicket,
    #[error("a call that no rank can make")]
    ImpossibleCall,
    #[error(
        "a call past the limit of {} that wait, or of {} bytes in them",
        limits::PENDING_CALLS,
        limits::PENDING_CALL_BYTES
    )]
    TooManyCalls,
}

pub struct Admission {
    namespace: String,
    local_ranks: RankSet,
    /// The calls that wait for their answers.
    pending: HashMap<Ticket, Reservation>,
    budget: Budget<{ limits::PENDING_CALL_BYTES }, { limits::PENDING_CALLS }>,
}

impl Admission {
    pub fn new(namespace: &str, local_ranks: &[Rank]) -> Self {
        let local_ranks = local_ranks.iter().copied().collect();
        Self { namespace: namespace.into(), local_ranks, pending: HashMap::new(), budget: Budget::default() }
    }

    /// `size` is that of the notice's frame. Texts in the notice are cut to one line.
    pub fn check(&mut self, notice: &mut Notice, size: usize) -> Result<(), Violation> {
        match notice {
            Notice::Loaded { .. } | Notice::Ready(_) => return Err(Violation::OutOfTurn),
            Notice::Request(ticket, request) => {
                self.check_request(request)?;
                if self.pending.contains_key(ticket) {
                    return Err(Violation::RepeatedTicket);
                }
                self.pending
                    .insert(*ticket, self.budget.try_reserve(size as u64).ok_or(Violation::TooManyCalls)?);
            }
            Notice::Client(rank, _) | Notice::Saved(rank, _) | Notice::SavedAll(rank) => {
                self.check_rank(*rank)?
            }
            Notice::Alive { unread } => unread.iter().try_for_each(|&rank| self.check_rank(rank))?,
            Notice::Waits(waits) => {
                self.check_ranks(waits.ranks.len(), waits.ranks.iter().map(|&(rank, _)| rank))?;
                if waits.ranks.iter().any(|&(_, age)| age > LONGEST_TIMEOUT) {
                    return Err(Violation::ImpossibleCall);
                }
            }
            Notice::Inspected(_, Inspection { ranks, stacks }) => {
                self.check_ranks(ranks.len(), ranks.iter().map(|detail| detail.rank))?;
                self.check_ranks(stacks.entries().len(), stacks.ranks().iter())?;
            }
            Notice::KnownBug(KnownBug::Spins(_, after)) if *after > LONGEST_TIMEOUT => {
                return Err(Violation::ImpossibleCall);
            }
            Notice::Failed(text)
            | Notice::Warning(text)
            | Notice::WarningOnError(text)
            | Notice::WarningOnBrokenPipe(text)
            | Notice::WarningAtEnd(Some(text))
            | Notice::KnownBug(KnownBug::Crashes(text) | KnownBug::Spins(text, _)) => {
                *text = one_line(text, LONGEST_LINE)
            }
            Notice::LocalData { .. }
            | Notice::WarningAtEnd(None)
            | Notice::Activity
            | Notice::Protocol(_) => {}
        }
        Ok(())
    }

    pub fn answered(&mut self, ticket: Ticket) {
        self.pending.remove(&ticket);
    }

    fn check_rank(&self, rank: Rank) -> Result<(), Violation> {
        if self.local_ranks.contains(rank) { Ok(()) } else { Err(Violation::ForeignRank(rank)) }
    }

    /// For a list of `entries`, of which each local rank has at most one.
    fn check_ranks(&self, entries: usize, mut ranks: impl Iterator<Item = Rank>) -> Result<(), Violation> {
        ranks.try_for_each(|rank| self.check_rank(rank))?;
        if entries > self.local_ranks.len() { Err(Violation::ImpossibleCall) } else { Ok(()) }
    }

    fn check_request(&self, request: &Request) -> Result<(), Violation> {
        let in_range = |timeout: &Option<Duration>| timeout.is_none_or(|timeout| timeout <= LONGEST_TIMEOUT);
        let (caller, is_possible) = match request {
            Request::Collective(call) => (None, in_range(&call.timeout) && !call.procs.0.is_empty()),
            Request::Fetch { packed_key, timeout, .. } => (
                None,
                in_range(timeout) && packed_key.as_ref().is_none_or(|key| key.len() <= LONGEST_PACKED_KEY),
            ),
            Request::Abort { rank, .. } | Request::Unpublish { rank, .. } => (Some(*rank), true),
            Request::Publish { rank, pairs, .. } => (Some(*rank), !pairs.is_empty()),
            Request::Lookup { rank, lookup } => (Some(*rank), in_range(&lookup.timeout)),
            Request::Spawn { rank, programs, .. } => (Some(*rank), !programs.is_empty()),
            Request::Notify { event, .. } => (
                Some(Rank(event.source.1)),
                event.source.0 == self.namespace && event.info.len() <= limits::EVENT_BYTES,
            ),
            Request::Log(reports) => {
                let sizes = reports
                    .iter()
                    .map(|report| report.text.len() + report.topic.as_ref().map_or(0, String::len));
                (None, sizes.sum::<usize>() <= limits::EVENT_BYTES)
            }
            Request::Tasks { .. } | Request::Namespaces | Request::TimeLeft => (None, true),
            Request::FindStep(_) | Request::Signal { .. } => (None, true),
            Request::Adopt(_) => (None, false),
        };
        caller.map_or(Ok(()), |rank| self.check_rank(rank))?;
        if is_possible { Ok(()) } else { Err(Violation::ImpossibleCall) }
    }
}
