//! slurmstepd's end of its socket pair with the server. It never blocks.

use crate::step::limits;
use crate::transport::write_queue::WriteQueue;
use fenceline_common::channel::{self, Command, Decoder, FrameError, Notice};
use std::{
    io::ErrorKind,
    net::Shutdown,
    os::fd::{AsFd, BorrowedFd},
    os::unix::net::UnixStream,
};

pub enum Received {
    /// A whole notice, with the size of its frame.
    Notice(Notice, usize),
    /// Bytes have come, and the next call may give a notice.
    Bytes,
    Nothing,
    Closed,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("cannot be sent {0}")]
    Frame(#[from] FrameError),
    #[error("has left more than the limit of {} bytes unread", limits::SERVER_QUEUE_BYTES)]
    QueueFull,
}

pub struct Channel {
    socket: UnixStream,
    decoder: Decoder<Notice>,
    unsent: WriteQueue,
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, decoder: Decoder::default(), unsent: WriteQueue::default() }
    }

    pub fn queue(&mut self, command: Command) -> Result<(), SendError> {
        self.unsent.push(&channel::encode(command)?);
        if self.unsent.size_in_bytes() as u64 > limits::SERVER_QUEUE_BYTES {
            return Err(SendError::QueueFull);
        }
        Ok(())
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Writes what fits. An error is ignored here, since [`Self::receive`] tells of a server that has gone.
    pub fn flush(&mut self) {
        let _ = self.unsent.flush(&self.socket);
    }

    /// Reads at most once.
    pub fn receive(&mut self) -> Result<Received, FrameError> {
        if let Some((notice, size)) = self.decoder.next_message()? {
            return Ok(Received::Notice(notice, size));
        }
        Ok(match self.decoder.read_from(&self.socket) {
            Ok(1..) => Received::Bytes,
            Err(error) if error.kind() == ErrorKind::Interrupted => Received::Bytes,
            Err(error) if error.kind() == ErrorKind::WouldBlock => Received::Nothing,
            _ => Received::Closed,
        })
    }

    /// The server exits when it sees the socket closed.
    pub fn close(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        self.unsent = WriteQueue::default();
        self.decoder = Decoder::default();
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
