//! One TCP connection: its handshake, and then frames.

use super::random;
use crate::step::{Payload, Peer, Secret};
use crate::wire::handshake::{
    self, CHALLENGE_BYTES, HELLO_BYTES, Hello, Nonce, PROOF_BYTES, Protocol, Refusal,
};
use crate::wire::{FRAME_PREFIX, Frame, WireError};
use bytes::{Buf, Bytes, BytesMut};
use mio::net::TcpStream;
use rustix::{buffer::spare_capacity, io::Errno};
use smallvec::SmallVec;
use std::{
    collections::VecDeque,
    io::{self, ErrorKind, IoSlice},
    net::SocketAddr,
};

/// What the kernel holds back is beyond our priorities, so it is kept short.
const UNSENT_IN_KERNEL: u32 = 256 << 10;
const PIECES_AT_ONCE: usize = 64;
/// Room is made at once for a frame up to this size; a larger one must show its bytes first.
const TRUSTED_LENGTH: usize = 1 << 20;

/// Who this end is.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub job: u32,
    pub me: Peer,
    pub secret: Secret,
    pub protocol: Protocol,
    pub port: u16,
}

impl Identity {
    /// `secret` is the callee's.
    pub(super) fn hello(&self, to: Peer, secret: &Secret) -> io::Result<Vec<u8>> {
        Ok(Hello {
            protocol: self.protocol,
            job: self.job,
            from: self.me,
            to,
            port: self.port,
            nonce: random()?,
        }
        .seal(secret))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Breach {
    #[error("it closed the connection")]
    Closed,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("it sent {0}")]
    Wire(#[from] WireError),
}

enum Stage {
    AwaitingChallenge { hello: Vec<u8>, secret: Secret },
    AwaitingHello,
    AwaitingProof { sealed: Vec<u8>, hello: Hello, nonce: Nonce },
    Open,
}

pub enum Handshake {
    Pending,
    /// With the caller's hello, at the callee's end.
    Proved(Option<Hello>),
}

pub struct Connection {
    pub stream: TcpStream,
    stage: Stage,
    incoming: BytesMut,
    /// The start of one frame, and its whole length. The rest is read straight into place.
    partial: Option<(Vec<u8>, usize)>,
    outgoing: VecDeque<Bytes>,
}

impl Connection {
    pub fn dial(address: SocketAddr, hello: Vec<u8>, secret: Secret) -> io::Result<Self> {
        let mut connection = Self::accepted(TcpStream::connect(address)?);
        connection.outgoing.push_back(hello.clone().into());
        connection.stage = Stage::AwaitingChallenge { hello, secret };
        Ok(connection)
    }

    pub fn accepted(stream: TcpStream) -> Self {
        // Both only tune.
        let _ = stream.set_nodelay(true);
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_IN_KERNEL);
        Self {
            stream,
            stage: Stage::AwaitingHello,
            incoming: BytesMut::new(),
            partial: None,
            outgoing: VecDeque::new(),
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    pub fn unfinished_bytes(&self) -> usize {
        self.incoming.len() + self.partial.as_ref().map_or(0, |(bytes, _)| bytes.len())
    }

    /// Takes the handshake as far as the bytes allow. It reads no byte beyond it.
    pub fn shake_hands(&mut self, identity: &Identity) -> Result<Handshake, Breach> {
        loop {
            self.flush()?;
            let needed = match self.stage {
                Stage::AwaitingChallenge { .. } => CHALLENGE_BYTES,
                Stage::AwaitingHello => HELLO_BYTES,
                Stage::AwaitingProof { .. } => PROOF_BYTES,
                Stage::Open => return Ok(Handshake::Proved(None)),
            };
            let read = self.read_into(&mut [0; HELLO_BYTES][..needed - self.incoming.len()])?;
            if matches!(self.stage, Stage::AwaitingHello) && !Hello::may_start(&self.incoming) {
                return Err(Refusal::Garbage.into());
            } else if read.is_none() {
                return Ok(Handshake::Pending);
            } else if self.incoming.len() < needed {
                continue;
            }
            let received = self.incoming.split().to_vec();
            match &self.stage {
                Stage::AwaitingChallenge { hello, secret } => {
                    self.outgoing.push_back(handshake::respond(secret, hello, &received)?.to_vec().into());
                    self.stage = Stage::Open;
                }
                Stage::AwaitingProof { sealed, hello, nonce } => {
                    handshake::conclude(&identity.secret, sealed, nonce, &received)?;
                    let hello = *hello;
                    self.stage = Stage::Open;
                    return Ok(Handshake::Proved(Some(hello)));
                }
                _ => {
                    let (hello, nonce) =
                        (Hello::open(&received, &identity.secret, identity.job, identity.me)?, random()?);
                    self.outgoing.push_back(handshake::challenge(&identity.secret, &received, &nonce).into());
                    self.stage = Stage::AwaitingProof { sealed: received, hello, nonce };
                }
            }
        }
    }

    /// Reads once: at most `scratch` holds, or the rest of a frame. `None` if nothing has come, and
    /// otherwise whether more may be waiting.
    pub fn read_into(&mut self, scratch: &mut [u8]) -> Result<Option<bool>, Breach> {
        let (outcome, room) = match &mut self.partial {
            Some((bytes, length)) => {
                if bytes.len() == bytes.capacity() {
                    bytes.reserve_exact((*length - bytes.len()).min(bytes.len().max(TRUSTED_LENGTH)));
                }
                let room = bytes.capacity() - bytes.len();
                (rustix::io::read(&self.stream, spare_capacity(bytes)), room)
            }
            None => {
                let outcome = rustix::io::read(&self.stream, &mut *scratch);
                self.incoming.extend_from_slice(&scratch[..outcome.unwrap_or(0)]);
                (outcome, scratch.len())
            }
        };
        if let Some((bytes, _)) = self.partial.take_if(|(bytes, length)| bytes.len() >= *length) {
            self.incoming = Bytes::from(bytes).into();
        }
        match outcome {
            Ok(0) => Err(Breach::Closed),
            Ok(count) => Ok(Some(count == room)),
            Err(Errno::INTR) => Ok(Some(true)),
            Err(Errno::AGAIN) => Ok(None),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame>, WireError> {
        let frame = Frame::split_from(&mut self.incoming)?;
        if let (None, Some(length)) = (&frame, Frame::claimed_length(&self.incoming)?) {
            // With room to spare, the read that ends the frame also shows that the socket is empty.
            let mut bytes = Vec::with_capacity(length.min(TRUSTED_LENGTH) + FRAME_PREFIX);
            bytes.extend_from_slice(&self.incoming.split());
            self.partial = Some((bytes, length));
        }
        if self.incoming.is_empty() {
            // An idle link holds no buffer.
            self.incoming = BytesMut::new();
        }
        Ok(frame)
    }

    pub fn queue(&mut self, bytes: &Payload) {
        self.outgoing.extend(bytes.pieces().iter().cloned());
    }

    /// Writes until all is out or the socket is full.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.outgoing.is_empty() {
            let mut written = match self.write_once() {
                Ok(written) => written,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            };
            while let Some(piece) = self.outgoing.front_mut().filter(|_| written > 0) {
                let taken = written.min(piece.len());
                piece.advance(taken);
                written -= taken;
                self.outgoing.pop_front_if(|piece| piece.is_empty());
            }
        }
        Ok(())
    }

    fn write_once(&self) -> io::Result<usize> {
        let slices: SmallVec<[_; 8]> =
            self.outgoing.iter().take(PIECES_AT_ONCE).map(|piece| IoSlice::new(piece)).collect();
        socket2::SockRef::from(&self.stream).send_vectored_with_flags(&slices, libc::MSG_NOSIGNAL)
    }
}
