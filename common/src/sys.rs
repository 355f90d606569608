//! Safe forms of the system calls that the standard library, mio and nix lack, and a wait on descriptors.
#![allow(unsafe_code)]

use crate::step::Exit;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollTimeout, poll};
use nix::{errno::Errno, libc};
use std::{
    ffi::CString,
    io, mem,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    ptr,
    time::Instant,
};

/// A handle on one process. Unlike a pid, it never comes to name another process.
pub struct Pidfd(OwnedFd);

impl Pidfd {
    /// `None` if the process is gone, or the kernel has no pidfds.
    pub fn open(pid: i32) -> Option<Self> {
        // SAFETY: the call takes only numbers.
        let descriptor = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }).ok()?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Some(Self(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) }))
    }

    pub fn kill(&self) {
        let no_info = ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the call accepts a null pointer.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), libc::SIGKILL, no_info, 0) };
    }

    /// How the process has ended, if it has. It is left for another to reap.
    pub fn peek_exit(&self) -> nix::Result<Option<Exit>> {
        self.wait(libc::WNOWAIT)
    }

    pub fn reap(&self) {
        let _ = self.wait(0);
    }

    /// nix's `waitid` fails for a process that a real-time signal killed.
    fn wait(&self, flags: libc::c_int) -> nix::Result<Option<Exit>> {
        let flags = flags | libc::WEXITED | libc::WNOHANG;
        // SAFETY: all zeros is a valid record, and the call fills in the fields for a child or leaves them.
        let (code, status) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            Errno::result(libc::waitid(libc::P_PIDFD, self.0.as_raw_fd() as libc::id_t, &mut info, flags))?;
            (info.si_code, info.si_status() as u8)
        };
        Ok(match code {
            libc::CLD_EXITED => Some(Exit::Code(status)),
            libc::CLD_KILLED | libc::CLD_DUMPED => Some(Exit::Signal(status)),
            _ => None,
        })
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A copy of the descriptor, with the first free number from `lowest` on.
pub fn duplicate_from(descriptor: impl AsFd, lowest: usize) -> Option<OwnedFd> {
    let copy = fcntl(descriptor, FcntlArg::F_DUPFD_CLOEXEC(lowest.try_into().ok()?)).ok()?;
    // SAFETY: the descriptor is new.
    Some(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Blocks until one of the descriptors is ready. It fails with `TimedOut` at the deadline.
pub fn wait_until_ready(descriptors: &mut [PollFd<'_>], deadline: Option<Instant>) -> io::Result<()> {
    loop {
        let timeout = match deadline {
            None => PollTimeout::NONE,
            Some(deadline) => {
                let left = deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
                PollTimeout::try_from(left.as_millis() + 1).unwrap_or(PollTimeout::MAX)
            }
        };
        match poll(descriptors, timeout) {
            Ok(0) | Err(Errno::EINTR) => {}
            Ok(_) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Limits the bytes that a TCP socket accepts beyond those that it has sent.
pub fn limit_unsent_bytes(socket: impl AsFd, limit: u32) -> nix::Result<()> {
    let socket = socket.as_fd().as_raw_fd();
    let (value, size) = (ptr::from_ref(&limit).cast(), size_of_val(&limit) as libc::socklen_t);
    // SAFETY: the pointer and the size describe `limit`.
    let result = unsafe { libc::setsockopt(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, value, size) };
    Errno::result(result).map(drop)
}

/// Logs the line as information from a daemon.
pub fn syslog(line: String) -> io::Result<()> {
    let line = CString::new(line)?;
    // SAFETY: the format takes one terminated string.
    unsafe { libc::syslog(libc::LOG_DAEMON | libc::LOG_INFO, c"fenceline: %s".as_ptr(), line.as_ptr()) };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::poll::PollFlags;
    use std::process::Command;

    #[test]
    fn an_exit_by_a_real_time_signal_is_read_and_the_child_is_left_to_be_reaped() {
        let mut child = Command::new("sh").args(["-c", "kill -40 $$"]).spawn().unwrap();
        let pidfd = Pidfd::open(child.id() as i32).unwrap();
        wait_until_ready(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], None).unwrap();
        assert_eq!(pidfd.peek_exit(), Ok(Some(Exit::Signal(40))));
        assert!(!child.wait().unwrap().success());
    }
}
