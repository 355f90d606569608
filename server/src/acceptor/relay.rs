//! Copies bytes both ways between a rank and libpmix, without reading them.

use crate::clients::ConnectionId;
use std::{
    io::{ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    sync::Arc,
};

const CHUNK: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum State {
    Open,
    /// The rank has closed its socket, and libpmix has been given all that it sent.
    RankClosed,
    ServerClosed,
}

pub struct Relay {
    client: Arc<TcpStream>,
    pub upstream: Arc<TcpStream>,
    /// `None` with a release of libpmix whose handshake is not known.
    pub id: Option<ConnectionId>,
    to_server: Vec<u8>,
    to_client: Vec<u8>,
}

impl Relay {
    /// Both sockets must be non-blocking. `handshake` is the first thing that libpmix is sent.
    pub fn new(
        client: Arc<TcpStream>,
        upstream: Arc<TcpStream>,
        id: Option<ConnectionId>,
        handshake: &[u8],
    ) -> Self {
        Self { client, upstream, id, to_server: handshake.into(), to_client: Vec::new() }
    }

    pub fn pump(&mut self) -> State {
        let rank_is_open = copy(&self.client, &self.upstream, &mut self.to_server);
        let server_is_open = copy(&self.upstream, &self.client, &mut self.to_client);
        match (rank_is_open, server_is_open) {
            (_, false) => State::ServerClosed,
            (false, _) => State::RankClosed,
            _ => State::Open,
        }
    }

    pub fn pass_on_close(&self) {
        let _ = self.upstream.shutdown(Shutdown::Write);
    }
}

/// Copies until either side would block. Returns whether `from` is still open. If `to` has closed, the bytes
/// are dropped, and the copy in the other direction notices the close.
fn copy(mut from: &TcpStream, mut to: &TcpStream, unsent: &mut Vec<u8>) -> bool {
    let mut chunk = [0; CHUNK];
    loop {
        while !unsent.is_empty() {
            match to.write(unsent) {
                Ok(count) => drop(unsent.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                Err(_) => unsent.clear(),
            }
        }
        match from.read(&mut chunk) {
            Ok(0) => return false,
            Ok(count) => unsent.extend_from_slice(&chunk[..count]),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
    }
}
