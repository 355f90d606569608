//! The loop's thread.

use super::Node;
use crate::engine::Input;
use crate::net::{Mailbox, guarded};
use mio::{Events, Poll, Registry};
use std::{
    io,
    path::PathBuf,
    sync::mpsc,
    thread::{self, JoinHandle},
    time::Instant,
};

pub struct Running {
    mailbox: Mailbox,
    thread: JoinHandle<()>,
    socket: PathBuf,
}

impl Running {
    /// Returns when `build` has. That runs on the loop's thread, because the server that it starts must die
    /// with this thread and no sooner.
    pub fn start<T: Send + 'static>(
        build: impl FnOnce(&Registry) -> Result<(Node, T), String> + Send + 'static,
    ) -> Result<(Self, T), String> {
        let (poll, (sender, built)) = (Poll::new().map_err(|error| error.to_string())?, mpsc::channel());
        let work = move || match guarded(|| build(poll.registry())).flatten() {
            Ok((mut node, results)) => {
                let _ = sender.send(Ok((node.mailbox().clone(), node.socket().to_owned(), results)));
                let outcome = guarded(|| run(&mut node, poll).map_err(|error| error.to_string())).flatten();
                node.close(outcome.err());
            }
            Err(text) => drop(sender.send(Err(text))),
        };
        let thread =
            thread::Builder::new().name("fenceline".into()).spawn(work).map_err(|error| error.to_string())?;
        let (mailbox, socket, results) = built.recv().map_err(|error| error.to_string())??;
        Ok((Self { mailbox, thread, socket }, results))
    }

    /// Returns when no peer needs this node any more.
    pub fn finish(self) {
        self.mailbox.input(Input::TasksEnded);
        let _ = self.thread.join();
        // A loop that failed while Slurm was forking had the user's ids, and could not do this.
        let _ = std::fs::remove_file(&self.socket);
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
        let timeout = node.next_deadline().map(|at| at.saturating_duration_since(Instant::now()));
        match poll.poll(&mut ready, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => ready.clear(),
            result => result?,
        }
    }
}
