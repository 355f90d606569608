//! A frame is the lengths of its header and its data, four bytes each, then the encoded message, and then
//! the message's rank data, which is never parsed.

use crate::step::{Payload, limits};
use bytes::{Buf, Bytes};
use rustix::buffer::spare_capacity;
use serde::{Serialize, de::DeserializeOwned};
use std::{io, marker::PhantomData, mem, os::fd::AsFd};

const PREFIX: usize = 8;
/// Frames up to this size share a buffer. A larger one gets its own, which its data then keeps.
const SMALL: usize = 64 << 10;
/// Room is made by this much, or by as much as has come, so a length that is only claimed costs little.
const GROWTH: usize = 4 << 20;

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

/// The frame, in pieces that share the message's data.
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

/// Gathers bytes, and gives out the messages in them.
pub struct Decoder<T> {
    buffer: Vec<u8>,
    /// How much of the buffer has been given out.
    start: usize,
    messages: PhantomData<T>,
}

impl<T> Default for Decoder<T> {
    fn default() -> Self {
        Self { buffer: Vec::new(), start: 0, messages: PhantomData }
    }
}

impl<T: Framed> Decoder<T> {
    /// Where the next frame's header ends, and where the frame does.
    fn ends(&self) -> Result<Option<(usize, usize)>, FrameError> {
        let Some(mut prefix) = self.buffer[self.start..].get(..PREFIX) else { return Ok(None) };
        let (header, data) = (prefix.get_u32(), prefix.get_u32());
        check_lengths::<T>(header.into(), data.into())?;
        let header_end = PREFIX + header as usize;
        Ok(Some((header_end, header_end + data as usize)))
    }

    pub fn holds_bytes(&self) -> bool {
        self.start < self.buffer.len()
    }

    fn drop_taken(&mut self) {
        self.buffer.drain(..self.start);
        self.start = 0;
    }

    /// Reads once, and returns the count. Call when [`Self::next_message`] has none.
    pub fn read_from(&mut self, source: impl AsFd) -> io::Result<usize> {
        self.drop_taken();
        let held = self.buffer.len();
        let wanted = self.ends().ok().flatten().map_or(0, |(_, end)| end).max(SMALL);
        if self.buffer.capacity() == held || wanted == SMALL {
            self.buffer.reserve_exact(wanted.saturating_sub(held).clamp(1, held.max(GROWTH)));
        }
        Ok(rustix::io::read(source, spare_capacity(&mut self.buffer))?)
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.drop_taken();
        self.buffer.extend_from_slice(bytes);
    }

    /// The next whole message, with the size of its frame.
    pub fn next_message(&mut self) -> Result<Option<(T, usize)>, FrameError> {
        let Some((header_end, end)) = self.ends()? else { return Ok(None) };
        let Some(frame) = self.buffer[self.start..].get(..end) else { return Ok(None) };
        let Ok((mut message, [])) = postcard::take_from_bytes::<T>(&frame[PREFIX..header_end]) else {
            return Err(FrameError::Malformed);
        };
        let data = if end > SMALL && end == self.buffer.len() {
            Bytes::from(mem::take(&mut self.buffer)).slice(header_end..)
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
