//! The frames in which messages travel between nodes.

use crate::step::{Payload, limits};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use fenceline_common::frame::FrameError;

/// A frame starts with its body's length (4 bytes), its number (8) and an acknowledgement (8).
pub const FRAME_PREFIX: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(
        "the start of a frame, past the limit of {} bytes for all unfinished ones,",
        limits::UNFINISHED_BYTES
    )]
    TooMuchUnfinished,
    #[error("a hello past the limit of {} peers", limits::PEERS)]
    TooManyPeers,
    #[error(
        "the limit of {} queued messages or {} bytes is reached",
        limits::QUEUED_MESSAGES,
        limits::QUEUED_BYTES
    )]
    QueueFull,
    #[error("wire version {0}, where {ours} is spoken", ours = super::VERSION)]
    Version(u16),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frame {
    /// Counts from 1 in each direction. 0 is a bare acknowledgement.
    pub number: u64,
    /// The sender has every frame up to this number.
    pub acknowledged: u64,
    pub body: Payload,
}

impl Frame {
    pub fn into_pieces(self) -> Payload {
        let mut prefix = BytesMut::with_capacity(FRAME_PREFIX);
        prefix.put_u32(self.body.len() as u32);
        prefix.put_u64(self.number);
        prefix.put_u64(self.acknowledged);
        let mut pieces = Payload::from(prefix.freeze());
        pieces.append(&self.body);
        pieces
    }

    /// Takes the first frame off `bytes`. `None` if it is not all there.
    pub fn split_from(bytes: &mut Bytes) -> Option<Self> {
        let length = bytes.try_get_u32().ok()? as usize;
        let (number, acknowledged) = (bytes.try_get_u64().ok()?, bytes.try_get_u64().ok()?);
        (length <= bytes.len()).then(|| Self { number, acknowledged, body: bytes.split_to(length).into() })
    }
}
