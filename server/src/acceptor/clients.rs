//! The ranks' connections, which the acceptor's thread and libpmix's share.

use super::activity::Activity;
use fenceline_common::Version;
use fenceline_common::step::{Rank, settings::LIBRARY_VARIABLE};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    mem::{self, ManuallyDrop},
    net::{SocketAddr, TcpStream},
    os::fd::{AsRawFd, FromRawFd, RawFd},
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

/// How far from our own descriptor libpmix's is looked for. Both were the lowest free one a moment apart.
const SEARCH_DISTANCE: RawFd = 1 << 16;
/// The kernel counts a socket's idle time in ticks, and libevent reads a clock that is as coarse.
const CLOCK_TICKS: Duration = Duration::from_millis(20);

/// A rank whose greeting libpmix is reading.
struct Pending {
    rank: Rank,
    client: Arc<TcpStream>,
    stand_in: Arc<TcpStream>,
    address: SocketAddr,
}

struct Connected {
    /// A copy of the socket that libpmix reads.
    socket: TcpStream,
    /// The address of the connection on which the greeting went.
    address: SocketAddr,
}

/// With a libpmix that we have not seen, it knows of no connection.
pub struct Clients {
    pub activity: Activity,
    /// A rank's own socket takes the place of ours, so that nothing stands between it and libpmix.
    pub(super) hands_over: bool,
    pending: Mutex<Vec<Pending>>,
    connected: Mutex<BTreeMap<Rank, Connected>>,
    departures: Option<mio::Waker>,
    other_major: OnceLock<String>,
}

impl Clients {
    pub fn new(hands_over: bool) -> io::Result<Self> {
        Ok(Self {
            activity: Activity::new()?,
            hands_over,
            pending: Mutex::default(),
            connected: Mutex::default(),
            departures: None,
            other_major: OnceLock::new(),
        })
    }

    pub(super) fn wake_on_departure(&mut self, waker: mio::Waker) {
        self.departures = Some(waker);
    }

    pub(super) fn expect(
        &self,
        rank: Rank,
        client: Arc<TcpStream>,
        stand_in: Arc<TcpStream>,
        address: SocketAddr,
    ) {
        self.pending.lock().unwrap().push(Pending { rank, client, stand_in, address });
    }

    fn take_pending(&self, address: SocketAddr) -> Option<Pending> {
        self.pending.lock().unwrap().extract_if(.., |pending| pending.address == address).next()
    }

    pub(super) fn forget_pending(&self, address: SocketAddr) {
        self.take_pending(address);
    }

    /// libpmix has closed our connection. Unless it took the rank's socket, the rank is given its refusal.
    pub(super) fn turn_away(&self, address: SocketAddr) {
        if let Some(pending) = self.take_pending(address) {
            pending.pass_on_answer();
        }
    }

    /// Call from `client_connected`. libpmix 4.2.0 to 7.0.0 start to watch the socket only after that.
    pub fn connected(&self, rank: Rank) {
        // libpmix reads greetings in the order in which they came.
        let mut all = self.pending.lock().unwrap();
        let of_rank = all.iter().enumerate().filter(|(_, pending)| pending.rank == rank);
        let Some((index, accepted)) =
            { of_rank }.find_map(|(index, pending)| Some((index, pending.other_end()?)))
        else {
            return;
        };
        let pending = all.remove(index);
        drop(all);
        if self.hands_over {
            let blocks = rustix::fs::fcntl_getfl(&*accepted)
                .is_ok_and(|flags| !flags.contains(rustix::fs::OFlags::NONBLOCK));
            let _ = pending.client.set_nonblocking(!blocks);
            // SAFETY: libpmix owns `accepted`, but this is its thread, and it holds only the number.
            if unsafe { libc::dup3(pending.client.as_raw_fd(), accepted.as_raw_fd(), libc::O_CLOEXEC) } < 0 {
                return;
            }
            pending.pass_on_answer();
        }
        if let Ok(socket) = accepted.try_clone() {
            self.connected.lock().unwrap().insert(rank, Connected { socket, address: pending.address });
        }
    }

    /// libpmix has said that the rank is done or gone.
    pub fn departed(&self, rank: Rank) {
        self.connected.lock().unwrap().remove(&rank);
        if let Some(waker) = &self.departures {
            let _ = waker.wake();
        }
    }

    pub(super) fn is_connected(&self, address: SocketAddr) -> bool {
        self.connected.lock().unwrap().values().any(|connected| connected.address == address)
    }

    pub fn has_unread_bytes(&self, rank: Rank) -> bool {
        let connected = self.connected.lock().unwrap();
        connected
            .get(&rank)
            .is_some_and(|rank| rustix::io::ioctl_fionread(&rank.socket).is_ok_and(|count| count > 0))
    }

    /// Whether libpmix has shut down the socket of one of these ranks, and not said so yet.
    pub fn any_shut_down(&self, is_member: impl Fn(Rank) -> bool) -> bool {
        let connected = self.connected.lock().unwrap();
        let mut states: Vec<_> =
            connected.values().map(|rank| PollFd::new(&rank.socket, PollFlags::empty())).collect();
        poll(&mut states, Some(&Timespec::default())).is_ok_and(|count| count > 0)
            && connected
                .keys()
                .zip(&states)
                .any(|(&rank, state)| !state.revents().is_empty() && is_member(rank))
    }

    /// No more than this has passed since the latest bytes of these ranks came.
    pub fn since_last_heard(&self, is_member: impl Fn(Rank) -> bool) -> Duration {
        let connected = self.connected.lock().unwrap();
        let members = connected.iter().filter(|(rank, _)| is_member(**rank));
        members.filter_map(|(_, rank)| idle_time(&rank.socket)).min().unwrap_or_default() + CLOCK_TICKS
    }

    /// Returns the line for the user, the first time.
    pub(super) fn note_other_major(&self, client: Version, server: Version) -> Option<String> {
        let text = format!(
            "the ranks use libpmix {client} and the PMIx server {server}, which can break groups (MPI Sessions) \
            and spawn; set {LIBRARY_VARIABLE}={} if the site's PMIxLibrary has that version",
            client.major()
        );
        self.other_major.set(text.clone()).ok().map(|()| text)
    }

    /// The line for the user, if a rank's libpmix is of another major version.
    pub fn other_major(&self) -> Option<&String> {
        self.other_major.get()
    }
}

impl Pending {
    /// The descriptor by which libpmix accepted our connection.
    fn other_end(&self) -> Option<ManuallyDrop<TcpStream>> {
        let (ours, server) = (self.stand_in.as_raw_fd(), self.stand_in.peer_addr().ok()?);
        let nearest_first = (1..SEARCH_DISTANCE).flat_map(|distance| [ours + distance, ours - distance]);
        nearest_first.filter(|&descriptor| descriptor >= 0).find_map(|descriptor| {
            // SAFETY: it is never closed here, and asking a number for its addresses changes nothing.
            let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(descriptor) });
            (socket.peer_addr().ok()? == self.address && socket.local_addr().ok()? == server)
                .then_some(socket)
        })
    }

    /// Gives the rank what libpmix wrote before its end of our connection closed. Some versions answer a
    /// greeting before `client_connected`, and some after, so there may be nothing.
    fn pass_on_answer(&self) {
        let mut answer = Vec::new();
        let _ = (&*self.stand_in).read_to_end(&mut answer);
        let _ = (&*self.client).write_all(&answer);
    }
}

fn idle_time(socket: &TcpStream) -> Option<Duration> {
    // SAFETY: all zeros is a valid record, and the kernel writes no more than its length.
    unsafe {
        let (mut about, mut length) =
            (mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as libc::socklen_t);
        let status = libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut about).cast(),
            &mut length,
        );
        (status == 0).then(|| Duration::from_millis(about.tcpi_last_data_recv.into()))
    }
}
