//! The TCP port on which a node or srun listens.

use super::connection::{Connection, ConnectionError, Identity};
use super::listener::{Caller, Listener, Progress};
use crate::wire::handshake::Hello;
use mio::{Registry, event::Source, net::TcpListener};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, sockopt};
use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    os::fd::AsRawFd,
};

/// Above Linux's ephemeral ports, where nothing else is likely to listen.
pub const DEFAULT_NODE_PORTS: RangeInclusive<u16> = 61000..=65535;
const BACKLOG: i32 = 1024;

/// Slurm's `SrunPortRange`, if the site has set it.
pub type PortRange = Option<RangeInclusive<u16>>;

pub struct TcpCaller {
    pub connection: Connection,
    address: SocketAddr,
}

impl TcpCaller {
    pub fn authenticate(&mut self, identity: &Identity) -> Progress<Hello, ConnectionError> {
        match self.connection.shake_hands(identity) {
            Ok(None) => Progress::Unfinished,
            Ok(Some(hello)) => Progress::Authenticated(hello),
            Err(ConnectionError::Closed) => Progress::Closed,
            Err(error) => Progress::Refused(error),
        }
    }
}

impl Caller for TcpCaller {
    type Socket = TcpListener;
    const TIMEOUT_RESTARTS: bool = false;
    const TOO_SLOW: &str = "it did not finish the handshake in time";

    fn accept(socket: &TcpListener) -> io::Result<Self> {
        let (stream, address) = socket.accept()?;
        Ok(Self { connection: Connection::callee(stream), address })
    }

    fn stream(&mut self) -> &mut impl Source {
        &mut self.connection.stream
    }
}

impl fmt::Display for TcpCaller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

/// Listens on `preferred` if it is free, and otherwise on any port of the range. Returns the port too.
pub fn listen(
    registry: &Registry,
    preferred: u16,
    range: &PortRange,
) -> io::Result<(Listener<TcpCaller>, u16)> {
    // The job's owner can forge the preference, and must not have root take some service's port.
    let first = Some(preferred).filter(|port| range.as_ref().unwrap_or(&DEFAULT_NODE_PORTS).contains(port));
    // Without a range, port 0 lets the kernel choose.
    let (below, above): (Vec<_>, Vec<_>) = range.clone().unwrap_or(0..=0).partition(|&port| port < preferred);
    let Some(socket) = first.into_iter().chain(above).chain(below).find_map(|port| bind(port).ok()) else {
        return Err(io::Error::other(match range {
            Some(range) => format!("no TCP port is free in SrunPortRange={}-{}", range.start(), range.end()),
            None => "no TCP port is free".into(),
        }));
    };
    let port = socket.local_addr()?.port();
    Ok((Listener::new(registry, socket)?, port))
}

/// Listens on IPv6 and IPv4 at once where the host has both.
pub fn bind(port: u16) -> io::Result<TcpListener> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let open = |family| socket::socket(family, SockType::Stream, flags, None);
    let (listener, any) = match open(AddressFamily::Inet6) {
        Ok(both) if socket::setsockopt(&both, sockopt::Ipv6V6Only, &false).is_ok() => {
            (both, IpAddr::from(Ipv6Addr::UNSPECIFIED))
        }
        _ => (open(AddressFamily::Inet)?, Ipv4Addr::UNSPECIFIED.into()),
    };
    socket::setsockopt(&listener, sockopt::ReuseAddr, &true)?;
    socket::bind(listener.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(any, port)))?;
    socket::listen(&listener, Backlog::new(BACKLOG).unwrap_or(Backlog::MAXCONN))?;
    Ok(TcpListener::from_std(listener.into()))
}
