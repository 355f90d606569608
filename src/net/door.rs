//! A listening port, and the connections on it that have not yet proved themselves.

use super::connection::{Breach, Connection, Handshake, Identity};
use crate::step::limits;
use crate::wire::handshake::Hello;
use mio::{Interest, Registry, Token, event::Source, net::TcpListener};
use socket2::{Domain, Socket, Type};
use std::{
    collections::BTreeMap,
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

pub const HANDSHAKE_TIME: Duration = Duration::from_secs(15);
pub const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);
const BACKLOG: i32 = 1024;
const REFUSALS_LOGGED: u64 = 10;

/// Slurm's `SrunPortRange`.
pub type PortRange = Option<RangeInclusive<u16>>;

/// Tokens rise, so they also give connections' ages.
pub fn fresh_token() -> Token {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    Token(NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Logs the first few refusals, and then one for each power of ten.
#[derive(Default)]
pub struct Refusals(u64);

impl Refusals {
    pub fn note(&mut self, who: impl fmt::Display, why: impl fmt::Display) {
        self.0 += 1;
        if self.0 <= REFUSALS_LOGGED || self.0 == 10u64.pow(self.0.ilog10()) {
            log::info!("refused {who}: {why} (refusal {} of this step)", self.0);
        }
    }
}

/// The callers that wait on a listener. The bound keeps a flood from holding the loop; registering
/// again brings the rest back.
pub fn accept_some<L: Source, C>(
    registry: &Registry,
    listener: &mut L,
    token: Token,
    accept: fn(&L) -> io::Result<C>,
) -> Vec<C> {
    let mut callers = Vec::new();
    for _ in 0..limits::UNAUTHENTICATED_CONNECTIONS / 2 {
        match accept(listener) {
            Ok(caller) => callers.push(caller),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(_) => return callers,
        }
    }
    let _ = registry.reregister(listener, token, Interest::READABLE);
    callers
}

pub struct Door {
    listener: TcpListener,
    token: Token,
    strangers: BTreeMap<Token, (Connection, SocketAddr, Instant)>,
    pub refusals: Refusals,
}

impl Door {
    /// Listens on `preferred` if it is free, and otherwise on any port of the range.
    pub fn open(registry: &Registry, preferred: u16, range: &PortRange) -> io::Result<Self> {
        let others = range.clone().unwrap_or(0..=0);
        let (below, above): (Vec<_>, Vec<_>) = others.clone().partition(|&port| port < preferred);
        // The job's owner can forge the preference, and must not have root take some service's port.
        let first =
            range.as_ref().unwrap_or(&super::DEFAULT_NODE_PORTS).contains(&preferred).then_some(preferred);
        let mut listener =
            first.into_iter().chain(above).chain(below).find_map(|port| listen(port).ok()).ok_or_else(
                || {
                    let place = range.as_ref().map_or(String::new(), |range| {
                        format!(" in SrunPortRange={}-{}", range.start(), range.end())
                    });
                    io::Error::other(format!("no TCP port is free{place}"))
                },
            )?;
        let token = fresh_token();
        registry.register(&mut listener, token, Interest::READABLE)?;
        Ok(Self { listener, token, strangers: BTreeMap::new(), refusals: Refusals::default() })
    }

    pub fn port(&self) -> u16 {
        self.listener.local_addr().map_or(0, |address| address.port())
    }

    pub fn owns(&self, token: Token) -> bool {
        token == self.token || self.strangers.contains_key(&token)
    }

    /// Returns the connections that have just proved themselves. They keep their tokens.
    pub fn ready(
        &mut self,
        registry: &Registry,
        token: Token,
        identity: &Identity,
        now: Instant,
    ) -> Vec<(Token, Connection, Hello)> {
        if token != self.token {
            return self.question(token, identity).into_iter().collect();
        }
        let mut proved = Vec::new();
        for (mut stream, address) in accept_some(registry, &mut self.listener, token, TcpListener::accept) {
            if self.strangers.len() >= limits::UNAUTHENTICATED_CONNECTIONS {
                self.dismiss_oldest(format_args!(
                    "the limit of {} unproved connections is reached",
                    limits::UNAUTHENTICATED_CONNECTIONS
                ));
            }
            let token = fresh_token();
            if registry.register(&mut stream, token, BOTH_WAYS).is_ok() {
                self.strangers.insert(token, (Connection::accepted(stream), address, now + HANDSHAKE_TIME));
                proved.extend(self.question(token, identity));
            }
        }
        proved
    }

    fn question(&mut self, token: Token, identity: &Identity) -> Option<(Token, Connection, Hello)> {
        let outcome = self.strangers.get_mut(&token)?.0.shake_hands(identity);
        if matches!(outcome, Ok(Handshake::Pending)) {
            return None;
        }
        let (connection, address, _) = self.strangers.remove(&token)?;
        match outcome {
            Ok(Handshake::Proved(hello)) => return Some((token, connection, hello?)),
            Ok(Handshake::Pending) | Err(Breach::Closed) => {}
            Err(breach) => self.refusals.note(address, breach),
        }
        None
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.strangers.first_key_value().map(|(_, stranger)| stranger.2)
    }

    pub fn sweep(&mut self, now: Instant) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.dismiss_oldest("it did not finish the handshake in time");
        }
    }

    fn dismiss_oldest(&mut self, why: impl fmt::Display) {
        if let Some((_, (_, address, _))) = self.strangers.pop_first() {
            self.refusals.note(address, why);
        }
    }
}

/// On IPv6 and IPv4 at once where the host has both.
pub fn listen(port: u16) -> io::Result<TcpListener> {
    let (socket, any) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) if socket.set_only_v6(false).is_ok() => (socket, IpAddr::from(Ipv6Addr::UNSPECIFIED)),
        _ => (Socket::new(Domain::IPV4, Type::STREAM, None)?, Ipv4Addr::UNSPECIFIED.into()),
    };
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&SocketAddr::new(any, port).into())?;
    socket.listen(BACKLOG)?;
    Ok(TcpListener::from_std(socket.into()))
}
