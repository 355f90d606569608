//! What is known of the way to one peer, and when to try what next.

use crate::net::ForwardError;
use crate::step::Secret;
use crate::wire::{Inbox, Outbox};
use mio::Token;
use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A peer that refuses is most likely still starting, and will call when it has.
const PATIENCE_AT_START: Duration = ms(1000);
const PATIENCE_WITH_CAUSE: Duration = ms(100);
const DIAL_PAUSES: (Duration, Duration) = (ms(50), ms(2000));
const RELAY_PAUSES: (Duration, Duration) = (ms(100), ms(4000));
const DIAL_PAUSE_WHEN_BLOCKED: Duration = ms(30_000);
/// A peer that closed its link is gone if its host refuses for this long, and Slurm gets nothing through.
const GONE_WHEN_REFUSING: Duration = ms(2000);
/// The same, if its host does not answer at all.
const GONE_WHEN_UNREACHABLE: Duration = ms(10_000);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Address {
    Unasked,
    Asked,
    Known(IpAddr),
    Unknown,
}

/// What it takes to call a peer. A peer of an unknown step can only be answered.
pub struct Contact {
    pub name: String,
    pub secret: Secret,
    pub port: u16,
}

/// A stretch of time without a connection.
pub struct Outage {
    pub since: Instant,
    pub next_dial: Instant,
    pub next_relay: Instant,
    dial_pause: Duration,
    relay_pause: Duration,
    pub refusing: bool,
    /// How many times in a row Slurm has said that nothing listens.
    no_listener: u32,
}

pub struct Link {
    pub outbox: Outbox,
    pub inbox: Inbox,
    pub contact: Option<Contact>,
    /// From the peer's own hello, which outranks the step's common port.
    pub stated_port: Option<u16>,
    pub address: Address,
    /// Proved connections. Frames are written to the last; both ends may have called at once.
    pub connections: Vec<Token>,
    pub dial: Option<(Token, Instant)>,
    pub outage: Option<Outage>,
    pub relaying: bool,
    /// The peer is a neighbour in the step's tree.
    pub held: bool,
    pub ever_reached: bool,
    /// A connection broke, and the peer has shown no life since.
    pub broken: bool,
    /// The peer has reached us through Slurm, so a failing call means a firewall.
    pub relayed_to_us: bool,
    pub blocked: bool,
}

impl Link {
    pub fn new() -> Self {
        Self {
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            contact: None,
            stated_port: None,
            address: Address::Unasked,
            connections: Vec::new(),
            dial: None,
            outage: None,
            relaying: false,
            held: false,
            ever_reached: false,
            broken: false,
            relayed_to_us: false,
            blocked: false,
        }
    }

    pub fn port(&self) -> Option<u16> {
        self.stated_port.or(self.contact.as_ref().map(|contact| contact.port))
    }

    /// Whether something must get through, if only to learn that the peer lives.
    pub fn has_errand(&self) -> bool {
        self.outbox.has_unsent() || self.inbox.owes_acknowledgement() || (self.held && self.broken)
    }

    pub fn begin_outage(&mut self, now: Instant, direct: bool, firewall_seen: bool) -> &mut Outage {
        let patience = match (direct, self.broken || firewall_seen) {
            (false, _) => Duration::ZERO,
            (true, true) => PATIENCE_WITH_CAUSE,
            (true, false) => PATIENCE_AT_START,
        };
        self.outage.get_or_insert(Outage {
            since: now,
            next_dial: now,
            next_relay: now + patience,
            dial_pause: DIAL_PAUSES.0,
            relay_pause: RELAY_PAUSES.0,
            refusing: false,
            no_listener: 0,
        })
    }

    pub fn dial_failed(&mut self, now: Instant, refused: bool) {
        self.dial = None;
        if let Some(outage) = &mut self.outage {
            outage.refusing = refused;
            outage.next_dial = now + if self.blocked { DIAL_PAUSE_WHEN_BLOCKED } else { outage.dial_pause };
            outage.dial_pause = (outage.dial_pause * 2).min(DIAL_PAUSES.1);
        }
    }

    pub fn relayed(&mut self, now: Instant, result: Result<(), ForwardError>) {
        self.relaying = false;
        let Some(outage) = &mut self.outage else { return };
        outage.no_listener = if result == Err(ForwardError::NoListener) { outage.no_listener + 1 } else { 0 };
        if result.is_ok() {
            (self.ever_reached, self.broken, outage.relay_pause) = (true, false, RELAY_PAUSES.0);
        } else {
            self.outbox.rewind();
            outage.next_relay = now + outage.relay_pause;
            outage.relay_pause = (outage.relay_pause * 2).min(RELAY_PAUSES.1);
        }
    }

    /// When the peer counts as gone, unless it shows life first.
    pub fn gone_at(&self) -> Option<Instant> {
        let outage = self.outage.as_ref().filter(|_| self.ever_reached)?;
        // Slurm 22.05 now and then reports a failure for a message that it delivered.
        if outage.no_listener >= 3 {
            return Some(outage.since);
        }
        self.broken
            .then(|| outage.since + if outage.refusing { GONE_WHEN_REFUSING } else { GONE_WHEN_UNREACHABLE })
    }
}
