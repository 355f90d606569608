//! The socket that `slurm_forward_data` delivers to, and the batches of frames that go that way.
//!
//! slurmd connects as the sender, and writes the sender's uid, a length and the data.

use super::door::{HANDSHAKE_TIME, Refusals, accept_some, fresh_token};
use super::{Identity, Owner};
use crate::step::{Secret, StepId, limits};
use crate::wire::handshake::{self, HELLO_BYTES, Hello, PROOF_BYTES, Refusal};
use crate::wire::{self, Frame, Introduction, StatusRequest};
use bytes::{Buf, BytesMut};
use mio::{Interest, Registry, Token, net::UnixListener, net::UnixStream};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind, Read},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    time::Instant,
};

const BATCH_BYTES: usize = 4 << 20;
const LONGEST_DELIVERY: usize = limits::FRAME_BYTES as usize + 2 * BATCH_BYTES;
const LONGEST_STATUS_REQUEST: usize = 512;
const HEADER_BYTES: usize = 8;

/// In the spool directory. It is not stock's name: a status request must not reach a step that stock serves.
pub fn socket_name(job: u32, step: StepId) -> String {
    format!("stepd.fenceline.{job}.{step}")
}

/// A hello, as many frames as make a batch, and a signature over both.
pub fn seal(hello: Vec<u8>, secret: &Secret, mut next_frame: impl FnMut() -> Option<Frame>) -> Vec<u8> {
    let mut batch = hello;
    while let Some(frame) = (batch.len() < BATCH_BYTES).then(&mut next_frame).flatten() {
        frame.into_pieces().pieces().iter().for_each(|piece| batch.extend_from_slice(piece));
    }
    let signature = handshake::sign(secret, "relay", &[&batch]);
    batch.extend_from_slice(&signature);
    batch
}

pub enum Delivery {
    Frames(Hello, Vec<Frame>),
    Status(StatusRequest),
    Introduction(Introduction),
}

struct Caller {
    stream: UnixStream,
    uid: u32,
    received: BytesMut,
    deadline: Instant,
}

pub struct Relay {
    listener: UnixListener,
    token: Token,
    path: PathBuf,
    trusted_uids: [u32; 3],
    callers: BTreeMap<Token, Caller>,
    refusals: Refusals,
}

impl Relay {
    pub fn open(registry: &Registry, path: &Path, owner: &Owner) -> io::Result<Self> {
        // A killed slurmstepd of a requeued job leaves its socket behind.
        let _ = fs::remove_file(path);
        let (listener, token) = (UnixListener::bind(path)?, fresh_token());
        let trusted_uids = [0, rustix::process::geteuid().as_raw(), owner.uid];
        let mut relay = Self {
            listener,
            token,
            path: path.into(),
            trusted_uids,
            callers: BTreeMap::new(),
            refusals: Refusals::default(),
        };
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        chown(path, Some(owner.uid), None)?;
        registry.register(&mut relay.listener, token, Interest::READABLE)?;
        Ok(relay)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn owns(&self, token: Token) -> bool {
        token == self.token || self.callers.contains_key(&token)
    }

    pub fn ready(
        &mut self,
        registry: &Registry,
        token: Token,
        identity: &Identity,
        now: Instant,
    ) -> Vec<Delivery> {
        if token != self.token {
            return self.hear(token, identity, now).into_iter().collect();
        }
        let mut deliveries = Vec::new();
        for (mut stream, _) in accept_some(registry, &mut self.listener, token, UnixListener::accept) {
            let uid = getsockopt(&stream, PeerCredentials).map_or(u32::MAX, |caller| caller.uid());
            if !self.trusted_uids.contains(&uid) {
                self.refusals.note(format_args!("uid {uid}"), "it is not the job's user");
                continue;
            }
            if self.callers.len() >= limits::UNAUTHENTICATED_CONNECTIONS {
                self.dismiss_oldest("too many deliveries are unfinished");
            }
            let token = fresh_token();
            if registry.register(&mut stream, token, Interest::READABLE).is_ok() {
                self.callers.insert(
                    token,
                    Caller { stream, uid, received: BytesMut::new(), deadline: now + HANDSHAKE_TIME },
                );
                deliveries.extend(self.hear(token, identity, now));
            }
        }
        deliveries
    }

    fn hear(&mut self, token: Token, identity: &Identity, now: Instant) -> Option<Delivery> {
        let room = limits::FORWARDED_BYTES
            .saturating_sub(self.callers.values().map(|caller| caller.received.len()).sum());
        let caller = self.callers.get_mut(&token)?;
        caller.deadline = now + HANDSHAKE_TIME;
        let from_slurmstepd = self.trusted_uids[..2].contains(&caller.uid);
        let outcome = caller.read(room).transpose()?.and_then(|data| open(data, identity, from_slurmstepd));
        let uid = self.callers.remove(&token)?.uid;
        outcome.map_err(|why| self.refusals.note(format_args!("a forwarded message of uid {uid}"), why)).ok()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.callers.values().map(|caller| caller.deadline).min()
    }

    pub fn sweep(&mut self, now: Instant) {
        // Progress puts a deadline off, so the oldest caller is not always the first one due.
        for (_, Caller { uid, .. }) in self.callers.extract_if(.., |_, caller| caller.deadline <= now) {
            self.refusals.note(format_args!("a forwarded message of uid {uid}"), "it did not finish in time");
        }
    }

    fn dismiss_oldest(&mut self, why: &str) {
        if let Some((_, caller)) = self.callers.pop_first() {
            self.refusals.note(format_args!("a forwarded message of uid {}", caller.uid), why);
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Caller {
    /// The data, once it is all there.
    fn read(&mut self, mut room: usize) -> Result<Option<BytesMut>, String> {
        let mut scratch = [0; 32 << 10];
        loop {
            if let Some(mut header) = self.received.get(4..HEADER_BYTES) {
                let length = header.get_u32() as usize;
                if length > LONGEST_DELIVERY {
                    return Err(format!("{length} bytes are past the limit of {LONGEST_DELIVERY}"));
                } else if self.received.len() >= HEADER_BYTES + length {
                    return Ok(Some(self.received.split_to(HEADER_BYTES + length).split_off(HEADER_BYTES)));
                }
            }
            match self.stream.read(&mut scratch) {
                Ok(0) => return Err("it was cut short".into()),
                Ok(count) => {
                    room = room.checked_sub(count).ok_or_else(|| {
                        format!("deliveries are past the limit of {} bytes", limits::FORWARDED_BYTES)
                    })?;
                    self.received.extend_from_slice(&scratch[..count]);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error.to_string()),
            }
        }
    }
}

fn open(mut data: BytesMut, identity: &Identity, from_slurmstepd: bool) -> Result<Delivery, String> {
    if let Some(rest) = data.strip_prefix(Introduction::PREFIX) {
        // The job's user could name any job here; a slurmstepd names only its own.
        let body = rest.strip_prefix(&wire::VERSION.to_be_bytes()).ok_or("it is of another wire version")?;
        let introduction = from_slurmstepd.then(|| wire::decode::<Introduction>(body).ok()).flatten();
        let of_this_job = introduction.filter(|introduction| introduction.job == identity.job);
        return of_this_job.map(Delivery::Introduction).ok_or("it is not from a step of this job".into());
    }
    if let Some(request) = data.strip_prefix(StatusRequest::PREFIX) {
        if request.len() > LONGEST_STATUS_REQUEST {
            return Err(format!(
                "a request for the status is past the limit of {LONGEST_STATUS_REQUEST} bytes"
            ));
        }
        return wire::decode(request).map(Delivery::Status).map_err(|error| error.to_string());
    }
    if data.len() < HELLO_BYTES + PROOF_BYTES {
        return Err(Refusal::Garbage.to_string());
    }
    let hello = Hello::open(&data[..HELLO_BYTES], &identity.secret, identity.job, identity.me)
        .map_err(|why| why.to_string())?;
    let signature = data.split_off(data.len() - PROOF_BYTES);
    if !handshake::verify(&identity.secret, "relay", &[&data], &signature) {
        return Err(Refusal::WrongSecret.to_string());
    }
    data.advance(HELLO_BYTES);
    // Frames of another wire version mean nothing here; the hello alone gets that peer refused.
    let frames = std::iter::from_fn(|| Frame::split_from(&mut data).ok().flatten());
    Ok(Delivery::Frames(hello, frames.collect()))
}
