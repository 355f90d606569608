//! Starts `fenceline-server`, and waits until it can take ranks. This runs before any task is forked.

use super::channel::{Channel, Received};
use super::{Admission, Server, State, output::Output, watchdog::Watchdog};
use crate::net::fresh_token;
use crate::step::{Settings, text::one_line};
use crate::stepd::programs::{Process, Programs};
use fenceline_common::Version;
use fenceline_common::channel::{Command, LocalStep, Notice, RELEASE, Start};
use mio::{Interest, Registry, unix::SourceFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with, sockopt};
use std::{
    collections::VecDeque,
    fs::File,
    io,
    net::{Ipv4Addr, TcpListener},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    os::unix::net::UnixStream,
    path::PathBuf,
    time::Instant,
};

/// A large fence passes in fewer turns. The kernel takes memory only for what is in flight.
const SOCKET_BUFFER: usize = 4 << 20;

pub struct ServerConfig<'a> {
    pub step: LocalStep,
    pub settings: &'a Settings,
    pub directory: PathBuf,
    pub topology: Option<String>,
}

impl Server {
    pub fn launch(programs: &Programs, config: ServerConfig<'_>) -> io::Result<Self> {
        let ServerConfig { step, settings, directory, topology } = config;
        // These two belong to the node's network, which the server leaves.
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        rustix::net::listen(&listener, libc::SOMAXCONN)?;
        let socket_owners = socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(netlink::SOCK_DIAG),
        )
        .ok();
        let ((socket, its_socket), (output, its_output), (crash_pipe, its_crash_pipe)) =
            (UnixStream::pair()?, io::pipe()?, io::pipe()?);
        for ours in [socket.as_fd(), output.as_fd(), crash_pipe.as_fd()] {
            rustix::io::ioctl_fionbio(ours, true)?;
        }
        for end in [&socket, &its_socket] {
            let _ = sockopt::set_socket_send_buffer_size_force(end, SOCKET_BUFFER);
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
        let (process, _) = Process::spawn(command)?;
        let mut server = Self {
            _network: File::open(format!("/proc/{}/ns/net", process.id)).ok(),
            process,
            channel: Channel::new(socket),
            output: Output::new(output, settings.debug > 0),
            crash_pipe,
            tokens: [fresh_token(), fresh_token(), fresh_token()],
            readable: [true; 3],
            awaits_room: false,
            admission: Admission::new(&start.step.namespace, start.step.local_ranks()),
            watchdog: Watchdog::new(settings.stall_report, settings.timeout),
            state: State::Running,
            node: start.step.node_name().into(),
            version: None,
            libpmix_thread: 0,
            remedy_for_crash: None,
            remedy_for_spin: None,
            warning_on_error: None,
            events: VecDeque::new(),
        };
        server.channel.queue(Command::Start(start.into())).map_err(io::Error::other)?;
        Ok(server)
    }

    /// Returns libpmix's version, and whether it gives a fence's error to every rank.
    pub fn wait_until_loaded(&mut self, deadline: Instant) -> Result<(Version, bool), String> {
        let Notice::Loaded { version, fence_errors_reach_all } = self.wait_for_notice(deadline)? else {
            return Err(format!("{} spoke out of turn", self.name()));
        };
        self.version = Some(version);
        Ok((version, fence_errors_reach_all))
    }

    /// Returns the variables of each local rank in turn.
    pub fn wait_until_ready(&mut self, deadline: Instant) -> Result<Vec<Vec<(String, String)>>, String> {
        let Notice::Ready(ready) = self.wait_for_notice(deadline)? else {
            return Err(format!("{} spoke out of turn", self.name()));
        };
        self.libpmix_thread = ready.thread;
        Ok(ready.environments)
    }

    pub fn register(&self, registry: &Registry) -> io::Result<()> {
        let descriptors = [self.channel.as_fd(), self.output.as_fd(), self.crash_pipe.as_fd()];
        for (descriptor, token) in descriptors.into_iter().zip(self.tokens) {
            registry.register(&mut SourceFd(&descriptor.as_raw_fd()), token, Interest::READABLE)?;
        }
        Ok(())
    }

    fn wait_for_notice(&mut self, deadline: Instant) -> Result<Notice, String> {
        loop {
            self.channel.flush();
            let received = self.channel.receive().map_err(|error| format!("{} sent {error}", self.name()))?;
            let has_output = self.output.read();
            match received {
                Received::Notice(Notice::Failed(reason), _) => return Err(one_line(&reason, 2000)),
                Received::Notice(notice, _) => return Ok(notice),
                _ if Instant::now() >= deadline => {
                    return Err(format!("{} did not start in time", self.name()));
                }
                _ if has_output => {}
                Received::Bytes => {}
                Received::Closed => {
                    return Err(match self.read_crash() {
                        Some(crash) => crash,
                        None if self.output.last_line.is_empty() => format!("{} was killed", self.name()),
                        None => format!("{} ended: {}", self.name(), one_line(&self.output.last_line, 500)),
                    });
                }
                Received::Nothing => {
                    let wanted = if self.channel.has_unsent() {
                        PollFlags::IN | PollFlags::OUT
                    } else {
                        PollFlags::IN
                    };
                    let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
                    let mut sources =
                        [PollFd::new(&self.channel, wanted), PollFd::new(&self.output, PollFlags::IN)];
                    let _ = poll(&mut sources, left.as_ref());
                }
            }
        }
    }
}
