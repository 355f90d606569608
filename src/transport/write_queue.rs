//! Bytes that wait for room in a socket. They are shared with their messages, and never copied.

use crate::step::Payload;
use bytes::{Buf, Bytes};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, sendmsg};
use smallvec::SmallVec;
use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    os::fd::AsRawFd,
};

const PIECES_IN_A_WRITE: usize = 256;
/// What a queued piece costs beyond its bytes.
const PIECE_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct WriteQueue {
    pieces: VecDeque<Bytes>,
    bytes: usize,
}

impl WriteQueue {
    pub fn push(&mut self, payload: &Payload) {
        self.bytes += payload.len();
        self.pieces.extend(payload.pieces().iter().cloned());
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// The memory that the queue holds.
    pub fn size_in_bytes(&self) -> usize {
        self.bytes + self.pieces.len() * PIECE_OVERHEAD
    }

    /// Writes until the queue is empty or the socket is full. It never raises SIGPIPE.
    pub fn flush(&mut self, socket: &impl AsRawFd) -> io::Result<()> {
        while !self.is_empty() {
            match self.write_once(socket) {
                Ok(count) => self.discard(count),
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn write_once(&self, socket: &impl AsRawFd) -> nix::Result<usize> {
        let slices: SmallVec<[_; 8]> =
            self.pieces.iter().take(PIECES_IN_A_WRITE).map(|piece| IoSlice::new(piece)).collect();
        sendmsg::<()>(socket.as_raw_fd(), &slices, &[], MsgFlags::MSG_NOSIGNAL, None)
    }

    fn discard(&mut self, mut count: usize) {
        self.bytes -= count;
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
        }
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(count);
        }
    }
}
