//! A client's first message, as libpmix 4.2.0 to 7.0.0 read it in `pmix_ptl_base_connection_handler`.

use crate::pmix::namespace::single_rank;
use crate::version::Version;
use fenceline_common::step::Rank;
use std::{
    io::{ErrorKind, Read},
    net::TcpStream,
};

/// A message starts with two 32-bit numbers, its length, and padding to the size of a pointer.
const HEADER_BYTES: usize = 8 + size_of::<usize>();
const LONGEST: usize = 1 << 16;

/// The kinds of caller. Each pair is a plain tool and one that launches programs.
const CLIENT: u8 = 0;
const TOOLS_WITHOUT_NAMES: [u8; 2] = [3, 6];
const TOOLS_WITH_NAMES: [u8; 2] = [4, 7];
const TOOLS_AS_RANKS: [u8; 2] = [5, 8];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caller {
    Rank(Rank),
    /// A task that has called `PMIx_tool_init`.
    ToolAsRank(Rank),
    Tool,
}

pub enum Progress {
    Partial,
    /// The whole message has arrived, or its header announces more than any handshake has.
    Complete,
    Closed,
}

#[derive(Default)]
pub struct Handshake(Vec<u8>);

impl Handshake {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The length of the whole message, which is known once its header has arrived.
    fn length(&self) -> Option<usize> {
        Some(HEADER_BYTES + u32::from_ne_bytes(*self.0.get(8..HEADER_BYTES)?.first_chunk()?) as usize)
    }

    /// Reads nothing beyond the handshake.
    pub fn read_from(&mut self, socket: &TcpStream) -> Progress {
        loop {
            let length = self.length().unwrap_or(HEADER_BYTES);
            if length > LONGEST || self.0.len() == length {
                return Progress::Complete;
            }
            match socket.take((length - self.0.len()) as u64).read_to_end(&mut self.0) {
                Ok(_) if self.0.len() == length => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Progress::Partial,
                _ => return Progress::Closed,
            }
        }
    }

    /// If the handshake is a tool's, or names a rank of this namespace, writes the job's uid and gid into it, and
    /// returns the caller and the version of its libpmix.
    ///
    /// The body holds, in order: the security method's name, the credential's length and bytes, the kind of caller,
    /// a tool's uid and gid, the namespace and the rank if the caller has them, the version, and fields that are not
    /// read here.
    pub fn authenticate(
        &mut self,
        namespace: &str,
        (uid, gid): (u32, u32),
    ) -> Option<(Caller, Option<Version>)> {
        if self.length() != Some(self.0.len()) {
            return None;
        }
        let body = &mut self.0[HEADER_BYTES..];
        let (method, rest) = body.split_at_mut(memchr::memchr(0, body)? + 1);
        let (length, rest) = rest.split_first_chunk_mut()?;
        let (credential, rest) = rest.split_at_mut_checked(u32::from_be_bytes(*length) as usize)?;
        let (&mut kind, rest) = rest.split_first_mut()?;
        let (tools_ids, rest) = rest.split_at_mut_checked(if kind == CLIENT { 0 } else { 8 })?;
        let (caller, rest) = match kind {
            CLIENT => rank_in(rest, namespace).map(|(rank, rest)| (Caller::Rank(rank), rest))?,
            _ if TOOLS_AS_RANKS.contains(&kind) => {
                rank_in(rest, namespace).map(|(rank, rest)| (Caller::ToolAsRank(rank), rest))?
            }
            _ if TOOLS_WITHOUT_NAMES.contains(&kind) => (Caller::Tool, &rest[..]),
            // libpmix would take one that names itself after a step for a second namespace of that name.
            _ if TOOLS_WITH_NAMES.contains(&kind) && !rest.starts_with(b"slurm.pmix.") => {
                (Caller::Tool, &[][..])
            }
            _ => return None,
        };
        let ids = [uid.to_ne_bytes(), gid.to_ne_bytes()];
        if method == b"native\0" && credential.len() == size_of_val(&ids) {
            credential.copy_from_slice(ids.as_flattened());
        }
        if kind != CLIENT {
            tools_ids.copy_from_slice([uid.to_be_bytes(), gid.to_be_bytes()].as_flattened());
        }
        let version = rest.split(|&byte| byte == 0).next().map(String::from_utf8_lossy);
        Some((caller, version.and_then(|text| Version::parse(&text))))
    }
}

/// Reads a process's name, which must be of this namespace. Also returns what follows it.
fn rank_in<'a>(bytes: &'a [u8], namespace: &str) -> Option<(Rank, &'a [u8])> {
    let (name, rest) = bytes.split_at_checked(namespace.len())?;
    // If the kernel cannot tell who owns the connection, the namespace's name is the only secret that
    // guards the step. So it is compared in constant time.
    let differences = name.iter().zip(namespace.as_bytes()).fold(0, |seen, (a, b)| seen | (a ^ b));
    let (rank, rest) = rest.strip_prefix(&[0])?.split_first_chunk()?;
    Some((single_rank(u32::from_be_bytes(*rank)).filter(|_| differences == 0)?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn handshake(uid: u32, namespace: &str) -> Handshake {
        let ids = [uid.to_ne_bytes(), uid.to_ne_bytes()];
        let body = [
            b"native\0\0\0\0\x08",
            ids.as_flattened(),
            b"\0",
            namespace.as_bytes(),
            b"\0\0\0\0\x034.2.2\0v4\0",
        ]
        .concat();
        let mut header = [0; HEADER_BYTES];
        header[8..12].copy_from_slice(&(body.len() as u32).to_ne_bytes());
        Handshake([&header[..], &body].concat())
    }

    #[test]
    fn a_rank_of_the_step_gets_the_jobs_ids() {
        let mut sent = handshake(0, "step");
        assert_eq!(sent.authenticate("step", (7, 7)), Some((Caller::Rank(Rank(3)), Some(Version(4, 2, 2)))));
        assert_eq!(sent.bytes(), handshake(7, "step").bytes());
    }

    #[test]
    fn another_namespace_or_a_part_of_a_greeting_is_left_as_it_is() {
        let whole = handshake(0, "step").0;
        let parts = (0..whole.len()).map(|length| whole[..length].to_vec());
        for bytes in parts.chain([handshake(0, "stop").0, handshake(0, "steps").0]) {
            let mut sent = Handshake(bytes.clone());
            assert_eq!(sent.authenticate("step", (7, 7)), None);
            assert_eq!(sent.bytes(), bytes);
        }
    }
}
