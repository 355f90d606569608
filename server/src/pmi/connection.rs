//! A task's PMI socket. All of the task's processes share it, and one of them at a time is the rank.

use super::wire::{Decoder, Message};
use crate::descriptors;
use fenceline_common::sys::Pidfd;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::socket::{self, ControlMessageOwned, MsgFlags, UnixCredentials, sockopt};
use nix::{errno::Errno, sys::signal, unistd::Pid};
use std::{
    fs,
    io::{self, IoSliceMut},
    os::fd::{AsRawFd, OwnedFd},
};

const READ_BYTES: usize = 16 << 10;

pub enum Read {
    /// The decoder has more bytes, from this process.
    Bytes(Pid),
    Nothing,
    Closed,
}

/// The process that is the rank, from its init to its finalize.
pub struct Client {
    pub pid: Pid,
    /// Tells of its death, unless it is the task itself. A script that started it would keep the socket open.
    pidfd: Option<Pidfd>,
}

impl Client {
    pub fn exists(&self) -> bool {
        match &self.pidfd {
            Some(pidfd) => !descriptors::is_readable(pidfd),
            None => signal::kill(self.pid, None) != Err(Errno::ESRCH),
        }
    }
}

pub struct Connection {
    socket: OwnedFd,
    /// Stands for the socket, and for the client's pidfd, in the epoll set.
    token: u64,
    pub task: Pid,
    pub decoder: Decoder,
    unsent: Vec<u8>,
    /// No call is read while replies are unsent, so a client that reads none cannot make them pile up.
    awaits_room: bool,
    pub client: Option<Client>,
    /// How many inits there have been.
    pub session: u32,
    /// The last process that was refused as a second one.
    pub refused: Option<Pid>,
    /// The last client has died without a finalize.
    pub has_lost_client: bool,
    /// The messages so far of a spawn of several programs.
    pub spawn: Vec<Message>,
}

impl Connection {
    pub fn new(socket: OwnedFd, token: u64, epoll: &Epoll) -> io::Result<Self> {
        // The task made the pair.
        let task = Pid::from_raw(socket::getsockopt(&socket, sockopt::PeerCredentials)?.pid());
        epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        Ok(Self {
            socket,
            token,
            task,
            decoder: Decoder::default(),
            unsent: Vec::new(),
            awaits_room: false,
            client: None,
            session: 0,
            refused: None,
            has_lost_client: false,
            spawn: Vec::new(),
        })
    }

    pub fn begin_session(&mut self, pid: Pid, epoll: &Epoll) {
        let pidfd = if pid == self.task { None } else { Pidfd::open(pid.as_raw()) };
        let event = EpollEvent::new(EpollFlags::EPOLLIN, self.token);
        self.client = Some(Client { pid, pidfd: pidfd.filter(|pidfd| epoll.add(pidfd, event).is_ok()) });
        self.session += 1;
        self.refused.take_if(|refused| *refused == pid);
        self.has_lost_client = false;
        self.spawn.clear();
    }

    /// Whether the client's pidfd says that it has died.
    pub fn has_dead_client(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.pidfd.is_some() && !client.exists())
    }

    /// Call this when the socket has closed. A task that still has its files has not closed it by exiting.
    pub fn task_runs_on(&self) -> bool {
        fs::read_dir(format!("/proc/{}/fd", self.task)).is_ok_and(|mut files| files.next().is_some())
    }

    pub fn read(&mut self) -> Read {
        if self.awaits_room {
            return Read::Nothing;
        }
        let mut buffer = [0; READ_BYTES];
        let mut slices = [IoSliceMut::new(&mut buffer)];
        let mut control = nix::cmsg_space!(UnixCredentials);
        let flags = MsgFlags::MSG_DONTWAIT;
        // The kernel does not join the bytes of two senders in one read.
        let (count, sender) =
            match socket::recvmsg::<()>(self.socket.as_raw_fd(), &mut slices, Some(&mut control), flags) {
                Err(Errno::EAGAIN | Errno::EINTR) => return Read::Nothing,
                Ok(received) if received.bytes > 0 => {
                    match received.cmsgs().ok().and_then(|mut all| all.next()) {
                        Some(ControlMessageOwned::ScmCredentials(sender)) => {
                            (received.bytes, Pid::from_raw(sender.pid()))
                        }
                        _ => (received.bytes, self.task),
                    }
                }
                _ => return Read::Closed,
            };
        self.decoder.push(&buffer[..count]);
        Read::Bytes(sender)
    }

    pub fn send(&mut self, message: &Message, epoll: &Epoll) {
        self.unsent.extend(message.encode());
        self.flush(epoll);
    }

    pub fn flush(&mut self, epoll: &Epoll) {
        if !self.unsent.is_empty() {
            match socket::send(
                self.socket.as_raw_fd(),
                &self.unsent,
                MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL,
            ) {
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                // Reading will tell that the socket has closed.
                Err(_) => self.unsent.clear(),
            }
        }
        if self.awaits_room == self.unsent.is_empty() {
            self.awaits_room = !self.awaits_room;
            let wanted = if self.awaits_room { EpollFlags::EPOLLOUT } else { EpollFlags::EPOLLIN };
            let _ = epoll.modify(&self.socket, &mut EpollEvent::new(wanted, self.token));
        }
    }
}
