//! One TCP connection: both sides of the handshake, and then frames.

use super::write_queue::WriteQueue;
use crate::step::{Payload, Peer, Secret};
use crate::sys;
use crate::wire::handshake::{
    self, CHALLENGE_BYTES, HELLO_BYTES, Hello, Nonce, PROOF_BYTES, Protocol, Refusal,
};
use crate::wire::{self, Frame, FrameError, Framed, Message, WireError};
use bytes::Bytes;
use fenceline_common::frame::{FrameReader, Received};
use mio::{Interest, net::TcpStream};
use std::{
    io::{self, ErrorKind, Read},
    mem,
};

pub const READ_AND_WRITE: Interest = Interest::READABLE.add(Interest::WRITABLE);
/// An urgent frame cannot overtake what the kernel has accepted, so the kernel is given little in advance.
const UNSENT_IN_KERNEL: u32 = 256 << 10;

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
    Wire(WireError),
}

impl From<FrameError> for ConnectionError {
    fn from(error: FrameError) -> Self {
        Self::Wire(error.into())
    }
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

pub struct Connection {
    pub stream: TcpStream,
    handshake: Handshake,
    /// What has come of the handshake's next message.
    unfinished: Vec<u8>,
    pub reader: FrameReader,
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
            unfinished: Vec::new(),
            reader: FrameReader::new(Message::FORMAT),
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
            let missing = (needed - self.unfinished.len()) as u64;
            let result = (&self.stream).take(missing).read_to_end(&mut self.unfinished);
            if matches!(self.handshake, Handshake::AwaitingHello) && !Hello::may_start(&self.unfinished) {
                return Err(Refusal::Garbage.into());
            }
            match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error.into()),
                Ok(_) if self.unfinished.len() < needed => return Err(ConnectionError::Closed),
                Ok(_) => {}
            }
            let received = mem::take(&mut self.unfinished);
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

    /// Reads a request to srun or its reply. `None` if it has not all come.
    pub fn receive_value<T: serde::de::DeserializeOwned>(&mut self) -> Result<Option<T>, ConnectionError> {
        loop {
            match self.reader.receive(&self.stream)? {
                Received::Frame(frame) => return Ok(Some(wire::decode(&frame[wire::FRAME_PREFIX..])?)),
                Received::Bytes => {}
                Received::Nothing => return Ok(None),
                Received::Closed => return Err(ConnectionError::Closed),
            }
        }
    }

    /// Queues a request to srun or its reply. These are never sent again, so their frames have no numbers.
    pub fn queue_value(&mut self, value: &impl serde::Serialize) {
        self.queue_frame(Frame { body: Bytes::from(wire::encode(value)).into(), ..Frame::default() });
    }

    pub fn queue_frame(&mut self, frame: Frame) {
        self.outgoing.push(&frame.into_pieces());
    }

    fn queue_bytes(&mut self, bytes: Vec<u8>) {
        self.outgoing.push(&Payload::from(Bytes::from(bytes)));
    }

    /// Writes until all is out or the socket is full.
    pub fn flush(&mut self) -> io::Result<()> {
        self.outgoing.flush(&self.stream)
    }
}
