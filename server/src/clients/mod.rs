//! The ranks' connections, which the acceptor's thread and libpmix's thread share.
//!
//! A rank's own connection, `client`, ends at the acceptor. The acceptor opens a second one, `upstream`, to
//! libpmix, and sends the rank's handshake over it. When libpmix has accepted the rank, `client` is normally
//! handed over: it replaces the socket behind libpmix's descriptor. Otherwise the acceptor relays the bytes.

mod activity;
mod socket;

use crate::durations::CLOCK_TICKS;
use crate::version::Version;
use activity::Activity;
use fenceline_common::step::{Rank, settings::LIBRARY_VARIABLE};
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket::{idle_time, is_open, unanswered_for, unread_bytes};
use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read, Write},
    mem::ManuallyDrop,
    net::TcpStream,
    ops::RangeInclusive,
    os::fd::{AsFd, AsRawFd, FromRawFd, RawFd},
    sync::atomic::{AtomicI32, Ordering::Relaxed},
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

/// libpmix's descriptor for an upstream connection is searched for within this distance of its last one. Each was
/// the lowest free number when it was opened, and the acceptor's sockets are kept elsewhere, so the two are close.
const SEARCH_DISTANCE: RawFd = 1 << 16;

/// One connection of a rank. Later connections have greater serial numbers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId {
    pub rank: Rank,
    pub serial: usize,
}

impl ConnectionId {
    fn all_of(rank: Rank) -> RangeInclusive<Self> {
        Self { rank, serial: 0 }..=Self { rank, serial: usize::MAX }
    }
}

/// A rank whose handshake libpmix is reading.
struct Pending {
    client: Arc<TcpStream>,
    upstream: Arc<TcpStream>,
}

struct Connected {
    /// A copy of the socket that libpmix reads.
    socket: Arc<TcpStream>,
    /// The rank's own connection, for as long as a relay holds it.
    relayed: Weak<TcpStream>,
    serial: usize,
}

/// The pending and the connected ranks. Both stay empty with a release of libpmix that Fenceline does not know,
/// because its handshake may not be readable.
pub struct Clients {
    pub activity: Activity,
    /// Whether ranks' sockets are handed over to libpmix, and not relayed.
    pub hands_over: bool,
    pending: Mutex<BTreeMap<ConnectionId, Pending>>,
    connected: Mutex<BTreeMap<Rank, Connected>>,
    /// The descriptor by which libpmix accepted the last rank.
    last_accepted: AtomicI32,
    /// The ranks that are between a PMI init and its finalize.
    pmi_clients: Mutex<BTreeSet<Rank>>,
    disconnect_waker: Option<mio::Waker>,
    version_mismatch: OnceLock<String>,
}

impl Clients {
    pub fn new(hands_over: bool) -> io::Result<Self> {
        Ok(Self {
            activity: Activity::new()?,
            hands_over,
            pending: Mutex::default(),
            connected: Mutex::default(),
            last_accepted: AtomicI32::new(0),
            pmi_clients: Mutex::default(),
            disconnect_waker: None,
            version_mismatch: OnceLock::new(),
        })
    }

    pub fn wake_on_disconnect(&mut self, waker: mio::Waker) {
        self.disconnect_waker = Some(waker);
    }

    pub fn add_pending(&self, id: ConnectionId, client: Arc<TcpStream>, upstream: Arc<TcpStream>) {
        self.pending.lock().unwrap().insert(id, Pending { client, upstream });
    }

    pub fn forget_pending(&self, id: ConnectionId) {
        self.pending.lock().unwrap().remove(&id);
    }

    /// Call this when libpmix has closed an upstream connection. If the rank is still pending, libpmix has
    /// refused it, and the rank is sent libpmix's answer.
    pub fn pass_on_refusal(&self, id: ConnectionId) {
        let pending = self.pending.lock().unwrap().remove(&id);
        if let Some(pending) = pending {
            pending.pass_on_answer();
        }
    }

    /// Call this from the `client_connected` upcall. libpmix 4.2.0 to 7.0.0 start to watch the socket only
    /// after that upcall, so the socket can still be replaced.
    pub fn connected(&self, rank: Rank) {
        // A rank may have several pending connections. libpmix reads their handshakes oldest first.
        let mut all = self.pending.lock().unwrap();
        let mut of_rank = all.range(ConnectionId::all_of(rank));
        let near = self.last_accepted.load(Relaxed);
        let Some((id, accepted)) = of_rank.find_map(|(&id, pending)| Some((id, pending.other_end(near)?)))
        else {
            return;
        };
        self.last_accepted.store(accepted.as_raw_fd(), Relaxed);
        // The lock is held to the end, so that `uses_pmix` finds the rank in one table or the other.
        let Some(pending) = all.remove(&id) else { return };
        if self.hands_over {
            let blocks =
                fcntl(&*accepted, FcntlArg::F_GETFL).is_ok_and(|flags| flags & libc::O_NONBLOCK == 0);
            let _ = pending.client.set_nonblocking(!blocks);
            // SAFETY: libpmix owns `accepted`, but this is its thread, and it holds only the number.
            if unsafe { libc::dup3(pending.client.as_raw_fd(), accepted.as_raw_fd(), libc::O_CLOEXEC) } < 0 {
                return;
            }
            pending.pass_on_answer();
        }
        let copy =
            if self.hands_over { Ok(pending.client.clone()) } else { accepted.try_clone().map(Arc::new) };
        if let Ok(socket) = copy {
            let connected = Connected { socket, relayed: Arc::downgrade(&pending.client), serial: id.serial };
            self.connected.lock().unwrap().insert(rank, connected);
        }
    }

    /// Call this when libpmix reports that the rank has finalized or lost its connection.
    pub fn disconnected(&self, rank: Rank) {
        self.connected.lock().unwrap().remove(&rank);
        if let Some(waker) = &self.disconnect_waker {
            let _ = waker.wake();
        }
    }

    pub fn set_pmi_client(&self, rank: Rank, has_one: bool) {
        let mut ranks = self.pmi_clients.lock().unwrap();
        if has_one {
            ranks.insert(rank);
        } else {
            ranks.remove(&rank);
        }
    }

    /// Whether some process is this rank, in either protocol.
    pub fn is_live(&self, rank: Rank) -> bool {
        self.pmi_clients.lock().unwrap().contains(&rank) || self.uses_pmix(rank)
    }

    /// Whether some process has a PMIx connection open as this rank, and has not finalized.
    pub fn uses_pmix(&self, rank: Rank) -> bool {
        if self
            .pending
            .lock()
            .unwrap()
            .range(ConnectionId::all_of(rank))
            .any(|(_, pending)| is_open(&pending.client))
        {
            return true;
        }
        self.connected.lock().unwrap().get(&rank).is_some_and(|connected| {
            if self.hands_over {
                is_open(&connected.socket)
            } else {
                connected.relayed.upgrade().is_some_and(|client| is_open(&client))
            }
        })
    }

    pub fn any_connected(&self) -> bool {
        !self.connected.lock().unwrap().is_empty()
    }

    pub fn is_connected(&self, id: ConnectionId) -> bool {
        self.connected.lock().unwrap().get(&id.rank).is_some_and(|connected| connected.serial == id.serial)
    }

    pub fn has_unread_bytes(&self, rank: Rank) -> bool {
        let connected = self.connected.lock().unwrap();
        connected.get(&rank).is_some_and(|rank| unread_bytes(&rank.socket) > 0)
    }

    /// Whether libpmix has shut down the socket of one of these ranks, and not yet reported the loss.
    pub fn any_shut_down(&self, is_member: impl Fn(Rank) -> bool) -> bool {
        let connected = self.connected.lock().unwrap();
        let mut states: Vec<_> =
            connected.values().map(|rank| PollFd::new(rank.socket.as_fd(), PollFlags::empty())).collect();
        poll(&mut states, PollTimeout::ZERO).is_ok_and(|count| count > 0)
            && connected
                .keys()
                .zip(&states)
                .any(|(&rank, state)| state.any() != Some(false) && is_member(rank))
    }

    /// The ranks that likely wait in a call, each with the call's age.
    pub fn unanswered_calls(&self) -> Vec<(Rank, Duration)> {
        let connected = self.connected.lock().unwrap();
        connected.iter().filter_map(|(&rank, its)| Some((rank, unanswered_for(&its.socket)?))).collect()
    }

    /// An upper bound on the time since any of these ranks last sent something.
    pub fn time_since_last_data(&self, is_member: impl Fn(Rank) -> bool) -> Duration {
        let connected = self.connected.lock().unwrap();
        let members = connected.iter().filter(|(rank, _)| is_member(**rank));
        members.filter_map(|(_, rank)| idle_time(&rank.socket)).min().unwrap_or_default() + CLOCK_TICKS
    }

    /// Records that a rank's libpmix is of another major version. The first call returns a warning for the user.
    pub fn record_version_mismatch(&self, client: Version, server: Version) -> Option<String> {
        let text = format!(
            "the ranks use libpmix {client} and the PMIx server {server}, which can break groups (MPI Sessions) \
            and spawn; set {LIBRARY_VARIABLE}={} if the site's PMIxLibrary has that version",
            client.major()
        );
        self.version_mismatch.set(text.clone()).ok().map(|()| text)
    }

    /// The warning for the user, if a rank's libpmix is of another major version.
    pub fn version_mismatch(&self) -> Option<&String> {
        self.version_mismatch.get()
    }
}

impl Pending {
    /// The descriptor by which libpmix accepted the upstream connection.
    fn other_end(&self, near: RawFd) -> Option<ManuallyDrop<TcpStream>> {
        let (address, server) = (self.upstream.local_addr().ok()?, self.upstream.peer_addr().ok()?);
        let nearest_first = (1..SEARCH_DISTANCE).flat_map(|distance| [near + distance, near + 1 - distance]);
        nearest_first.filter(|&descriptor| descriptor >= 0).find_map(|descriptor| {
            // SAFETY: it is never closed here, and asking a number for its addresses changes nothing.
            let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(descriptor) });
            (socket.peer_addr().ok()? == address && socket.local_addr().ok()? == server).then_some(socket)
        })
    }

    /// Gives the rank what libpmix wrote before it closed the upstream connection. Some versions answer a
    /// handshake before `client_connected`, and some after, so there may be nothing.
    fn pass_on_answer(&self) {
        let mut answer = Vec::new();
        let _ = (&*self.upstream).read_to_end(&mut answer);
        let _ = (&*self.client).write_all(&answer);
    }
}
