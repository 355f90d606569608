//! A frame is the lengths of its header and its data, four bytes each, then the encoded message, and then
//! the message's rank data, which is never parsed.

use crate::step::{Payload, limits};
use bytes::{Buf, Bytes};
use serde::{Serialize, de::DeserializeOwned};
use std::{io, marker::PhantomData, mem, os::fd::AsFd};

const PREFIX: usize = 8;
/// Frames up to this size share the decoder's buffer, and their data is copied out of it. A larger frame's
/// data takes the buffer with it instead.
const SMALL: usize = 64 << 10;
/// The buffer grows by this much at most, or by as much as it already holds. A sender that announces a large
/// frame and never sends it therefore costs little memory.
const GROWTH: usize = 4 << 20;
/// The buffer is zeroed only this far ahead of the data, so that it is still in the CPU's cache for the read.
const LARGEST_READ: usize = 512 << 10;

/// A message that travels in frames, with its rank data apart from its other fields.
pub trait Framed: Serialize + DeserializeOwned {
    /// The limit on the encoded message.
    const HEADER_BYTES: u64;

    fn take_data(&mut self) -> Payload;

    /// `None` if this kind of message carries no data.
    fn put_data(&mut self, data: Bytes) -> Option<()>;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a message of {bytes} bytes, past the limit of {limit}")]
    TooLarge { bytes: u64, limit: u64 },
    #[error("a malformed message")]
    Malformed,
}

fn check_lengths<T: Framed>(header: u64, data: u64) -> Result<(), FrameError> {
    for (bytes, limit) in [(header, T::HEADER_BYTES), (data, limits::COLLECTIVE_BYTES)] {
        if bytes > limit {
            return Err(FrameError::TooLarge { bytes, limit });
        }
    }
    Ok(())
}

/// Returns the frame as a list of pieces, so that the message's data is not copied.
pub fn encode<T: Framed>(mut message: T) -> Result<Payload, FrameError> {
    let data = message.take_data();
    let mut head = Vec::with_capacity(64);
    head.extend([0; PREFIX]);
    let mut head = postcard::to_extend(&message, head).map_err(|_| FrameError::Malformed)?;
    let header = head.len() - PREFIX;
    check_lengths::<T>(header as u64, data.len() as u64)?;
    head[..PREFIX]
        .copy_from_slice([header, data.len()].map(|length| (length as u32).to_be_bytes()).as_flattened());
    let mut frame = Payload::from(Bytes::from(head));
    frame.append(&data);
    Ok(frame)
}

/// Buffers the bytes of a stream, and decodes the messages in them.
pub struct Decoder<T> {
    buffer: Vec<u8>,
    /// `buffer[start..filled]` has been received and not yet decoded.
    start: usize,
    filled: usize,
    messages: PhantomData<T>,
}

impl<T> Default for Decoder<T> {
    fn default() -> Self {
        Self { buffer: Vec::new(), start: 0, filled: 0, messages: PhantomData }
    }
}

impl<T: Framed> Decoder<T> {
    /// Where the next frame's header ends, and where the frame does.
    fn ends(&self) -> Result<Option<(usize, usize)>, FrameError> {
        let Some(mut prefix) = self.buffer[self.start..self.filled].get(..PREFIX) else { return Ok(None) };
        let (header, data) = (prefix.get_u32(), prefix.get_u32());
        check_lengths::<T>(header.into(), data.into())?;
        let header_end = PREFIX + header as usize;
        Ok(Some((header_end, header_end + data as usize)))
    }

    pub fn holds_bytes(&self) -> bool {
        self.start < self.filled
    }

    fn discard_decoded(&mut self) {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.filled, 0);
            self.filled -= self.start;
            self.start = 0;
        }
    }

    /// Reads once, and returns the number of bytes. Call it when [`Self::next_message`] has returned `None`.
    pub fn read_from(&mut self, source: impl AsFd) -> io::Result<usize> {
        self.discard_decoded();
        let held = self.filled;
        let wanted = self.ends().ok().flatten().map_or(0, |(_, end)| end).max(SMALL);
        if self.buffer.capacity() == held || wanted == SMALL {
            let room = wanted.saturating_sub(held).clamp(1, held.max(GROWTH));
            self.buffer.reserve_exact((held + room).saturating_sub(self.buffer.len()));
        }
        let end = self.buffer.capacity().min(held + LARGEST_READ);
        self.buffer.resize(end, 0);
        let count = nix::unistd::read(source, &mut self.buffer[held..])?;
        self.filled += count;
        Ok(count)
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.discard_decoded();
        self.buffer.truncate(self.filled);
        self.buffer.extend_from_slice(bytes);
        self.filled = self.buffer.len();
    }

    /// The next whole message, with the size of its frame.
    pub fn next_message(&mut self) -> Result<Option<(T, usize)>, FrameError> {
        let Some((header_end, end)) = self.ends()? else { return Ok(None) };
        let Some(frame) = self.buffer[self.start..self.filled].get(..end) else { return Ok(None) };
        let Ok((mut message, [])) = postcard::take_from_bytes::<T>(&frame[PREFIX..header_end]) else {
            return Err(FrameError::Malformed);
        };
        let data = if end > SMALL && end == self.filled {
            self.filled = 0;
            Bytes::from(mem::take(&mut self.buffer)).slice(header_end..end)
        } else {
            self.start += end;
            Bytes::copy_from_slice(&frame[header_end..])
        };
        if !data.is_empty() {
            message.put_data(data).ok_or(FrameError::Malformed)?;
        }
        Ok(Some((message, end)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{channel::Notice, step::Rank};
    use std::{io::Write, os::unix::net::UnixStream, thread};

    #[test]
    fn small_and_large_frames_are_read_whole_and_in_order() {
        let sizes = [1, SMALL - 20, 3, SMALL + 1, 5, GROWTH + LARGEST_READ + 7, 2 * SMALL, 9];
        let data = |size: usize| Bytes::from_iter((0..size).map(|at| (at % 251 + size) as u8));
        let (mut sender, receiver) = UnixStream::pair().unwrap();
        thread::spawn(move || {
            for size in sizes {
                sender.write_all(&encode(Notice::Saved(Rank(0), data(size))).unwrap().joined()).unwrap();
            }
        });
        let mut decoder = Decoder::<Notice>::default();
        let mut received = Vec::new();
        while decoder.read_from(&receiver).unwrap() > 0 {
            while let Some((Notice::Saved(_, data), _)) = decoder.next_message().unwrap() {
                received.push(data);
            }
        }
        assert!(received == sizes.map(data));
        assert!(!decoder.holds_bytes());
    }
}
