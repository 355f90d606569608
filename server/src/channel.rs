//! The server's end of its socket pair with slurmstepd.

use fenceline_common::channel::{self, Command, Decoder, FrameError, Notice};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use std::{
    io::{self, IoSlice, Write},
    os::fd::AsFd,
    os::unix::net::UnixStream,
    sync::{Mutex, OnceLock},
};

/// Unset while a library is only being tried.
static SENDER: OnceLock<Mutex<UnixStream>> = OnceLock::new();

pub struct Commands {
    socket: UnixStream,
    decoder: Decoder<Command>,
}

impl Commands {
    /// Also makes the socket the one that [`tell`] writes to.
    pub fn open(socket: UnixStream) -> io::Result<Self> {
        let sender = socket.try_clone()?;
        SENDER.get_or_init(|| Mutex::new(sender));
        Ok(Self { socket, decoder: Decoder::default() })
    }

    /// Waits until a command begins to come or `other` is readable, and returns whether it is.
    pub fn is_preceded_by(&self, other: impl AsFd) -> bool {
        let timeout = self.decoder.holds_bytes().then(Timespec::default);
        let mut sources = [PollFd::new(&other, PollFlags::IN), PollFd::new(&self.socket, PollFlags::IN)];
        let _ = retry_on_intr(|| poll(&mut sources, timeout.as_ref()));
        !sources[0].revents().is_empty()
    }

    /// Waits for the next command. The process ends if slurmstepd has gone.
    pub fn receive(&mut self) -> Command {
        loop {
            if let Some((command, _)) = self.decoder.next_message().expect("slurmstepd is of this release") {
                return command;
            }
            match self.decoder.read_from(&self.socket) {
                Ok(1..) => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => exit(0),
            }
        }
    }
}

/// Returns when the notice is in the socket, where it outlives this process.
pub fn try_tell(notice: Notice) -> Result<(), FrameError> {
    let frame = channel::encode(notice)?;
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

pub fn tell(notice: Notice) {
    if let Err(error) = try_tell(notice) {
        fail(format!("it cannot send {error}"));
    }
}

/// Has slurmstepd end the step.
pub fn fail(reason: String) -> ! {
    let _ = try_tell(Notice::Failed(reason));
    exit(1)
}

/// libpmix's threads are still running, so no library's destructor may.
pub fn exit(code: i32) -> ! {
    // SAFETY: it has no conditions.
    unsafe { libc::_exit(code) }
}
