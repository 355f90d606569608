//! The server's file descriptors: how many a step needs, and which numbers they get.
//!
//! libpmix has one for each rank, and the server keeps a second. A relayed rank has four. Each task's PMI socket
//! comes on top.

use fenceline_common::{step::Rank, sys::duplicate_from};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use std::{
    io::{self, IoSliceMut},
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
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
    duplicate_from(any_open, FIXED + 3 * local_ranks);
}

/// libpmix stops listening, without a word, when it runs out of descriptors.
pub fn check_limit(local_ranks: usize, hands_over: bool) -> io::Result<()> {
    let needed = FIXED + local_ranks * if hands_over { 3 } else { 5 };
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if limit >= needed as u64 {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "{local_ranks} of them need {needed} open files, and slurmd's limit is {limit}; raise its LimitNOFILE"
    )))
}

/// Gives a socket a number above those that libpmix will take. libpmix's then follow one another, so that each is
/// found without a search through all.
pub fn move_above_libpmixs<T: AsFd + From<OwnedFd>>(socket: T, local_ranks: usize) -> T {
    duplicate_from(&socket, FIXED + local_ranks).map_or(socket, T::from)
}

/// Takes what one task has sent: its rank and its PMI socket. `None` if there was no room for the descriptor.
pub fn receive_pmi_socket(from: &OwnedFd, local_ranks: usize) -> io::Result<Option<(Rank, OwnedFd)>> {
    let mut rank = [0; 4];
    let mut slices = [IoSliceMut::new(&mut rank)];
    let mut control = nix::cmsg_space!(RawFd);
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let received = recvmsg::<()>(from.as_raw_fd(), &mut slices, Some(&mut control), flags)?;
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let Some(ControlMessageOwned::ScmRights(sockets)) = received.cmsgs().ok().and_then(|mut all| all.next())
    else {
        return Ok(None);
    };
    // SAFETY: the kernel has just made the descriptor.
    let socket = sockets.first().map(|&socket| unsafe { OwnedFd::from_raw_fd(socket) });
    Ok(socket.map(|socket| (Rank(u32::from_ne_bytes(rank)), move_above_libpmixs(socket, local_ranks))))
}

pub fn is_readable(descriptor: impl AsFd) -> bool {
    poll(&mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}
