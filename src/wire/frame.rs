//! The frames in which messages travel between nodes, and the bounded encoding of values.

use super::Message;
use crate::step::{Payload, limits};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Serialize, de::DeserializeOwned};

/// A frame starts with its body's length (4 bytes), its number (8) and an acknowledgement (8).
pub const FRAME_PREFIX: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("a frame of {0} bytes is past the limit of {limit}", limit = limits::FRAME_BYTES)]
    FrameTooLarge(u64),
    #[error("a message header of {0} bytes is past the limit of {limit}", limit = limits::HEADER_BYTES)]
    HeaderTooLarge(u64),
    #[error(
        "the start of a frame, past the limit of {} bytes for all unfinished ones,",
        limits::UNFINISHED_BYTES
    )]
    TooMuchUnfinished,
    #[error("a hello past the limit of {} peers", limits::PEERS)]
    TooManyPeers,
    #[error("the limit of {} queued messages is reached", limits::QUEUED_MESSAGES)]
    QueueFull,
    #[error("wire version {0}, where {ours} is spoken", ours = super::VERSION)]
    Version(u16),
    #[error("a malformed message")]
    Malformed,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain values can be encoded")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, WireError> {
    if bytes.len() as u64 > limits::HEADER_BYTES {
        return Err(WireError::HeaderTooLarge(bytes.len() as u64));
    }
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(WireError::Malformed),
    }
}

impl Message {
    /// A frame's body: the header's length, the header, and the rank data.
    pub fn into_body(mut self) -> Result<Payload, WireError> {
        let data = self.payload_mut().map(std::mem::take).unwrap_or_default();
        let mut header = Vec::with_capacity(96);
        header.put_u32(0);
        let mut header = postcard::to_extend(&self, header).expect("plain values can be encoded");
        let length = header.len() as u64 - 4;
        let total = (header.len() + data.len()) as u64;
        if length > limits::HEADER_BYTES {
            return Err(WireError::HeaderTooLarge(length));
        } else if total > limits::FRAME_BYTES {
            return Err(WireError::FrameTooLarge(total));
        }
        header[..4].copy_from_slice(&(length as u32).to_be_bytes());
        let mut body = Payload::from(Bytes::from(header));
        body.append(&data);
        Ok(body)
    }

    pub fn from_body(mut body: Bytes) -> Result<Self, WireError> {
        let length = body.try_get_u32().map_err(|_| WireError::Malformed)? as usize;
        let mut message: Self = decode(body.get(..length).ok_or(WireError::Malformed)?)?;
        body.advance(length);
        match message.payload_mut() {
            Some(data) => *data = body.into(),
            None if body.is_empty() => {}
            None => return Err(WireError::Malformed),
        }
        Ok(message)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    /// Counts from 1 in each direction. 0 is a bare acknowledgement.
    pub number: u64,
    /// The sender has every frame up to this number.
    pub acknowledged: u64,
    pub body: Payload,
}

impl Frame {
    pub fn prefix(&self) -> Bytes {
        let mut prefix = BytesMut::with_capacity(FRAME_PREFIX);
        prefix.put_u32(self.body.len() as u32);
        prefix.put_u64(self.number);
        prefix.put_u64(self.acknowledged);
        prefix.freeze()
    }

    pub fn into_pieces(self) -> Payload {
        let mut pieces = Payload::from(self.prefix());
        pieces.append(&self.body);
        pieces
    }

    /// The whole length of the frame that `buffer` starts with, once its prefix is there.
    pub fn claimed_length(mut buffer: &[u8]) -> Result<Option<usize>, WireError> {
        match buffer.try_get_u32().map(u64::from) {
            Ok(length) if length > limits::FRAME_BYTES => Err(WireError::FrameTooLarge(length)),
            Ok(length) => Ok(Some(FRAME_PREFIX + length as usize)),
            Err(_) => Ok(None),
        }
    }

    /// Takes the first frame off `buffer`, if it is all there.
    pub fn split_from(buffer: &mut BytesMut) -> Result<Option<Self>, WireError> {
        let Some(length) = Self::claimed_length(buffer)?.filter(|&length| length <= buffer.len()) else {
            return Ok(None);
        };
        let mut frame = buffer.split_to(length).freeze();
        frame.advance(4);
        Ok(Some(Self { number: frame.get_u64(), acknowledged: frame.get_u64(), body: frame.into() }))
    }
}
