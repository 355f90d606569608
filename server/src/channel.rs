//! The server's end of its socket pair with slurmstepd.

use fenceline_common::channel::{self, Command, Notice};
use fenceline_common::frame::{FrameError, FrameReader, Framed, Received};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{
    io::{self, IoSlice, Write},
    os::fd::AsFd,
    os::unix::net::UnixStream,
    sync::{Mutex, OnceLock},
};

/// The socket that notices go to. It is unset under `fenceline-server try`, which has no slurmstepd.
static SENDER: OnceLock<Mutex<UnixStream>> = OnceLock::new();

/// The stream of commands from slurmstepd.
pub struct Commands {
    socket: UnixStream,
    reader: FrameReader,
}

impl Commands {
    /// Also makes the socket the one that [`send`] writes to.
    pub fn open(socket: UnixStream) -> io::Result<Self> {
        let sender = socket.try_clone()?;
        SENDER.get_or_init(|| Mutex::new(sender));
        Ok(Self { socket, reader: FrameReader::new(Command::FORMAT) })
    }

    /// Waits until a command begins to arrive or `other` is readable. Returns whether `other` is readable.
    pub fn wait_unless_readable(&self, other: impl AsFd) -> bool {
        let timeout = if self.reader.held() > 0 { PollTimeout::ZERO } else { PollTimeout::NONE };
        let mut sources = [other.as_fd(), self.socket.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        while poll(&mut sources, timeout) == Err(Errno::EINTR) {}
        sources[0].any() != Some(false)
    }

    /// Waits for the next command. The process ends if slurmstepd has gone.
    pub fn receive(&mut self) -> Command {
        loop {
            match self.reader.receive(&self.socket) {
                Ok(Received::Frame(frame)) => {
                    return channel::from_frame(&frame).expect("slurmstepd is of this release");
                }
                Ok(Received::Bytes) => {}
                _ => exit(0),
            }
        }
    }
}

/// Sends a notice to slurmstepd. Once this returns, the notice is delivered even if this process dies.
pub fn try_send(notice: Notice) -> Result<(), FrameError> {
    let frame = channel::to_frame(notice)?;
    let Some(sender) = SENDER.get() else { return Ok(()) };
    let mut socket = sender.lock().unwrap();
    let mut slices: Vec<_> = frame.pieces().iter().map(|piece| IoSlice::new(piece)).collect();
    let mut unsent = &mut slices[..];
    while !unsent.is_empty() {
        match socket.write_vectored(unsent) {
            Ok(count) => IoSlice::advance_slices(&mut unsent, count),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) => exit(0),
        }
    }
    Ok(())
}

/// Like [`try_send`], but a notice that is too large ends the step.
pub fn send(notice: Notice) {
    if let Err(error) = try_send(notice) {
        fail(format!("it cannot send {error}"));
    }
}

/// Has slurmstepd end the step.
pub fn fail(reason: String) -> ! {
    let _ = try_send(Notice::Failed(reason));
    exit(1)
}

/// Exits without running the libraries' destructors, which would free what libpmix's threads still use.
pub fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}
