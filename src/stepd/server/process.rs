//! One `fenceline-server` process: its start, which comes before any task is forked, and its socket and its pipe.

use super::log_pipe::LogPipe;
use crate::step::text::one_line;
use crate::stepd::programs::{Process, Programs};
use crate::sys;
use crate::transport::write_queue::WriteQueue;
use fenceline_common::channel::{self, Command, Notice, RELEASE, Ready, Start};
use fenceline_common::frame::{FrameError, FrameReader, Framed, Received};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockProtocol, SockType, sockopt};
use std::{
    fs::File,
    io,
    net::{Ipv4Addr, TcpListener},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    os::unix::net::UnixStream,
    time::Instant,
};

/// With this much, a large fence passes in few writes. The kernel takes memory only for what is in flight.
const SOCKET_BUFFER: usize = 4 << 20;

pub struct ServerProcess {
    pub child: Process,
    pub socket: UnixStream,
    pub reader: FrameReader,
    pub unsent: WriteQueue,
    pub log: LogPipe,
    /// How reports name the server.
    pub name: String,
    /// The id of libpmix's own thread, once the server is ready.
    pub libpmix_thread: i32,
    /// Taking a network namespace apart costs a millisecond of CPU, which this puts off until the step is over.
    _network: Option<File>,
}

impl ServerProcess {
    pub fn launch(programs: &Programs, start: Start, pmi_sockets: Option<OwnedFd>) -> io::Result<Self> {
        // The server has a network namespace of its own, so the two sockets that it needs in the node's are made
        // here: the ranks' listener, and one by which it asks the kernel who owns a connection.
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket::listen(&listener, Backlog::MAXCONN)?;
        let protocol = SockProtocol::NetlinkSockDiag;
        let socket_owners =
            socket::socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol).ok();
        let (socket, its_socket) = UnixStream::pair()?;
        let (output, its_output) = io::pipe()?;
        for ours in [socket.as_fd(), output.as_fd()] {
            fcntl(ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        for end in [&socket, &its_socket] {
            let _ = socket::setsockopt(end, sockopt::SndBufForce, &SOCKET_BUFFER);
        }
        let listener = listener.as_raw_fd();
        let [socket_owners, pmi_sockets] =
            [&socket_owners, &pmi_sockets].map(|socket| Some(socket.as_ref()?.as_raw_fd()));
        let settings = &start.settings;
        let mut command =
            programs.server([listener].into_iter().chain(socket_owners).chain(pmi_sockets).collect());
        command
            .args(["serve", RELEASE])
            .stdin(OwnedFd::from(its_socket))
            .stdout(its_output.try_clone()?)
            .stderr(its_output);
        if settings.debug > 0 {
            command.env("PMIX_DEBUG", settings.debug.to_string()).env("PMIX_OUTPUT_STDERR_FD", "2");
        }
        let (child, _) = Process::spawn(command)?;
        log::debug!("the PMIx server is started, as process {}", child.id);
        let mut server = Self {
            _network: File::open(format!("/proc/{}/ns/net", child.id)).ok(),
            child,
            socket,
            reader: FrameReader::new(Notice::FORMAT),
            unsent: WriteQueue::default(),
            log: LogPipe::new(output, settings.debug > 0),
            name: format!("the PMIx server on {}", start.step.node_name()),
            libpmix_thread: 0,
        };
        let start = Command::Start { start: start.into(), listener, socket_owners, pmi_sockets };
        server.queue(start).map_err(io::Error::other)?;
        Ok(server)
    }

    pub fn queue(&mut self, command: Command) -> Result<(), FrameError> {
        self.unsent.push(&channel::to_frame(command)?);
        Ok(())
    }

    /// Writes what fits. An error is ignored here, since reading tells of a server that has gone.
    pub fn flush(&mut self) {
        let _ = self.unsent.flush(&self.socket);
    }

    /// Returns libpmix's version, and whether it gives a fence's error to every rank.
    pub fn wait_until_loaded(&mut self, deadline: Instant) -> io::Result<([u16; 3], bool)> {
        let Notice::Loaded { version: [major, minor, micro], fence_errors_reach_all } =
            self.wait_for_notice(deadline)?
        else {
            return Err(self.error("spoke out of turn"));
        };
        log::debug!("the PMIx server has loaded libpmix {major}.{minor}.{micro}");
        self.name += &format!(" (libpmix {major}.{minor}.{micro})");
        Ok(([major, minor, micro], fence_errors_reach_all))
    }

    pub fn wait_until_ready(&mut self, deadline: Instant) -> io::Result<Ready> {
        let Notice::Ready(ready) = self.wait_for_notice(deadline)? else {
            return Err(self.error("spoke out of turn"));
        };
        log::debug!("the PMIx server is ready");
        self.libpmix_thread = ready.thread;
        Ok(ready)
    }

    fn error(&self, what: &str) -> io::Error {
        io::Error::other(format!("{} {what}", self.name))
    }

    fn wait_for_notice(&mut self, deadline: Instant) -> io::Result<Notice> {
        loop {
            self.flush();
            let received =
                self.reader.receive(&self.socket).map_err(|error| self.error(&format!("sent {error}")))?;
            let has_output = self.log.read();
            match received {
                Received::Frame(frame) => {
                    return match channel::from_frame(&frame) {
                        Ok(Notice::Failed(reason)) => Err(io::Error::other(one_line(&reason, 2000))),
                        notice => notice.map_err(|error| self.error(&format!("sent {error}"))),
                    };
                }
                _ if Instant::now() >= deadline => return Err(self.error("did not start in time")),
                // The output is read to its end first, since its last line may explain an exit.
                _ if has_output => {}
                Received::Bytes => {}
                Received::Closed => {
                    let what = match self.log.crash.take() {
                        Some(crash) => crash,
                        None if self.log.last_line.is_empty() => "was killed".into(),
                        None => format!("ended: {}", one_line(&self.log.last_line, 500)),
                    };
                    return Err(self.error(&what));
                }
                Received::Nothing => {
                    let mut wanted = PollFlags::POLLIN;
                    wanted.set(PollFlags::POLLOUT, !self.unsent.is_empty());
                    let mut pipes = [
                        PollFd::new(self.socket.as_fd(), wanted),
                        PollFd::new(self.log.as_fd(), PollFlags::POLLIN),
                    ];
                    let _ = sys::wait_until_ready(&mut pipes, Some(deadline));
                }
            }
        }
    }
}
