use super::{Ticket, TreeView};
use crate::step::{Contribution, Failure, Payload, Peer};
use bytes::Bytes;
use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

/// This node's ranks have all entered a collective.
#[derive(Debug)]
pub struct Call {
    pub ticket: Ticket,
    pub data: Bytes,
    pub collect: bool,
    pub wants_context_id: bool,
    pub since: Instant,
    pub deadline: Option<Instant>,
    /// The answer to give once the call is safely out of the round.
    pub leaving: Option<Failure>,
}

/// A child's whole subtree has entered.
#[derive(Debug)]
pub struct Arrival {
    /// The child's own name for this attempt, which the answer repeats.
    pub serial: u64,
    pub contribution: Contribution,
    pub since: Instant,
    pub leaving: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Gathering,
    /// The parent holds this subtree's arrival, so nobody in it may leave without the parent's word.
    Sent {
        serial: u64,
        withdrawal_asked: Option<Instant>,
    },
}

/// The next round of one collective, at one member.
#[derive(Debug)]
pub struct Round {
    pub tree: Arc<TreeView>,
    /// Only the first call is in this round; the others wait for later ones.
    pub calls: VecDeque<Call>,
    /// One slot for each child.
    pub arrivals: Vec<Option<Arrival>>,
    pub phase: Phase,
    /// The wait has lasted long enough to be looked into.
    pub watched: bool,
}

impl Round {
    pub fn new(tree: Arc<TreeView>) -> Self {
        let arrivals = tree.children().map(|_| None).collect();
        Self { tree, calls: VecDeque::new(), arrivals, phase: Phase::Gathering, watched: false }
    }

    pub fn is_idle(&self) -> bool {
        self.calls.is_empty() && self.arrivals.iter().all(Option::is_none)
    }

    pub fn is_complete(&self) -> bool {
        !self.calls.is_empty() && self.arrivals.iter().all(Option::is_some)
    }

    pub fn anyone_leaving(&self) -> bool {
        self.calls.front().is_some_and(|call| call.leaving.is_some())
            || self.arrived().any(|arrival| arrival.leaving)
    }

    pub fn slot_of(&self, child: Peer) -> Option<usize> {
        self.tree.children().position(|peer| peer == child)
    }

    pub fn late_children(&self) -> impl Iterator<Item = Peer> + '_ {
        self.tree
            .children()
            .zip(&self.arrivals)
            .filter(|(_, arrival)| arrival.is_none())
            .map(|(child, _)| child)
    }

    fn arrived(&self) -> impl Iterator<Item = &Arrival> {
        self.arrivals.iter().flatten()
    }

    /// When this node first learnt that somebody waits in the round.
    pub fn since(&self) -> Option<Instant> {
        self.calls
            .front()
            .map(|call| call.since)
            .into_iter()
            .chain(self.arrived().map(|arrival| arrival.since))
            .min()
    }

    /// How long the first node that is known to be in the round has waited.
    pub fn waited(&self, now: Instant) -> Option<Duration> {
        let own = self.calls.front().map(|call| now - call.since);
        let below =
            self.arrived().map(|arrival| (now - arrival.since).saturating_add(arrival.contribution.waited));
        own.into_iter().chain(below).max()
    }

    /// The memory that other nodes' arrivals hold here.
    pub fn weight(&self) -> usize {
        self.arrived().map(|arrival| arrival.contribution.weight()).sum()
    }

    /// Adds up a complete subtree. Its data comes along if it is at most `inline_limit`.
    pub fn contribution(&self, now: Instant, inline_limit: u64) -> Contribution {
        let (call, me) = (&self.calls[0], self.tree.me());
        let latest =
            self.arrived().filter(|arrival| arrival.since > call.since).max_by_key(|arrival| arrival.since);
        let mut contribution = Contribution {
            collecting: call.collect.then_some(me),
            not_collecting: (!call.collect).then_some(me),
            wants_context_id: call.wants_context_id,
            sizes: Vec::new(),
            data: call.data.clone().into(),
            waited: self.waited(now).unwrap_or_default(),
            last_to_arrive: latest.map_or(me, |arrival| arrival.contribution.last_to_arrive),
        };
        let any_data =
            !call.data.is_empty() || self.arrived().any(|arrival| !arrival.contribution.sizes.is_empty());
        if any_data {
            contribution.sizes.push(call.data.len() as u64);
        }
        for (Arrival { contribution: below, .. }, subtree) in self.arrived().zip(&self.tree.place.children) {
            contribution.collecting = contribution.collecting.or(below.collecting);
            contribution.not_collecting = contribution.not_collecting.or(below.not_collecting);
            contribution.wants_context_id |= below.wants_context_id;
            contribution.data.append(&below.data);
            if any_data {
                contribution.sizes.extend(&below.sizes);
                contribution.sizes.resize(subtree.end - self.tree.position(), 0);
            }
        }
        if contribution.total() > inline_limit || !contribution.carries_all_data() {
            contribution.data = Payload::default();
        }
        contribution
    }

    /// Ends the round: returns its call and each child's serial, and leaves the next round open.
    pub fn close(&mut self) -> (Option<Call>, Vec<(Peer, u64)>) {
        let arrivals = self.tree.children().zip(&mut self.arrivals);
        let serials = arrivals.filter_map(|(child, arrival)| Some((child, arrival.take()?.serial))).collect();
        (self.phase, self.watched) = (Phase::Gathering, false);
        (self.calls.pop_front(), serials)
    }
}
