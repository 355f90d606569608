//! Tells slurmstepd that a rank's socket has been used, which is its cause to probe libpmix. It tells once
//! between two probes, so a busy step pays little and an idle one nothing.

use crate::channel::tell;
use fenceline_common::channel::Notice;
use rustix::event::{Timespec, epoll};
use std::{
    io,
    mem::MaybeUninit,
    net::TcpStream,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, mpsc},
    thread,
};

const BATCH: usize = 256;

pub struct Activity {
    sockets: Arc<OwnedFd>,
    /// Wakes the thread, which starts with the first socket.
    rearm: Mutex<Option<mpsc::SyncSender<()>>>,
}

impl Activity {
    pub fn new() -> io::Result<Self> {
        Ok(Self { sockets: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?), rearm: Mutex::new(None) })
    }

    /// The socket is watched until its last descriptor is closed.
    pub fn watch(&self, socket: &TcpStream) -> io::Result<()> {
        // epoll drops an event that no longer holds. A socket that libpmix has read is still writable.
        let edges = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        epoll::add(&self.sockets, socket, epoll::EventData::new_u64(0), edges)?;
        let mut rearm = self.rearm.lock().unwrap();
        if rearm.is_none() {
            let (sockets, (sender, probes)) = (self.sockets.clone(), mpsc::sync_channel(1));
            thread::Builder::new().name("activity".into()).spawn(move || {
                loop {
                    if take_events(&sockets, None) > 0 {
                        tell(Notice::Activity);
                        let _ = probes.recv();
                    }
                }
            })?;
            *rearm = Some(sender);
        }
        Ok(())
    }

    /// Call when a probe comes, which covers all that has happened before it.
    pub fn rearm(&self) {
        take_events(&self.sockets, Some(&Timespec::default()));
        if let Some(rearm) = &*self.rearm.lock().unwrap() {
            let _ = rearm.try_send(());
        }
    }
}

fn take_events(sockets: &OwnedFd, timeout: Option<&Timespec>) -> usize {
    let mut events = [MaybeUninit::uninit(); BATCH];
    epoll::wait(sockets, &mut events, timeout).map_or(0, |(taken, _)| taken.len())
}
