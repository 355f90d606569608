//! A node's line to the launcher. It is opened only when there is something to say.

use super::Identity;
use crate::step::Peer;
use crate::wire::handshake::{self, CHALLENGE_BYTES, LAUNCHER};
use crate::wire::{self, FRAME_PREFIX, Frame, LauncherReply, LauncherRequest};
use bytes::{Bytes, BytesMut};
use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

const CONNECT_TIME: Duration = Duration::from_secs(1);
/// srun may be suspended, or blocked on its terminal.
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// After a failure the launcher is left alone for this long, so that each report is not delayed anew.
const REST: Duration = Duration::from_secs(10);

pub struct Herald {
    identity: Identity,
    launcher: Option<SocketAddr>,
    stream: Option<TcpStream>,
    failed_at: Option<Instant>,
}

impl Herald {
    pub fn new(identity: Identity, launcher: Option<SocketAddr>) -> Self {
        Self { identity, launcher, stream: None, failed_at: None }
    }

    /// Blocks until the launcher has acted. `None` if there is none, or it cannot be reached.
    pub fn call(&mut self, request: &LauncherRequest) -> Option<LauncherReply> {
        let launcher = self.launcher.filter(|_| self.failed_at.is_none_or(|at| at.elapsed() > REST))?;
        let kept = self.stream.take().and_then(|stream| exchange(stream, request).ok());
        match kept.map_or_else(|| exchange(self.connect(launcher)?, request), Ok) {
            Ok((stream, reply)) => {
                self.stream = Some(stream);
                Some(reply)
            }
            Err(error) => {
                log::info!("cannot reach srun at {launcher}: {error}");
                self.failed_at = Some(Instant::now());
                None
            }
        }
    }

    /// Calls again after each pause, until the launcher answers.
    pub fn insist(
        mut self,
        request: &LauncherRequest,
        pauses: impl IntoIterator<Item = Duration>,
    ) -> Option<LauncherReply> {
        self.call(request).or_else(|| {
            pauses.into_iter().find_map(|pause| {
                thread::sleep(pause);
                self.failed_at = None;
                self.call(request)
            })
        })
    }

    fn connect(&self, launcher: SocketAddr) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect_timeout(&launcher, CONNECT_TIME)?;
        stream.set_nodelay(true)?;
        // A spawn waits without a limit of its own, and srun's host may vanish meanwhile.
        let probing = socket2::TcpKeepalive::new().with_time(REST).with_interval(ANSWER_TIME);
        socket2::SockRef::from(&stream).set_tcp_keepalive(&probing)?;
        stream.set_read_timeout(Some(ANSWER_TIME))?;
        stream.set_write_timeout(Some(ANSWER_TIME))?;
        let secret = &self.identity.secret;
        let hello = self.identity.hello(Peer { node: LAUNCHER, ..self.identity.me }, secret)?;
        stream.write_all(&hello)?;
        let mut challenge = [0; CHALLENGE_BYTES];
        stream.read_exact(&mut challenge)?;
        stream.write_all(&handshake::respond(secret, &hello, &challenge).map_err(io::Error::other)?)?;
        Ok(stream)
    }
}

/// Requests and replies go in frames, but need no numbers.
pub(super) fn framed(value: &impl serde::Serialize) -> crate::step::Payload {
    Frame { number: 0, acknowledged: 0, body: Bytes::from(wire::encode(value)).into() }.into_pieces()
}

fn exchange(mut stream: TcpStream, request: &LauncherRequest) -> io::Result<(TcpStream, LauncherReply)> {
    let is_spawn = matches!(request, LauncherRequest::Spawn(..));
    // A spawn may wait its turn behind others, and srun bounds each.
    stream.set_read_timeout((!is_spawn).then_some(ANSWER_TIME))?;
    stream.write_all(&framed(request).joined())?;
    let (mut received, mut scratch) = (BytesMut::with_capacity(FRAME_PREFIX), [0; 4096]);
    loop {
        if let Some(frame) = Frame::split_from(&mut received).map_err(io::Error::other)? {
            return Ok((stream, wire::decode(&frame.body.joined()).map_err(io::Error::other)?));
        }
        match stream.read(&mut scratch) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => received.extend_from_slice(&scratch[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::{NodeId, Secret, StepId};
    use crate::wire::{Report, handshake::Protocol};
    use std::{net::TcpListener, sync::mpsc};

    #[test]
    fn a_launcher_that_hangs_up_is_called_again_after_each_pause() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (sender, calls) = mpsc::channel();
        thread::spawn(move || listener.incoming().try_for_each(|_call| sender.send(())));
        let identity = Identity {
            job: 1,
            me: Peer { step: StepId(0), node: NodeId(0) },
            secret: Secret([0; 32]),
            protocol: Protocol { wire: wire::VERSION, pmix_major: 0, shape: 0 },
            port: 0,
        };
        let request = LauncherRequest::Report(Report::once("text"));
        assert!(Herald::new(identity, Some(address)).insist(&request, [Duration::ZERO; 2]).is_none());
        assert_eq!(calls.try_iter().count(), 3);
    }
}
