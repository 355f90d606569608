//! One TCP connection that never blocks: both sides of the handshake, and then frames.

use super::write_queue::WriteQueue;
use crate::step::{Payload, Peer, Secret};
use crate::sys;
use crate::wire::handshake::{
    self, CHALLENGE_BYTES, HELLO_BYTES, Hello, Nonce, PROOF_BYTES, Protocol, Refusal,
};
use crate::wire::{self, FRAME_PREFIX, Frame, WireError};
use bytes::{Bytes, BytesMut};
use mio::{Interest, net::TcpStream};
use nix::errno::Errno;
use std::io;

pub const READ_AND_WRITE: Interest = Interest::READABLE.add(Interest::WRITABLE);
/// An urgent frame cannot overtake what the kernel has accepted, so the kernel is given little in advance.
const UNSENT_IN_KERNEL: u32 = 256 << 10;
/// Memory is reserved at once for a frame up to this size. For a larger one it grows as the bytes come.
const TRUSTED_LENGTH: usize = 1 << 20;

pub fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

/// Who this end of a connection is.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub job: u32,
    pub me: Peer,
    pub secret: Secret,
    pub protocol: Protocol,
    /// Where this process listens, or 0.
    pub port: u16,
}

impl Identity {
    /// An identity with no port, and with none of the properties that only nodes compare.
    pub fn new(job: u32, me: Peer, secret: Secret) -> Self {
        Self { job, me, secret, protocol: Protocol { wire: wire::VERSION, pmix_major: 0, shape: 0 }, port: 0 }
    }

    /// `secret` is that of the callee's step.
    pub fn sealed_hello(&self, to: Peer, secret: &Secret) -> io::Result<Vec<u8>> {
        let Self { job, me, protocol, port, .. } = *self;
        Ok(Hello { protocol, job, from: me, to, port, nonce: random_bytes()? }.seal(secret))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("it closed the connection")]
    Closed,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("it sent {0}")]
    Wire(#[from] WireError),
}

enum Handshake {
    /// The caller has queued this sealed hello.
    AwaitingChallenge {
        hello: Vec<u8>,
        secret: Secret,
    },
    AwaitingHello,
    /// The callee has answered this hello with this nonce.
    AwaitingProof {
        sealed: Vec<u8>,
        hello: Hello,
        nonce: Nonce,
    },
    Done,
}

/// What one read of the socket found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadOutcome {
    Nothing,
    /// Fewer bytes than there was room for, so the socket is empty now.
    Short,
    /// More may be waiting.
    Full,
}

pub struct Connection {
    pub stream: TcpStream,
    handshake: Handshake,
    incoming: BytesMut,
    /// The start of one frame, and its whole length. The rest is read straight into place.
    partial: Option<(Vec<u8>, usize)>,
    outgoing: WriteQueue,
}

impl Connection {
    /// The end that dialled. `secret` is that of the callee's step.
    pub fn caller(stream: TcpStream, identity: &Identity, to: Peer, secret: Secret) -> io::Result<Self> {
        let hello = identity.sealed_hello(to, &secret)?;
        let mut connection = Self::callee(stream);
        connection.queue_bytes(hello.clone());
        connection.handshake = Handshake::AwaitingChallenge { hello, secret };
        Ok(connection)
    }

    /// The end that accepted.
    pub fn callee(stream: TcpStream) -> Self {
        // The connection works without these two options, only more slowly.
        let _ = stream.set_nodelay(true);
        let _ = sys::limit_unsent_bytes(&stream, UNSENT_IN_KERNEL);
        Self {
            stream,
            handshake: Handshake::AwaitingHello,
            incoming: BytesMut::new(),
            partial: None,
            outgoing: WriteQueue::default(),
        }
    }

    /// Whether the other end has proved that it knows the secret.
    pub fn is_authenticated(&self) -> bool {
        matches!(self.handshake, Handshake::Done)
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// How much has come of a frame that is not yet whole.
    pub fn unfinished_bytes(&self) -> usize {
        self.incoming.len() + self.partial.as_ref().map_or(0, |(bytes, _)| bytes.len())
    }

    /// Takes the handshake as far as the bytes allow, and reads no byte beyond it. When the callee's side is
    /// complete, it returns the caller's hello.
    pub fn shake_hands(&mut self, identity: &Identity) -> Result<Option<Hello>, ConnectionError> {
        loop {
            self.flush()?;
            let needed = match self.handshake {
                Handshake::AwaitingChallenge { .. } => CHALLENGE_BYTES,
                Handshake::AwaitingHello => HELLO_BYTES,
                Handshake::AwaitingProof { .. } => PROOF_BYTES,
                Handshake::Done => return Ok(None),
            };
            let read = self.read(&mut [0; HELLO_BYTES][..needed - self.incoming.len()])?;
            if matches!(self.handshake, Handshake::AwaitingHello) && !Hello::may_start(&self.incoming) {
                return Err(Refusal::Garbage.into());
            } else if read == ReadOutcome::Nothing {
                return Ok(None);
            } else if self.incoming.len() < needed {
                continue;
            }
            let received = self.incoming.split().to_vec();
            match &self.handshake {
                Handshake::AwaitingChallenge { hello, secret } => {
                    self.queue_bytes(handshake::respond(secret, hello, &received)?.to_vec());
                    self.handshake = Handshake::Done;
                }
                Handshake::AwaitingHello => {
                    let hello = Hello::open(&received, &identity.secret, identity.job, identity.me)?;
                    let nonce = random_bytes()?;
                    self.queue_bytes(handshake::challenge(&identity.secret, &received, &nonce));
                    self.handshake = Handshake::AwaitingProof { sealed: received, hello, nonce };
                }
                &Handshake::AwaitingProof { ref sealed, hello, nonce } => {
                    handshake::conclude(&identity.secret, sealed, &nonce, &received)?;
                    self.handshake = Handshake::Done;
                    return Ok(Some(hello));
                }
                Handshake::Done => return Ok(None),
            }
        }
    }

    /// Reads once: the rest of a frame that has begun, or else as much as `scratch` holds.
    pub fn read(&mut self, scratch: &mut [u8]) -> Result<ReadOutcome, ConnectionError> {
        let (result, room) = match &mut self.partial {
            Some((bytes, length)) => {
                if bytes.len() == bytes.capacity() {
                    bytes.reserve_exact((*length - bytes.len()).min(bytes.len().max(TRUSTED_LENGTH)));
                }
                let room = bytes.capacity() - bytes.len();
                (sys::read_appending(&self.stream, bytes), room)
            }
            None => {
                let result = nix::unistd::read(&self.stream, scratch);
                self.incoming.extend_from_slice(&scratch[..result.unwrap_or(0)]);
                (result, scratch.len())
            }
        };
        if let Some((bytes, _)) = self.partial.take_if(|(bytes, length)| bytes.len() >= *length) {
            self.incoming = Bytes::from(bytes).into();
        }
        match result {
            Ok(0) => Err(ConnectionError::Closed),
            Ok(count) if count < room => Ok(ReadOutcome::Short),
            Ok(_) | Err(Errno::EINTR) => Ok(ReadOutcome::Full),
            Err(Errno::EAGAIN) => Ok(ReadOutcome::Nothing),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }

    /// The next whole frame among the bytes that have been read.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, WireError> {
        let frame = Frame::split_from(&mut self.incoming)?;
        if let (None, Some(length)) = (&frame, Frame::claimed_length(&self.incoming)?) {
            // With room to spare, the read that ends the frame is short, and so shows that the socket is empty.
            let mut bytes = Vec::with_capacity(length.min(TRUSTED_LENGTH) + FRAME_PREFIX);
            bytes.extend_from_slice(&self.incoming.split());
            self.partial = Some((bytes, length));
        }
        if self.incoming.is_empty() {
            // This frees the buffer, so that an idle connection holds none.
            self.incoming = BytesMut::new();
        }
        Ok(frame)
    }

    pub fn queue_frame(&mut self, frame: &Frame) {
        self.outgoing.push(&frame.prefix().into());
        self.outgoing.push(&frame.body);
    }

    /// Queues a request to srun or its reply. These are never sent again, so their frames have no numbers.
    pub fn queue_value(&mut self, value: &impl serde::Serialize) {
        self.queue_frame(&Frame {
            number: 0,
            acknowledged: 0,
            body: Bytes::from(wire::encode(value)).into(),
        });
    }

    fn queue_bytes(&mut self, bytes: Vec<u8>) {
        self.outgoing.push(&Payload::from(Bytes::from(bytes)));
    }

    /// Writes until all is out or the socket is full.
    pub fn flush(&mut self) -> io::Result<()> {
        self.outgoing.flush(&self.stream)
    }
}
