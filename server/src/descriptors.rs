//! The server's file descriptors: how many a step needs, and which numbers they get.
//!
//! libpmix has one for each rank, and the server keeps a second. A relayed rank has four.

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::{
    io,
    net::TcpStream,
    os::fd::{AsFd, FromRawFd, OwnedFd},
};

/// libpmix reads one handshake at a time, so a few keep it busy. Each holds one more descriptor meanwhile.
pub const HANDOVERS_AT_ONCE: usize = 16;
/// The server's and libpmix's own, with room to spare.
const FIXED: usize = 48 + HANDOVERS_AT_ONCE;

/// Raises the limit as far as it goes. Call this before any thread starts.
pub fn prepare(any_open: impl AsFd, local_ranks: usize) {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    // Once threads share the table of descriptors, each doubling of it makes the kernel wait for milliseconds.
    duplicate_from(any_open, FIXED + 2 * local_ranks);
}

/// libpmix stops listening, without a word, when it runs out of descriptors.
pub fn check_limit(local_ranks: usize, hands_over: bool) -> io::Result<()> {
    let needed = FIXED + local_ranks * if hands_over { 2 } else { 4 };
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if limit >= needed as u64 {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "{local_ranks} of them need {needed} open files, and slurmd's limit is {limit}; raise its LimitNOFILE"
    )))
}

/// Gives a rank's socket a number above those that libpmix will take. libpmix's then stay close to those of the
/// acceptor's upstream connections, by which they are found.
pub fn move_above_libpmixs(socket: TcpStream, local_ranks: usize) -> TcpStream {
    duplicate_from(&socket, FIXED + local_ranks).map_or(socket, TcpStream::from)
}

fn duplicate_from(descriptor: impl AsFd, lowest: usize) -> Option<OwnedFd> {
    let copy = fcntl(descriptor, FcntlArg::F_DUPFD_CLOEXEC(lowest.try_into().ok()?)).ok()?;
    // SAFETY: the descriptor is new.
    Some(unsafe { OwnedFd::from_raw_fd(copy) })
}
