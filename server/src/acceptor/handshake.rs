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

    /// If the handshake names a rank of this namespace, writes the job's uid and gid into its credential, and
    /// returns the rank and the version of its libpmix.
    ///
    /// The body holds, in order: the security method's name, the credential's length and bytes, a zero that
    /// marks an ordinary client, the namespace, the rank, the version, and fields that are not read here.
    pub fn authenticate(
        &mut self,
        namespace: &str,
        (uid, gid): (u32, u32),
    ) -> Option<(Rank, Option<Version>)> {
        if self.length() != Some(self.0.len()) {
            return None;
        }
        let body = &mut self.0[HEADER_BYTES..];
        let (method, rest) = body.split_at_mut(memchr::memchr(0, body)? + 1);
        let (length, rest) = rest.split_first_chunk_mut()?;
        let (credential, rest) = rest.split_at_mut_checked(u32::from_be_bytes(*length) as usize)?;
        let (name, rest) = rest.strip_prefix(&[0])?.split_at_checked(namespace.len())?;
        // If the kernel cannot tell who owns the connection, the namespace's name is the only secret that
        // guards the step. So it is compared in constant time.
        let differences = name.iter().zip(namespace.as_bytes()).fold(0, |seen, (a, b)| seen | (a ^ b));
        let (rank, rest) = rest.strip_prefix(&[0])?.split_first_chunk()?;
        let rank = single_rank(u32::from_be_bytes(*rank)).filter(|_| differences == 0)?;
        let ids = [uid.to_ne_bytes(), gid.to_ne_bytes()];
        if method == b"native\0" && credential.len() == size_of_val(&ids) {
            credential.copy_from_slice(ids.as_flattened());
        }
        let version = rest.split(|&byte| byte == 0).next().map(String::from_utf8_lossy);
        Some((rank, version.and_then(|text| Version::parse(&text))))
    }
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
        assert_eq!(sent.authenticate("step", (7, 7)), Some((Rank(3), Some(Version(4, 2, 2)))));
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
