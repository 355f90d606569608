//! The server's end of its socket pair with slurmstepd.

use fenceline_common::channel::{self, Command, Notice, Protocol};
use fenceline_common::frame::{FrameError, FrameReader, Framed, Received};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use std::{
    io::{self, IoSlice, Write},
    os::fd::{AsFd, BorrowedFd},
    os::unix::net::UnixStream,
    sync::{Mutex, Once, OnceLock},
    time::Instant,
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

    /// Waits until a command begins to arrive, one of the `others` is readable, or the deadline passes. Returns
    /// whether a command has, and which of the others are.
    pub fn wait(&self, others: [Option<BorrowedFd<'_>>; 2], deadline: Option<Instant>) -> (bool, [bool; 2]) {
        let has_bytes = self.reader.held() > 0;
        // The reader holds few commands at a time, so handling them first delays the other descriptors little.
        if self.reader.has_frame() || (others.iter().all(Option::is_none) && deadline.is_none()) {
            return (true, [false; 2]);
        }
        let left = deadline.map(|at| at.saturating_duration_since(Instant::now()).as_millis() + 1);
        let timeout =
            if has_bytes { Some(0) } else { left.map(|left| u16::try_from(left).unwrap_or(u16::MAX)) };
        let all = [Some(self.socket.as_fd()), others[0], others[1]];
        let mut sources: Vec<_> =
            all.iter().flatten().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        while poll(&mut sources, timeout) == Err(Errno::EINTR) {}
        let mut states = sources.iter().map(|source| source.any() != Some(false));
        let [command, first, second] = all.map(|source| source.is_some() && states.next() == Some(true));
        (command || has_bytes, [first, second])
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

/// Tells slurmstepd of the protocol, the first time that a rank connects in it.
pub fn note_protocol(protocol: Protocol) {
    static NOTED: [Once; 3] = [const { Once::new() }; 3];
    NOTED[protocol as usize].call_once(|| send(Notice::Protocol(protocol)));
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
