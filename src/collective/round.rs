use super::members::TreeView;
use crate::step::{Contribution, Failure, Payload, Peer, Reservation};
use bytes::Bytes;
use fenceline_common::Ticket;
use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

/// This node's ranks have all entered a collective.
#[derive(Debug)]
pub struct Call {
    pub ticket: Ticket,
    /// Counts this node's collectives, for the trace.
    pub number: u64,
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
    /// The child's own number for this attempt, which the release repeats.
    pub serial: u64,
    pub contribution: Contribution,
    /// The memory that it holds.
    pub bytes: u64,
    pub since: Instant,
    /// The child has asked to withdraw it.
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
    arrivals: Vec<Option<Arrival>>,
    pub phase: Phase,
    /// The wait has lasted long enough to be looked into.
    pub is_stalled: bool,
    /// The memory of the arrivals, for as long as this node's own ranks have not entered.
    pub early: Option<Reservation>,
}

impl Round {
    pub fn new(tree: Arc<TreeView>) -> Self {
        let arrivals = tree.children().map(|_| None).collect();
        Self {
            tree,
            calls: VecDeque::new(),
            arrivals,
            phase: Phase::Gathering,
            is_stalled: false,
            early: None,
        }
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

    fn slot_of(&self, child: Peer) -> Option<usize> {
        self.tree.children().position(|peer| peer == child)
    }

    /// An arrival is dropped unless it is a child's, fits that child's subtree, and comes in time.
    pub fn add_arrival(&mut self, child: Peer, arrival: Arrival) {
        let Some(slot) = self.slot_of(child).filter(|_| self.phase == Phase::Gathering) else { return };
        let sizes = &arrival.contribution.sizes;
        if sizes.is_empty() || sizes.len() == self.tree.place.children[slot].len() {
            self.arrivals[slot] = Some(arrival);
        }
    }

    pub fn mark_leaving(&mut self, child: Peer, serial: u64) {
        let arrival = self.slot_of(child).and_then(|slot| self.arrivals[slot].as_mut());
        if let Some(arrival) = arrival.filter(|arrival| arrival.serial == serial) {
            arrival.leaving = true;
        }
    }

    /// The first call stays while the parent holds the arrival that it is part of.
    pub fn take_leaving_calls(&mut self) -> Vec<(Call, Failure)> {
        let mut position = usize::from(self.phase != Phase::Gathering);
        let mut leaving = Vec::new();
        while let Some(call) = self.calls.get(position) {
            match call.leaving.clone() {
                Some(failure) => leaving.extend(self.calls.remove(position).map(|call| (call, failure))),
                None => position += 1,
            }
        }
        leaving
    }

    /// Returns each one's child and serial.
    pub fn take_arrivals(&mut self, is_wanted: impl Fn(&Arrival) -> bool) -> Vec<(Peer, u64)> {
        let slots = self.tree.children().zip(&mut self.arrivals);
        slots
            .filter_map(|(child, slot)| Some((child, slot.take_if(|arrival| is_wanted(arrival))?.serial)))
            .collect()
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

    pub fn arrived_bytes(&self) -> u64 {
        self.arrived().map(|arrival| arrival.bytes).sum()
    }

    /// Adds up a complete subtree. Its data comes along if `may_ride` allows that many bytes.
    pub fn contribution(&self, now: Instant, may_ride: impl Fn(u64) -> bool) -> Contribution {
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
        if !contribution.carries_all_data() || !may_ride(contribution.total()) {
            contribution.data = Payload::default();
        }
        contribution
    }

    /// Ends the round: returns its call and each child's serial, and leaves the next round open.
    pub fn close(&mut self) -> (Option<Call>, Vec<(Peer, u64)>) {
        self.phase = Phase::Gathering;
        self.is_stalled = false;
        (self.calls.pop_front(), self.take_arrivals(|_| true))
    }
}
