//! One `fenceline-server` process: its start, which comes before any task is forked, and its three pipes.

use super::channel::{Channel, Received};
use super::log_pipe::LogPipe;
use crate::step::{Exit, Settings, text::one_line};
use crate::stepd::programs::{Process, Programs};
use crate::sys;
use fenceline_common::Version;
use fenceline_common::channel::{Command, LocalStep, Notice, RELEASE, Start};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockProtocol, SockType, sockopt};
use std::{
    fs::File,
    io::{self, PipeReader, Read},
    net::{Ipv4Addr, TcpListener},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    os::unix::net::UnixStream,
    path::PathBuf,
    time::Instant,
};

/// With this much, a large fence passes in few writes. The kernel takes memory only for what is in flight.
const SOCKET_BUFFER: usize = 4 << 20;

pub struct ServerConfig {
    pub step: LocalStep,
    /// Where libpmix keeps its files.
    pub directory: PathBuf,
    pub topology: Option<String>,
}

pub struct ServerProcess {
    pub child: Process,
    pub channel: Channel,
    pub log: LogPipe,
    /// The server's signal handler writes the number of a fatal signal here.
    pub crash_pipe: PipeReader,
    /// How reports name the server.
    pub name: String,
    /// The id of libpmix's own thread, once the server is ready.
    pub libpmix_thread: i32,
    /// Taking a network namespace apart costs a millisecond of CPU, which this puts off until the step is over.
    _network: Option<File>,
}

impl ServerProcess {
    pub fn launch(programs: &Programs, settings: &Settings, config: ServerConfig) -> io::Result<Self> {
        let ServerConfig { step, directory, topology } = config;
        // The server has a network namespace of its own, so the two sockets that it needs in the node's are made
        // here: the ranks' listener, and one by which it asks the kernel who owns a connection.
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket::listen(&listener, Backlog::MAXCONN)?;
        let protocol = SockProtocol::NetlinkSockDiag;
        let socket_owners =
            socket::socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol).ok();
        let (socket, its_socket) = UnixStream::pair()?;
        let (output, its_output) = io::pipe()?;
        let (crash_pipe, its_crash_pipe) = io::pipe()?;
        for ours in [socket.as_fd(), output.as_fd(), crash_pipe.as_fd()] {
            fcntl(ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        for end in [&socket, &its_socket] {
            let _ = socket::setsockopt(end, sockopt::SndBufForce, &SOCKET_BUFFER);
        }
        let start = Start {
            libraries: settings.libraries.clone(),
            library_version: settings.library_version.clone(),
            share_topology: settings.share_topology,
            survives_losses: settings.recover || !settings.end_on_lost_rank,
            listener: listener.as_raw_fd(),
            socket_owners: socket_owners.as_ref().map(AsRawFd::as_raw_fd),
            crash_pipe: its_crash_pipe.as_raw_fd(),
            step,
            directory,
            topology,
        };
        let mut command = programs
            .server([start.listener, start.crash_pipe].into_iter().chain(start.socket_owners).collect());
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
            channel: Channel::new(socket),
            log: LogPipe::new(output, settings.debug > 0),
            crash_pipe,
            name: format!("the PMIx server on {}", start.step.node_name()),
            libpmix_thread: 0,
        };
        server.channel.queue(Command::Start(start.into())).map_err(io::Error::other)?;
        Ok(server)
    }

    /// Returns libpmix's version, and whether it gives a fence's error to every rank.
    pub fn wait_until_loaded(&mut self, deadline: Instant) -> io::Result<(Version, bool)> {
        let Notice::Loaded { version, fence_errors_reach_all } = self.wait_for_notice(deadline)? else {
            return Err(self.error("spoke out of turn"));
        };
        log::debug!("the PMIx server has loaded libpmix {version}");
        self.name += &format!(" (libpmix {version})");
        Ok((version, fence_errors_reach_all))
    }

    /// Returns the variables by which each local rank finds the server, in the order of the ranks.
    pub fn wait_until_ready(&mut self, deadline: Instant) -> io::Result<Vec<Vec<(String, String)>>> {
        let Notice::Ready(ready) = self.wait_for_notice(deadline)? else {
            return Err(self.error("spoke out of turn"));
        };
        log::debug!("the PMIx server is ready");
        self.libpmix_thread = ready.thread;
        Ok(ready.environments)
    }

    /// If the server has crashed, says so in words that follow its name.
    pub fn read_crash(&mut self) -> Option<String> {
        let mut signal = [0];
        self.crash_pipe.read_exact(&mut signal).ok()?;
        Some(format!("crashed with {}", Exit::signal_name(signal[0])))
    }

    fn error(&self, what: &str) -> io::Error {
        io::Error::other(format!("{} {what}", self.name))
    }

    fn wait_for_notice(&mut self, deadline: Instant) -> io::Result<Notice> {
        loop {
            self.channel.flush();
            let received = self.channel.receive().map_err(|error| self.error(&format!("sent {error}")))?;
            let has_output = self.log.read();
            match received {
                Received::Notice(Notice::Failed(reason), _) => {
                    return Err(io::Error::other(one_line(&reason, 2000)));
                }
                Received::Notice(notice, _) => return Ok(notice),
                _ if Instant::now() >= deadline => return Err(self.error("did not start in time")),
                // The output is read to its end first, since its last line may explain an exit.
                _ if has_output => {}
                Received::Bytes => {}
                Received::Closed => {
                    let what = match self.read_crash() {
                        Some(crash) => crash,
                        None if self.log.last_line.is_empty() => "was killed".into(),
                        None => format!("ended: {}", one_line(&self.log.last_line, 500)),
                    };
                    return Err(self.error(&what));
                }
                Received::Nothing => {
                    let mut wanted = PollFlags::POLLIN;
                    wanted.set(PollFlags::POLLOUT, self.channel.has_unsent());
                    let mut pipes = [
                        PollFd::new(self.channel.as_fd(), wanted),
                        PollFd::new(self.log.as_fd(), PollFlags::POLLIN),
                    ];
                    let _ = sys::wait_until_ready(&mut pipes, Some(deadline));
                }
            }
        }
    }
}
