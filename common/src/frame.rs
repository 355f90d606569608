//! How messages travel over a stream, between nodes and between slurmstepd and the server.
//!
//! A frame is a prefix, which holds the length of its body, and then the body. A message's body is the length of
//! its header, the header, and its rank data. The header is the encoded message; rank data is never parsed.

use crate::step::{Payload, limits};
use bytes::{Buf, Bytes};
use nix::{errno::Errno, libc};
use serde::{Serialize, de::DeserializeOwned};
use std::{mem, os::fd::AsFd, os::fd::AsRawFd};

/// Frames up to this size are copied out of the reader's buffer. A larger one takes the buffer with it.
const SMALL: usize = 16 << 10;
/// The buffer grows by this much at most, or by as much as it already holds. A sender that announces a large
/// frame and never sends it therefore costs little memory.
const GROWTH: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a message of {bytes} bytes, past the limit of {limit}")]
    TooLarge { bytes: u64, limit: u64 },
    #[error("a malformed message")]
    Malformed,
}

fn check_length(bytes: usize, limit: u64) -> Result<(), FrameError> {
    if bytes as u64 > limit { Err(FrameError::TooLarge { bytes: bytes as u64, limit }) } else { Ok(()) }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain values can be encoded")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FrameError> {
    decode_within(bytes, limits::HEADER_BYTES)
}

fn decode_within<T: DeserializeOwned>(bytes: &[u8], limit: u64) -> Result<T, FrameError> {
    check_length(bytes.len(), limit)?;
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(FrameError::Malformed),
    }
}

/// A message that may carry rank data.
pub trait Framed: Serialize + DeserializeOwned {
    const FORMAT: Format;
    const LONGEST_HEADER: u64 = limits::HEADER_BYTES;

    fn data(&mut self) -> Option<&mut Payload>;

    /// The rank data is not copied.
    fn into_body(mut self) -> Result<Payload, FrameError> {
        let data = self.data().map(mem::take).unwrap_or_default();
        let header = encode(&self);
        check_length(header.len(), Self::LONGEST_HEADER)?;
        let mut body =
            Payload::from(Bytes::from([&(header.len() as u32).to_be_bytes()[..], &header].concat()));
        body.append(&data);
        check_length(body.len(), Self::FORMAT.longest_body)?;
        Ok(body)
    }

    fn from_body(mut body: Bytes) -> Result<Self, FrameError> {
        let length = body.try_get_u32().map_err(|_| FrameError::Malformed)? as usize;
        let header = body.get(..length).ok_or(FrameError::Malformed)?;
        let mut message: Self = decode_within(header, Self::LONGEST_HEADER)?;
        body.advance(length);
        match message.data() {
            Some(data) => *data = body.into(),
            None if body.is_empty() => {}
            None => return Err(FrameError::Malformed),
        }
        Ok(message)
    }
}

#[derive(Clone, Copy)]
pub struct Format {
    pub prefix_bytes: usize,
    /// Where in the prefix the four bytes of the body's length are.
    pub length_at: usize,
    pub longest_body: u64,
}

#[derive(Debug, PartialEq)]
pub enum Received {
    /// A whole frame, with its prefix.
    Frame(Bytes),
    /// Bytes have come, and the next call may give a frame.
    Bytes,
    /// The read would block, or has timed out.
    Nothing,
    Closed,
}

/// Cuts a stream into frames. While no frame is unfinished, it holds no memory.
pub struct FrameReader {
    format: Format,
    buffer: Vec<u8>,
    /// What lies before this has been given out.
    start: usize,
}

impl FrameReader {
    pub fn new(format: Format) -> Self {
        Self { format, buffer: Vec::new(), start: 0 }
    }

    /// The bytes that have been read and not given out.
    pub fn held(&self) -> usize {
        self.buffer.len() - self.start
    }

    /// Whether the next call has something to say without reading.
    pub fn has_frame(&self) -> bool {
        self.next_length().map_or(true, |length| length.is_some_and(|length| length <= self.held()))
    }

    /// The whole length of the next frame, once its prefix tells it.
    fn next_length(&self) -> Result<Option<usize>, FrameError> {
        let mut field = self.buffer.get(self.start + self.format.length_at..).unwrap_or_default();
        let Ok(body) = field.try_get_u32() else { return Ok(None) };
        check_length(body as usize, self.format.longest_body)?;
        Ok(Some(self.format.prefix_bytes + body as usize))
    }

    /// Gives out a frame that is whole, or else reads once.
    pub fn receive(&mut self, source: impl AsFd) -> Result<Received, FrameError> {
        let length = self.next_length()?;
        if let Some(length) = length.filter(|&length| length <= self.held()) {
            return Ok(Received::Frame(self.take(length)));
        }
        self.buffer.drain(..mem::take(&mut self.start));
        let held = self.buffer.len();
        if held == self.buffer.capacity() {
            let wanted = length.unwrap_or_default().max(SMALL).max(held + 1);
            self.buffer.reserve_exact((wanted - held).min(held.max(GROWTH)));
        }
        let result = read_appending(source, &mut self.buffer);
        if self.buffer.is_empty() {
            self.buffer = Vec::new();
        }
        Ok(match result {
            Ok(1..) | Err(Errno::EINTR) => Received::Bytes,
            Err(Errno::EAGAIN) => Received::Nothing,
            Ok(0) | Err(_) => Received::Closed,
        })
    }

    fn take(&mut self, length: usize) -> Bytes {
        if length > SMALL && length == self.buffer.len() {
            return mem::take(&mut self.buffer).into();
        }
        self.start += length;
        Bytes::copy_from_slice(&self.buffer[self.start - length..self.start])
    }
}

/// Reads once into the vector's spare capacity, without first filling that with zeros.
#[allow(unsafe_code)]
fn read_appending(source: impl AsFd, bytes: &mut Vec<u8>) -> nix::Result<usize> {
    let spare = bytes.spare_capacity_mut();
    // SAFETY: the kernel writes no more than the spare capacity.
    let count = unsafe { libc::read(source.as_fd().as_raw_fd(), spare.as_mut_ptr().cast(), spare.len()) };
    let count = Errno::result(count)? as usize;
    // SAFETY: the kernel has written that many bytes after the vector's end.
    unsafe { bytes.set_len(bytes.len() + count) };
    Ok(count)
}
