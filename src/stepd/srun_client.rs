//! A node's connection to srun. It is opened only when there is something to say, and its calls block.

use crate::durations::{
    SRUN_ANSWER_TIMEOUT, SRUN_CONNECT_TIMEOUT, SRUN_KEEPALIVE_IDLE, SRUN_KEEPALIVE_INTERVAL,
    SRUN_PAUSE_AFTER_FAILURE,
};
use crate::step::Peer;
use crate::sys;
use crate::transport::connection::{Connection, ConnectionError, Identity, ReadOutcome};
use crate::wire::{self, LauncherReply, LauncherRequest, handshake::LAUNCHER};
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{setsockopt, sockopt};
use std::{
    io,
    net::{SocketAddr, TcpStream},
    ops::RangeInclusive,
    os::fd::AsFd,
    thread,
    time::{Duration, Instant},
};

/// The job names the ports on srun's host that root connects to, so it may name only these.
pub const UNPRIVILEGED_PORTS: RangeInclusive<u16> = 1024..=u16::MAX;

pub struct SrunClient {
    identity: Identity,
    /// `None` if the step has no srun.
    address: Option<SocketAddr>,
    connection: Option<Connection>,
    failed_at: Option<Instant>,
}

impl SrunClient {
    pub fn new(identity: Identity, address: Option<SocketAddr>) -> Self {
        Self { identity, address, connection: None, failed_at: None }
    }

    /// Returns when srun has acted on the request. `None` if there is no srun, or it cannot be reached.
    pub fn call(&mut self, request: &LauncherRequest) -> Option<LauncherReply> {
        let address = self.address?;
        if self.failed_at.is_some_and(|at| at.elapsed() <= SRUN_PAUSE_AFTER_FAILURE) {
            return None;
        }
        match self.try_call(request) {
            Ok(reply) => Some(reply),
            Err(error) => {
                log::info!("cannot reach srun at {address}: {error}");
                self.failed_at = Some(Instant::now());
                None
            }
        }
    }

    /// The same, with no line in the log and no pause after a failure.
    pub fn try_call(&mut self, request: &LauncherRequest) -> Result<LauncherReply, ConnectionError> {
        // A connection from an earlier call may have broken since, and then a new one is tried.
        if let Some(kept) = self.connection.take()
            && let Ok(reply) = self.exchange(kept, request)
        {
            return Ok(reply);
        }
        let connection = self.connect(self.address.ok_or(ConnectionError::Closed)?)?;
        self.exchange(connection, request)
    }

    /// Calls again after each of the pauses, until srun answers.
    pub fn call_with_retries(
        &mut self,
        request: &LauncherRequest,
        pauses: &[Duration],
    ) -> Option<LauncherReply> {
        for &pause in pauses {
            if let Some(reply) = self.call(request) {
                return Some(reply);
            }
            thread::sleep(pause);
            self.failed_at = None;
        }
        self.call(request)
    }

    fn connect(&self, address: SocketAddr) -> Result<Connection, ConnectionError> {
        let srun = Peer { node: LAUNCHER, ..self.identity.me };
        let mut connection =
            Connection::caller(open_stream(address)?, &self.identity, srun, self.identity.secret)?;
        loop {
            connection.shake_hands(&self.identity)?;
            if connection.is_authenticated() {
                return Ok(connection);
            }
            wait(&connection, Some(SRUN_ANSWER_TIMEOUT))?;
        }
    }

    /// Keeps the connection if the exchange succeeds.
    fn exchange(
        &mut self,
        mut connection: Connection,
        request: &LauncherRequest,
    ) -> Result<LauncherReply, ConnectionError> {
        // A spawn may wait its turn behind others, and srun bounds the time of each.
        let is_spawn = matches!(request, LauncherRequest::Spawn(..));
        connection.queue_value(request);
        loop {
            connection.flush()?;
            if connection.read(&mut [0; 4096])? == ReadOutcome::Nothing {
                let is_unbounded = is_spawn && connection.is_flushed();
                wait(&connection, if is_unbounded { None } else { Some(SRUN_ANSWER_TIMEOUT) })?;
            } else if let Some(frame) = connection.next_frame()? {
                let reply = wire::decode(&frame.body.joined())?;
                self.connection = Some(connection);
                return Ok(reply);
            }
        }
    }
}

fn open_stream(address: SocketAddr) -> io::Result<mio::net::TcpStream> {
    let stream = TcpStream::connect_timeout(&address, SRUN_CONNECT_TIMEOUT)?;
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &(SRUN_KEEPALIVE_IDLE.as_secs() as u32))?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &(SRUN_KEEPALIVE_INTERVAL.as_secs() as u32))?;
    stream.set_nonblocking(true)?;
    Ok(mio::net::TcpStream::from_std(stream))
}

/// Blocks until there are bytes to read, or room for the bytes that are queued.
fn wait(connection: &Connection, timeout: Option<Duration>) -> io::Result<()> {
    let mut wanted = PollFlags::POLLIN;
    wanted.set(PollFlags::POLLOUT, !connection.is_flushed());
    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    sys::wait_until_ready(&mut [PollFd::new(connection.stream.as_fd(), wanted)], deadline)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::{NodeId, Secret, StepId};
    use crate::wire::Report;
    use std::{net::TcpListener, sync::mpsc};

    #[test]
    fn an_srun_that_hangs_up_is_called_again_after_each_pause() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (sender, calls) = mpsc::channel();
        thread::spawn(move || listener.incoming().try_for_each(|_call| sender.send(())));
        let identity = Identity::new(1, Peer { step: StepId(0), node: NodeId(0) }, Secret([0; 32]));
        let request = LauncherRequest::Report(Report::once("text"));
        assert!(
            SrunClient::new(identity, Some(address))
                .call_with_retries(&request, &[Duration::ZERO; 2])
                .is_none()
        );
        assert_eq!(calls.try_iter().count(), 3);
    }
}
