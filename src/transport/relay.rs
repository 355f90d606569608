//! The Unix socket to which `slurm_forward_data` delivers, and the format of what goes that way.
//!
//! slurmd connects with the sender's uid, writes that uid, a length and the data, and hangs up.

use super::connection::Identity;
use super::listener::{Caller, Listener, Progress};
use crate::step::{NodeId, Peer, Secret, StepId, limits};
use crate::wire::handshake::{self, HELLO_BYTES, Hello, PROOF_BYTES, Refusal};
use crate::wire::{self, Frame, InspectRequest, Introduction, StatusRequest};
use bytes::{Buf, Bytes};
use fenceline_common::frame::{Format, FrameError, FrameReader, Received};
use mio::{Registry, Token, event::Source, net::UnixListener, net::UnixStream};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::de::DeserializeOwned;
use std::{
    fmt, fs, io,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    time::Instant,
};

/// A batch takes no further frame once it is this large.
pub const BATCH_BYTES: usize = 4 << 20;
/// A batch that goes through a third node starts with this, that node's number and the addressee's.
const DETOUR_PREFIX: &[u8] = b"FENCEVIA";
const LONGEST_STATUS_REQUEST: usize = 512;
/// The uid and the length that slurmd writes.
const FORMAT: Format =
    Format { prefix_bytes: 8, length_at: 4, longest_body: limits::FRAME_BYTES + 2 * BATCH_BYTES as u64 };

/// The socket's name in the spool directory. Slurm's own plugin uses another, so a request of
/// `fenceline status` never reaches a step that it serves.
pub fn socket_name(job: u32, step: StepId) -> String {
    format!("stepd.fenceline.{job}.{step}")
}

/// A batch is a sealed hello, frames, and a signature over both.
pub fn seal_batch(identity: &Identity, to: Peer, frames: Vec<Frame>, secret: &Secret) -> io::Result<Vec<u8>> {
    let mut batch = identity.sealed_hello(to, secret)?;
    for frame in frames {
        for piece in frame.into_pieces().pieces() {
            batch.extend_from_slice(piece);
        }
    }
    let signature = handshake::sign(secret, "relay", &[&batch]);
    batch.extend_from_slice(&signature);
    Ok(batch)
}

/// Addresses a batch so that the node `via` passes it on to the node `to` of its own step.
pub fn detoured(batch: &[u8], via: NodeId, to: NodeId) -> Vec<u8> {
    [DETOUR_PREFIX, &via.0.to_be_bytes(), &to.0.to_be_bytes(), batch].concat()
}

/// What has come through Slurm.
pub enum Delivery {
    /// With the third node that they have come through, if any.
    Frames(Hello, Option<NodeId>, Vec<Frame>),
    /// To be passed on unchanged to this node of the step.
    ForOther(NodeId, Bytes),
    Status(StatusRequest),
    Inspect(InspectRequest),
    Introduction(Introduction),
}

#[derive(Debug, thiserror::Error)]
enum DeliveryError {
    #[error("it is not the job's user")]
    ForeignUser,
    #[error("deliveries are past the limit of {} bytes", limits::FORWARDED_BYTES)]
    NoRoom,
    #[error("it was cut short")]
    CutShort,
    #[error("it is of another wire version")]
    OtherVersion,
    #[error("it is not from a step of this job")]
    ForeignStep,
    #[error("a request for the status is past the limit of {LONGEST_STATUS_REQUEST} bytes")]
    StatusRequestTooLong,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Frame(#[from] FrameError),
}

/// The socket's file is removed when this is dropped.
pub struct RelaySocket {
    pub listener: Listener<RelayCaller>,
    path: PathBuf,
    /// slurmstepd's own uid, which is root's on all but test clusters.
    daemon_uid: u32,
    owner_uid: u32,
}

impl RelaySocket {
    pub fn open(registry: &Registry, path: &Path, owner_uid: u32) -> io::Result<Self> {
        // A killed slurmstepd of a requeued job leaves its socket behind.
        let _ = fs::remove_file(path);
        let listener = Listener::new(registry, UnixListener::bind(path)?)?;
        let socket =
            Self { listener, path: path.into(), daemon_uid: nix::unistd::geteuid().as_raw(), owner_uid };
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        chown(path, Some(owner_uid), None)?;
        Ok(socket)
    }

    pub fn ready(&mut self, token: Token, identity: &Identity, now: Instant) -> Vec<Delivery> {
        let held = self.listener.callers().map(|caller| caller.reader.held()).sum();
        let mut room = limits::FORWARDED_BYTES.saturating_sub(held);
        let read = |caller: &mut RelayCaller| {
            let from_daemon = caller.uid == 0 || caller.uid == self.daemon_uid;
            if !from_daemon && caller.uid != self.owner_uid {
                return Progress::Refused(DeliveryError::ForeignUser);
            }
            let Some(data) = caller.read(&mut room).transpose() else { return Progress::Unfinished };
            match data.and_then(|data| open(data, identity, from_daemon)) {
                Ok(delivery) => Progress::Authenticated(delivery),
                Err(error) => Progress::Refused(error),
            }
        };
        self.listener.ready(token, now, read).into_iter().map(|(_, _, delivery)| delivery).collect()
    }
}

impl Drop for RelaySocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

pub struct RelayCaller {
    stream: UnixStream,
    uid: u32,
    reader: FrameReader,
}

impl Caller for RelayCaller {
    type Socket = UnixListener;
    const TIMEOUT_RESTARTS: bool = true;
    const TOO_SLOW: &str = "it did not finish in time";

    fn accept(socket: &UnixListener) -> io::Result<Self> {
        let (stream, _) = socket.accept()?;
        let uid = getsockopt(&stream, PeerCredentials).map_or(u32::MAX, |caller| caller.uid());
        Ok(Self { stream, uid, reader: FrameReader::new(FORMAT) })
    }

    fn stream(&mut self) -> &mut impl Source {
        &mut self.stream
    }
}

impl fmt::Display for RelayCaller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a forwarded message of uid {}", self.uid)
    }
}

impl RelayCaller {
    /// Returns the data once it is all there. What is read is taken off `room`.
    fn read(&mut self, room: &mut usize) -> Result<Option<Bytes>, DeliveryError> {
        loop {
            let held = self.reader.held();
            match self.reader.receive(&self.stream)? {
                Received::Frame(frame) => return Ok(Some(frame.slice(FORMAT.prefix_bytes..))),
                Received::Bytes => {
                    *room = room.checked_sub(self.reader.held() - held).ok_or(DeliveryError::NoRoom)?
                }
                Received::Nothing => return Ok(None),
                Received::Closed => return Err(DeliveryError::CutShort),
            }
        }
    }
}

fn decode_request<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DeliveryError> {
    if bytes.len() > LONGEST_STATUS_REQUEST {
        return Err(DeliveryError::StatusRequestTooLong);
    }
    Ok(wire::decode(bytes)?)
}

fn open(mut data: Bytes, identity: &Identity, from_daemon: bool) -> Result<Delivery, DeliveryError> {
    if let Some(rest) = data.strip_prefix(Introduction::PREFIX) {
        let body = rest.strip_prefix(&wire::VERSION.to_be_bytes()).ok_or(DeliveryError::OtherVersion)?;
        // The job's user could name any job here, while a slurmstepd names only its own.
        if from_daemon
            && let Ok(introduction) = wire::decode::<Introduction>(body)
            && introduction.job == identity.job
        {
            return Ok(Delivery::Introduction(introduction));
        }
        return Err(DeliveryError::ForeignStep);
    }
    if let Some(request) = data.strip_prefix(StatusRequest::PREFIX) {
        return decode_request(request).map(Delivery::Status);
    }
    if let Some(request) = data.strip_prefix(InspectRequest::PREFIX) {
        return decode_request(request).map(Delivery::Inspect);
    }
    let (whole, mut via, mut to) = (data.clone(), None, identity.me);
    if data.starts_with(DETOUR_PREFIX) {
        data.advance(DETOUR_PREFIX.len());
        let mut node = || data.try_get_u32().map(NodeId).or(Err(Refusal::Garbage));
        via = Some(node()?);
        to = Peer { node: node()?, ..to };
    }
    if data.len() < HELLO_BYTES + PROOF_BYTES {
        return Err(Refusal::Garbage.into());
    }
    let hello = Hello::open(&data[..HELLO_BYTES], &identity.secret, identity.job, to)?;
    let signature = data.split_off(data.len() - PROOF_BYTES);
    if !handshake::verify(&identity.secret, "relay", &[&data], &signature) {
        return Err(Refusal::WrongSecret.into());
    }
    if to != identity.me {
        return Ok(Delivery::ForOther(to.node, whole));
    }
    data.advance(HELLO_BYTES);
    // Frames of another wire version may not parse. That is no error here, since the links refuse that hello.
    let frames = std::iter::from_fn(|| Frame::split_from(&mut data));
    Ok(Delivery::Frames(hello, via, frames.collect()))
}
