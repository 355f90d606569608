//! Lets in ranks that run in a user namespace.
//!
//! libpmix compares the uid that a client claims with the job's. That keeps out no liar, but it does
//! keep out a rank that honestly sees itself as uid 0. What really guards the server is the namespace's
//! secret name. So ranks connect here; their first message goes on to libpmix with the job's ids in
//! it; and once libpmix has accepted it, the rank's own socket takes the place of ours. From then on
//! nothing stands between the two.

use super::{Version, namespace};
use crate::step::{Rank, limits};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Duration,
};

/// A message starts with two 32-bit numbers, its length, and padding to the size of a pointer.
const HEADER_BYTES: usize = 8 + size_of::<usize>();
const LONGEST_GREETING: usize = 1 << 16;
const GREETING_TIME: Duration = Duration::from_secs(30);
const THREAD_STACK: usize = 128 << 10;
const MOST_DESCRIPTORS: RawFd = 1 << 20;

/// A rank whose greeting libpmix is reading.
struct Escort {
    rank: Rank,
    client: TcpStream,
    stand_in: TcpStream,
}

pub struct FrontDoor {
    pub port: u16,
    server: SocketAddr,
    namespace: String,
    /// The job's uid and gid, as libpmix's `native` credential holds them.
    credential: Vec<u8>,
    answers_first: bool,
    escorts: Mutex<Vec<Arc<Escort>>>,
}

impl FrontDoor {
    pub fn open(
        server: SocketAddr,
        namespace: &str,
        uid: u32,
        gid: u32,
        version: Version,
    ) -> io::Result<Arc<Self>> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        // A whole node's ranks may connect at once.
        socket2::SockRef::from(&listener).listen(libc::SOMAXCONN)?;
        let (port, credential) =
            (listener.local_addr()?.port(), [uid.to_ne_bytes(), gid.to_ne_bytes()].concat());
        let door = Arc::new(Self {
            port,
            server,
            namespace: namespace.into(),
            credential,
            answers_first: version.answers_before_connected(),
            escorts: Mutex::default(),
        });
        let keeper = door.clone();
        thread::Builder::new()
            .name("fenceline-door".into())
            .stack_size(THREAD_STACK)
            .spawn(move || keeper.keep(&listener))?;
        Ok(door)
    }

    fn keep(self: Arc<Self>, listener: &TcpListener) {
        let mut callers = std::collections::VecDeque::<std::sync::Weak<TcpStream>>::new();
        loop {
            let Ok((client, _)) = listener.accept() else {
                thread::sleep(Duration::from_millis(50));
                continue;
            };
            // Callers that say nothing must not keep ranks out, so the oldest gives way.
            callers.retain(|caller| caller.strong_count() > 0);
            if callers.len() >= limits::STRANGERS {
                callers.pop_front().and_then(|oldest| oldest.upgrade()?.shutdown(Shutdown::Both).ok());
            }
            let (door, client) = (self.clone(), Arc::new(client));
            callers.push_back(Arc::downgrade(&client));
            let _ = thread::Builder::new().stack_size(THREAD_STACK).spawn(move || door.escort(client));
        }
    }

    fn escort(&self, caller: Arc<TcpStream>) -> io::Result<()> {
        let mut client = caller.try_clone()?;
        client.set_read_timeout(Some(GREETING_TIME))?;
        let mut header = [0; HEADER_BYTES];
        client.read_exact(&mut header)?;
        let length = u32::from_ne_bytes([header[8], header[9], header[10], header[11]]) as usize;
        let mut greeting = Vec::new();
        (&client).take(length.min(LONGEST_GREETING) as u64).read_to_end(&mut greeting)?;
        let rank = self
            .vouch(&mut greeting)
            .filter(|_| greeting.len() == length)
            .ok_or(io::ErrorKind::PermissionDenied)?;
        drop(caller);
        client.set_read_timeout(None)?;
        client.set_nodelay(true)?;

        let escort = Arc::new(Escort { rank, client, stand_in: TcpStream::connect(self.server)? });
        self.escorts().push(escort.clone());
        let sent = (&escort.stand_in).write_all(&[&header[..], &greeting].concat());
        // Whether libpmix refuses the rank or takes its socket, our own connection closes.
        let mut closing =
            [PollFd::new(escort.stand_in.as_fd(), PollFlags::from_bits_retain(libc::POLLRDHUP))];
        while sent.is_ok() && poll(&mut closing, PollTimeout::NONE) == Err(nix::Error::EINTR) {}
        self.escorts().retain(|other| !Arc::ptr_eq(other, &escort));
        sent
    }

    fn escorts(&self) -> std::sync::MutexGuard<'_, Vec<Arc<Escort>>> {
        self.escorts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts the job's ids in the greeting of one of its ranks. A greeting is the method's name, the
    /// credential's length and bytes, a zero for a plain client, the namespace, the rank, and more.
    fn vouch(&self, greeting: &mut [u8]) -> Option<Rank> {
        let (method, rest) = greeting.split_at_mut(memchr::memchr(0, greeting)? + 1);
        let (length, rest) = rest.split_first_chunk_mut()?;
        let (credential, rest) = rest.split_at_mut_checked(u32::from_be_bytes(*length) as usize)?;
        let (name, rest) = rest.strip_prefix(&[0])?.split_at_checked(self.namespace.len())?;
        let differences = name.iter().zip(self.namespace.as_bytes()).fold(0, |seen, (a, b)| seen | (a ^ b));
        let rank = u32::from_be_bytes(*rest.strip_prefix(&[0])?.first_chunk()?);
        if method == b"native\0" && credential.len() == self.credential.len() {
            credential.copy_from_slice(&self.credential);
        }
        namespace::single_rank(rank).filter(|_| differences == 0)
    }

    /// Call from `client_connected`, which comes before libpmix starts to watch the socket. Returns a copy of it.
    pub fn hand_over(&self, rank: Rank) -> Option<TcpStream> {
        let candidates: Vec<_> =
            self.escorts().iter().filter(|escort| escort.rank == rank).cloned().collect();
        for escort in candidates {
            let Some(accepted) =
                escort.stand_in.local_addr().ok().and_then(|ours| socket_between(self.server, ours))
            else {
                continue;
            };
            self.escorts().retain(|other| !Arc::ptr_eq(other, &escort));
            // The answer is a status and the rank's index.
            let mut answer = [0; 8];
            if self.answers_first
                && escort
                    .stand_in
                    .set_read_timeout(Some(GREETING_TIME))
                    .and_then(|()| (&escort.stand_in).read_exact(&mut answer))
                    .is_ok()
            {
                let _ = (&escort.client).write_all(&answer);
            }
            // SAFETY: libpmix owns `accepted`, but this is its thread, and it holds only the number.
            unsafe { libc::dup3(escort.client.as_raw_fd(), accepted, libc::O_CLOEXEC) };
            return escort.client.try_clone().ok();
        }
        None
    }
}

/// The descriptor by which libpmix accepted our connection.
fn socket_between(local: SocketAddr, remote: SocketAddr) -> Option<RawFd> {
    use nix::sys::socket::{SockaddrIn, getpeername, getsockname};
    let is = |address: nix::Result<SockaddrIn>, wanted| {
        address.is_ok_and(|address| SocketAddr::from(address) == wanted)
    };
    (0..MOST_DESCRIPTORS)
        .find(|&descriptor| is(getpeername(descriptor), remote) && is(getsockname(descriptor), local))
}
