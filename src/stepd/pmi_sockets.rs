//! Gives each task the socket on which it may speak PMI. The task makes the pair itself and sends the PMIx server
//! one end, so slurmstepd holds no descriptor for it, and reads none of its bytes.

use crate::durations::TASK_RELEASE_TIMEOUT;
use crate::{step::Rank, sys::duplicate_from};
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};
use std::{
    io::{self, IoSlice},
    os::fd::{AsRawFd, OwnedFd, RawFd},
    os::unix::net::UnixStream,
};

/// Scripts redirect the low numbers, and shells keep their own files from 10 on.
const LOWEST_NUMBER: usize = 50;

/// The tasks' end of the socket on which they send the server theirs.
pub struct PmiSockets(OwnedFd);

impl PmiSockets {
    /// Also returns the server's end.
    pub fn open() -> io::Result<(Self, OwnedFd)> {
        let (ours, its) =
            socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        socket::setsockopt(
            &ours,
            sockopt::SendTimeout,
            &TimeVal::seconds(TASK_RELEASE_TIMEOUT.as_secs() as i64),
        )?;
        Ok((Self(duplicate_from(&ours, LOWEST_NUMBER).unwrap_or(ours)), its))
    }

    /// Returns the number for `PMI_FD`. This runs in the forked task, whose copy of `self` it replaces.
    pub fn connect_task(&self, rank: Rank) -> io::Result<RawFd> {
        let (own, servers) = UnixStream::pair()?;
        socket::setsockopt(&servers, sockopt::PassCred, &true)?;
        let number = self.0.as_raw_fd();
        let rights = [ControlMessage::ScmRights(&[servers.as_raw_fd()])];
        socket::sendmsg::<()>(
            number,
            &[IoSlice::new(&rank.0.to_ne_bytes())],
            &rights,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        // SAFETY: the number stays open, and this process does nothing more with `self`.
        if unsafe { libc::dup2(own.as_raw_fd(), number) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(number)
    }
}
