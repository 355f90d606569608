//! Peers prove the step's secret to each other.
//!
//! The caller sends a [`Hello`]. The callee answers with a nonce and a proof over both, and the
//! caller returns its own proof over both, so replaying a recorded handshake is of no use. The hello's layout never
//! changes, so any two versions can say why they refuse each other.

use crate::step::{NodeId, Peer, Secret, StepId};
use bytes::{Buf, BufMut};
use hmac::{Hmac, Mac};
use sha2::Sha256;

const MAGIC: &[u8; 8] = b"FENCELN\n";
pub const NONCE_BYTES: usize = 16;
pub const PROOF_BYTES: usize = 32;
pub const HELLO_BYTES: usize = 8 + 2 + 2 + 8 + 4 + 8 + 8 + 2 + NONCE_BYTES + PROOF_BYTES;
pub const CHALLENGE_BYTES: usize = NONCE_BYTES + PROOF_BYTES;

/// Stands for the launcher where a node is expected.
pub const LAUNCHER: NodeId = NodeId(u32::MAX);

pub type Nonce = [u8; NONCE_BYTES];

/// What two nodes must share to work together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub wire: u16,
    /// libpmix's data format differs between major versions.
    pub pmix_major: u16,
    /// A digest of the settings that shape trees and rings.
    pub shape: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub protocol: Protocol,
    pub job: u32,
    pub from: Peer,
    pub to: Peer,
    /// Where the caller listens, or 0.
    pub port: u16,
    pub nonce: Nonce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it does not speak Fenceline's protocol")]
    Garbage,
    #[error("it is calling node {} of step {}.{}", .1.node, .0, .1.step)]
    WrongAddress(u32, Peer),
    #[error("it does not know the step's secret")]
    WrongSecret,
    #[error("it did not answer the challenge")]
    WrongProof,
}

/// A keyed digest of `parts`. `purpose` keeps one use from standing in for another.
pub fn sign(secret: &Secret, purpose: &str, parts: &[&[u8]]) -> [u8; PROOF_BYTES] {
    digest(secret, purpose, parts).finalize().into_bytes().into()
}

/// Compares in constant time.
pub fn verify(secret: &Secret, purpose: &str, parts: &[&[u8]], proof: &[u8]) -> bool {
    digest(secret, purpose, parts).verify_slice(proof).is_ok()
}

fn digest(secret: &Secret, purpose: &str, parts: &[&[u8]]) -> Hmac<Sha256> {
    let mut digest = Hmac::new_from_slice(&secret.0).expect("HMAC takes any key length");
    for part in [purpose.as_bytes(), b"\0"].iter().chain(parts) {
        digest.update(part);
    }
    digest
}

impl Hello {
    /// `secret` is that of the callee's step.
    pub fn seal(&self, secret: &Secret) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u16(self.protocol.wire);
        bytes.put_u16(self.protocol.pmix_major);
        bytes.put_u64(self.protocol.shape);
        for number in [self.job, self.from.step.0, self.from.node.0, self.to.step.0, self.to.node.0] {
            bytes.put_u32(number);
        }
        bytes.put_u16(self.port);
        bytes.put_slice(&self.nonce);
        let proof = sign(secret, "hello", &[&bytes]);
        bytes.put_slice(&proof);
        bytes
    }

    /// Whether `bytes` could be the start of a hello.
    pub fn may_start(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(got, expected)| got == expected)
    }

    /// Reads a hello that is meant for `me` of `job`. It may still be a replay, which the challenge exposes.
    pub fn open(bytes: &[u8], secret: &Secret, job: u32, me: Peer) -> Result<Self, Refusal> {
        if bytes.len() != HELLO_BYTES || !Self::may_start(bytes) {
            return Err(Refusal::Garbage);
        }
        let (signed, proof) = bytes.split_at(HELLO_BYTES - PROOF_BYTES);
        let mut fields = &signed[MAGIC.len()..];
        let peer =
            |fields: &mut &[u8]| Peer { step: StepId(fields.get_u32()), node: NodeId(fields.get_u32()) };
        let mut hello = Self {
            protocol: Protocol {
                wire: fields.get_u16(),
                pmix_major: fields.get_u16(),
                shape: fields.get_u64(),
            },
            job: fields.get_u32(),
            from: peer(&mut fields),
            to: peer(&mut fields),
            port: fields.get_u16(),
            nonce: Nonce::default(),
        };
        fields.copy_to_slice(&mut hello.nonce);
        if (hello.job, hello.to) != (job, me) {
            Err(Refusal::WrongAddress(hello.job, hello.to))
        } else if !verify(secret, "hello", &[signed], proof) {
            Err(Refusal::WrongSecret)
        } else {
            Ok(hello)
        }
    }
}

/// The callee's answer to a sealed hello.
pub fn challenge(secret: &Secret, hello: &[u8], nonce: &Nonce) -> Vec<u8> {
    [&nonce[..], &sign(secret, "callee", &[hello, nonce])].concat()
}

/// The caller checks the callee's answer, and gives its own proof.
pub fn respond(secret: &Secret, hello: &[u8], challenge: &[u8]) -> Result<[u8; PROOF_BYTES], Refusal> {
    let (nonce, proof) = challenge.split_at_checked(NONCE_BYTES).ok_or(Refusal::Garbage)?;
    if !verify(secret, "callee", &[hello, nonce], proof) {
        return Err(Refusal::WrongSecret);
    }
    Ok(sign(secret, "caller", &[hello, nonce]))
}

/// The callee checks the caller's proof.
pub fn conclude(secret: &Secret, hello: &[u8], nonce: &Nonce, proof: &[u8]) -> Result<(), Refusal> {
    if verify(secret, "caller", &[hello, nonce], proof) { Ok(()) } else { Err(Refusal::WrongProof) }
}
