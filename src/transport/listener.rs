//! The accept loop. It holds connections until they have shown that they belong to the step, and bounds
//! their number, their time, and the lines that they can put in the log.

use super::connection::READ_AND_WRITE;
use crate::durations::HANDSHAKE_TIMEOUT;
use crate::engine::Timers;
use crate::step::limits::UNAUTHENTICATED_CONNECTIONS;
use crate::threads::fresh_token;
use mio::{Interest, Registry, Token, event::Source};
use std::{collections::BTreeMap, fmt::Display, io, time::Instant};

/// A flood of callers must not hold the event loop.
const ACCEPTS_IN_A_TURN: usize = UNAUTHENTICATED_CONNECTIONS / 2;
const REFUSALS_LOGGED: u64 = 10;

/// A connection that is not yet authenticated. It displays as its origin.
pub trait Caller: Display + Sized {
    type Socket: Source;
    /// Whether its time starts anew whenever it sends something.
    const TIMEOUT_RESTARTS: bool;
    /// The reason in the log when that time has passed.
    const TOO_SLOW: &str;

    fn accept(socket: &Self::Socket) -> io::Result<Self>;
    fn stream(&mut self) -> &mut impl Source;
}

/// What a caller's bytes have shown so far.
pub enum Progress<T, E> {
    Unfinished,
    Authenticated(T),
    /// It is dropped, with this reason in the log.
    Refused(E),
    /// It has hung up, which is not worth a line.
    Closed,
}

pub struct Listener<C: Caller> {
    socket: C::Socket,
    token: Token,
    registry: Registry,
    callers: BTreeMap<Token, C>,
    timeouts: Timers<Token>,
    refusals: u64,
}

impl<C: Caller> Listener<C> {
    pub fn new(registry: &Registry, mut socket: C::Socket) -> io::Result<Self> {
        let token = fresh_token();
        registry.register(&mut socket, token, Interest::READABLE)?;
        let registry = registry.try_clone()?;
        Ok(Self {
            socket,
            token,
            registry,
            callers: BTreeMap::new(),
            timeouts: Timers::default(),
            refusals: 0,
        })
    }

    pub fn owns(&self, token: Token) -> bool {
        token == self.token || self.callers.contains_key(&token)
    }

    pub fn callers(&self) -> impl Iterator<Item = &C> {
        self.callers.values()
    }

    /// Handles an event on the listening socket or on a caller, whose bytes `read` takes in. Returns the
    /// callers that have just been authenticated. They stay registered under their tokens.
    pub fn ready<T, E: Display>(
        &mut self,
        token: Token,
        now: Instant,
        mut read: impl FnMut(&mut C) -> Progress<T, E>,
    ) -> Vec<(Token, C, T)> {
        let mut authenticated = Vec::new();
        for (token, mut caller) in self.take_ready(token) {
            match read(&mut caller) {
                Progress::Unfinished => {
                    self.keep(token, caller, now);
                    continue;
                }
                Progress::Authenticated(outcome) => authenticated.push((token, caller, outcome)),
                Progress::Refused(reason) => self.log_refusal(caller, reason),
                Progress::Closed => {}
            }
            self.timeouts.cancel(&token);
        }
        authenticated
    }

    /// The caller that has this token, if any, or the new callers if it is the listening socket's.
    fn take_ready(&mut self, token: Token) -> Vec<(Token, C)> {
        if token != self.token {
            return self.callers.remove_entry(&token).into_iter().collect();
        }
        let mut accepted = Vec::new();
        for _ in 0..ACCEPTS_IN_A_TURN {
            match C::accept(&self.socket) {
                Ok(mut caller) => {
                    let token = fresh_token();
                    if self.registry.register(caller.stream(), token, READ_AND_WRITE).is_ok() {
                        accepted.push((token, caller));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) => return accepted,
            }
        }
        // Registering again raises a new event for the callers that still wait.
        let _ = self.registry.reregister(&mut self.socket, token, Interest::READABLE);
        accepted
    }

    fn keep(&mut self, token: Token, caller: C, now: Instant) {
        if self.callers.len() >= UNAUTHENTICATED_CONNECTIONS
            && let Some((oldest_token, oldest)) = self.callers.pop_first()
        {
            self.timeouts.cancel(&oldest_token);
            self.log_refusal(
                oldest,
                format_args!("the limit of {UNAUTHENTICATED_CONNECTIONS} unproved connections is reached"),
            );
        }
        self.callers.insert(token, caller);
        if C::TIMEOUT_RESTARTS {
            self.timeouts.cancel(&token);
        }
        self.timeouts.set_by(token, now + HANDSHAKE_TIMEOUT);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timeouts.next()
    }

    /// Drops the callers whose time has passed.
    pub fn expire(&mut self, now: Instant) {
        while let Some(token) = self.timeouts.pop_due(now) {
            if let Some(caller) = self.callers.remove(&token) {
                self.log_refusal(caller, C::TOO_SLOW);
            }
        }
    }

    /// Logs the first few refusals, and then one for each power of ten.
    pub fn log_refusal(&mut self, who: impl Display, reason: impl Display) {
        self.refusals += 1;
        let count = self.refusals;
        if count <= REFUSALS_LOGGED || count == 10u64.pow(count.ilog10()) {
            log::info!("refused {who}: {reason} (refusal {count} of this step)");
        }
    }
}
