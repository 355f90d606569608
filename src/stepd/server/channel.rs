//! slurmstepd's end of its socket pair with the server. It never blocks.

use crate::step::limits;
use bytes::{Buf, Bytes};
use fenceline_common::channel::{self, Command, Decoder, FrameError, Notice};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use std::{
    collections::VecDeque,
    io::{ErrorKind, IoSlice},
    net::Shutdown,
    os::fd::{AsFd, BorrowedFd},
    os::unix::net::UnixStream,
};

const PIECES_IN_A_WRITE: usize = 256;
/// What a queued piece costs beyond its bytes.
const PIECE_BYTES: u64 = 128;

pub enum Received {
    /// With the size of its frame.
    Notice(Notice, usize),
    /// Only a part of one.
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
    unsent: VecDeque<Bytes>,
    unsent_bytes: u64,
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, decoder: Decoder::default(), unsent: VecDeque::new(), unsent_bytes: 0 }
    }

    pub fn queue(&mut self, command: Command) -> Result<(), SendError> {
        let frame = channel::encode(command)?;
        self.unsent_bytes += frame.len() as u64;
        self.unsent.extend(frame.pieces().iter().cloned());
        let held = self.unsent_bytes + self.unsent.len() as u64 * PIECE_BYTES;
        if held > limits::SERVER_QUEUE_BYTES { Err(SendError::QueueFull) } else { Ok(()) }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Writes what fits. A server that has gone shows when reading.
    pub fn flush(&mut self) {
        while self.has_unsent() {
            let slices: Vec<_> =
                self.unsent.iter().take(PIECES_IN_A_WRITE).map(|piece| IoSlice::new(piece)).collect();
            let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
            let Ok(mut count) = sendmsg(&self.socket, &slices, &mut SendAncillaryBuffer::default(), flags)
            else {
                return;
            };
            self.unsent_bytes -= count as u64;
            while let Some(piece) = self.unsent.pop_front_if(|piece| piece.len() <= count) {
                count -= piece.len();
            }
            if let Some(piece) = self.unsent.front_mut() {
                piece.advance(count);
            }
        }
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

    /// The server exits when it reads this.
    pub fn close(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        (self.unsent, self.unsent_bytes, self.decoder) = Default::default();
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
