//! Tells slurmstepd that a rank's socket has been used. slurmstepd then probes libpmix's thread, to learn
//! whether it is stuck. At most one notice goes between two probes, so a busy step pays little for this, and an
//! idle one nothing.

use crate::channel::send;
use fenceline_common::channel::Notice;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::{
    io,
    net::TcpStream,
    sync::{Arc, Mutex, mpsc},
    thread,
};

const BATCH: usize = 256;

pub struct Activity {
    sockets: Arc<Epoll>,
    /// Lets the watching thread send its next notice. It is `None` until the first socket starts that thread.
    rearm: Mutex<Option<mpsc::SyncSender<()>>>,
}

impl Activity {
    pub fn new() -> io::Result<Self> {
        Ok(Self { sockets: Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?), rearm: Mutex::new(None) })
    }

    /// The socket is watched until its last descriptor is closed.
    pub fn watch(&self, socket: &TcpStream) -> io::Result<()> {
        // epoll drops an event whose condition no longer holds, and libpmix may have read the bytes already.
        // The socket is still writable then, so asking for that too keeps the event.
        let edges = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        self.sockets.add(socket, EpollEvent::new(edges, 0))?;
        let mut rearm = self.rearm.lock().unwrap();
        if rearm.is_none() {
            let sockets = self.sockets.clone();
            let (sender, probes) = mpsc::sync_channel(1);
            thread::Builder::new().name("activity".into()).spawn(move || {
                loop {
                    if take_events(&sockets, EpollTimeout::NONE) > 0 {
                        send(Notice::Activity);
                        let _ = probes.recv();
                    }
                }
            })?;
            *rearm = Some(sender);
        }
        Ok(())
    }

    /// Call this when a probe comes. The probe covers all earlier activity, so that is discarded.
    pub fn rearm(&self) {
        take_events(&self.sockets, EpollTimeout::ZERO);
        if let Some(rearm) = &*self.rearm.lock().unwrap() {
            let _ = rearm.try_send(());
        }
    }
}

fn take_events(sockets: &Epoll, timeout: EpollTimeout) -> usize {
    sockets.wait(&mut [EpollEvent::empty(); BATCH], timeout).unwrap_or(0)
}
