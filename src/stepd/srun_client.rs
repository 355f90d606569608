//! A node's connection to srun. It is opened only when there is something to say, and its calls block.

use crate::durations::{
    SRUN_ANSWER_TIMEOUT, SRUN_CONNECT_TIMEOUT, SRUN_KEEPALIVE_IDLE, SRUN_KEEPALIVE_INTERVAL,
    SRUN_PAUSE_AFTER_FAILURE,
};
use crate::step::Peer;
use crate::transport::connection::{Connection, ConnectionError, Identity};
use crate::wire::{LauncherReply, LauncherRequest, handshake::LAUNCHER};
use nix::sys::socket::{setsockopt, sockopt};
use std::{
    io,
    net::{SocketAddr, TcpStream},
    ops::RangeInclusive,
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
            Err(ConnectionError::Closed) if request.is_optional() => None,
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

    /// Whether this node is the one to have the controller kill the step. Without srun, each node is.
    pub fn is_to_kill_step(&mut self) -> bool {
        self.call(&LauncherRequest::AskToKill) != Some(LauncherReply::Done)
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
        connection.shake_hands(&self.identity)?;
        if connection.is_authenticated() { Ok(connection) } else { Err(timed_out()) }
    }

    /// Keeps the connection if the exchange succeeds.
    fn exchange(
        &mut self,
        mut connection: Connection,
        request: &LauncherRequest,
    ) -> Result<LauncherReply, ConnectionError> {
        connection.queue_value(request);
        connection.flush()?;
        while connection.is_flushed() {
            if let Some(reply) = connection.receive_value()? {
                self.connection = Some(connection);
                return Ok(reply);
            }
            // A spawn may wait its turn behind others, and srun bounds the time of each.
            if !matches!(request, LauncherRequest::Spawn(..)) {
                break;
            }
        }
        Err(timed_out())
    }
}

fn timed_out() -> ConnectionError {
    io::Error::from(io::ErrorKind::TimedOut).into()
}

/// The socket blocks, so a read or write that would block has timed out.
fn open_stream(address: SocketAddr) -> io::Result<mio::net::TcpStream> {
    let stream = TcpStream::connect_timeout(&address, SRUN_CONNECT_TIMEOUT)?;
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &(SRUN_KEEPALIVE_IDLE.as_secs() as u32))?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &(SRUN_KEEPALIVE_INTERVAL.as_secs() as u32))?;
    stream.set_read_timeout(Some(SRUN_ANSWER_TIMEOUT))?;
    stream.set_write_timeout(Some(SRUN_ANSWER_TIMEOUT))?;
    Ok(mio::net::TcpStream::from_std(stream))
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
