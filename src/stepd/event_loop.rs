//! The thread in slurmstepd that owns the [`Node`].

use super::node::{Node, NodeConfig, TaskSetup};
use crate::engine::Input;
use crate::threads::{Mailbox, guarded, wait_for_events};
use mio::{Events, Poll};
use std::{
    io,
    path::PathBuf,
    sync::mpsc,
    thread::{self, JoinHandle},
    time::Instant,
};

pub struct EventLoop {
    mailbox: Mailbox<Input>,
    thread: JoinHandle<()>,
    relay_socket: PathBuf,
}

impl EventLoop {
    /// Returns when the node can take ranks. The node starts on the loop's own thread, because the kernel
    /// kills the PMIx server when the thread that started it ends.
    pub fn start(config: NodeConfig) -> io::Result<(Self, TaskSetup)> {
        let poll = Poll::new()?;
        let relay_socket = config.relay_socket.clone();
        let (sender, started) = mpsc::channel();
        let work = move || match guarded(|| Node::start(config, poll.registry())) {
            Ok((mut node, setup)) => {
                let _ = sender.send(Ok((node.mailbox.clone(), setup)));
                let outcome = guarded(|| run(&mut node, poll));
                node.close(outcome);
            }
            Err(error) => drop(sender.send(Err(error))),
        };
        let thread = thread::Builder::new().name("fenceline".into()).spawn(work)?;
        let (mailbox, setup) = started.recv().map_err(io::Error::other)??;
        Ok((Self { mailbox, thread, relay_socket }, setup))
    }

    /// For when the node's tasks have ended. Returns when no peer needs this node any more.
    pub fn finish(self) {
        self.mailbox.post(Input::TasksEnded);
        let _ = self.thread.join();
        // A loop that failed while Slurm was forking had the user's ids, and could not remove its socket.
        let _ = std::fs::remove_file(&self.relay_socket);
    }
}

fn run(node: &mut Node, mut poll: Poll) -> io::Result<()> {
    let mut ready = Events::with_capacity(256);
    loop {
        let now = Instant::now();
        node.turn(&ready, now)?;
        if node.is_done(now) {
            return Ok(());
        }
        wait_for_events(&mut poll, &mut ready, node.next_deadline())?;
    }
}
