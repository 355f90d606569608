//! Who takes the loop's turns.
//!
//! Our own thread waits for tasks, timers and Slurm. While tasks run, libpmix's thread takes the turns
//! for its upcalls and for the links, so a fence wakes no other thread. One lock holds the whole node.
//! Should libpmix get stuck, our thread still sees ranks die, ends the step and finishes.

use super::{Mailbox, Node, Pmix, door::fresh_token, guarded};
use crate::engine::Input;
use mio::{Events, Interest, Poll, Registry, Token, unix::SourceFd};
use std::{
    io, iter,
    os::fd::AsRawFd,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::Instant,
};

struct State<P> {
    node: Node,
    pmix: P,
    /// When our own thread wakes by itself.
    alarm: Option<Instant>,
    may_borrow: bool,
    has_borrowed: bool,
    watches_links: bool,
    failure: Option<String>,
}

/// Empty once the loop has ended.
type Shared<P> = Arc<Mutex<Option<State<P>>>>;

fn lock<P>(shared: &Shared<P>) -> MutexGuard<'_, Option<State<P>>> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Running {
    mailbox: Mailbox,
    thread: JoinHandle<()>,
    socket: PathBuf,
}

impl Running {
    /// The node is registered with `poll`.
    pub fn start(node: Node, poll: Poll, pmix: impl Pmix + 'static, may_borrow: bool) -> io::Result<Self> {
        let (mailbox, socket) = (node.mailbox().clone(), node.socket().to_owned());
        let state = State {
            node,
            pmix,
            alarm: None,
            may_borrow,
            has_borrowed: false,
            watches_links: false,
            failure: None,
        };
        let shared = Arc::new(Mutex::new(Some(state)));
        let thread = thread::Builder::new().name("fenceline".into()).spawn(move || {
            let outcome = attempt(|| run(&shared, poll));
            let state = lock(&shared).take();
            state.map(|state| state.node.close(outcome.err())).unwrap_or_default()
        })?;
        Ok(Self { mailbox, thread, socket })
    }

    /// Returns when no peer needs this node any more.
    pub fn finish(self) {
        self.mailbox.input(Input::TasksEnded);
        let _ = self.thread.join();
        // A loop that failed while Slurm was forking had the user's ids, and could not do this.
        let _ = std::fs::remove_file(&self.socket);
    }
}

fn attempt(work: impl FnOnce() -> io::Result<()>) -> Result<(), String> {
    guarded(|| work().map_err(|error| error.to_string())).flatten()
}

fn run<P: Pmix + 'static>(shared: &Shared<P>, mut poll: Poll) -> io::Result<()> {
    let (mut ready, links) = (Events::with_capacity(256), fresh_token());
    loop {
        let mut guard = lock(shared);
        let Some(state) = guard.as_mut() else { return Ok(()) };
        let now = Instant::now();
        state.turn(true, ready.iter().map(|event| event.token()), now);
        if let Some(text) = &state.failure {
            return Err(io::Error::other(text.clone()));
        } else if state.node.is_done(now) {
            return Ok(());
        }
        state.borrow_thread(shared)?;
        state.watch_links(poll.registry(), links)?;
        state.alarm.take_if(|at| *at <= now);
        state.advance_alarm();
        let timeout = state.alarm.map(|at| at.saturating_duration_since(Instant::now()));
        drop(guard);
        match poll.poll(&mut ready, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => ready.clear(),
            result => result?,
        }
    }
}

impl<P: Pmix + 'static> State<P> {
    fn turn(&mut self, links_may_have_news: bool, ready: impl Iterator<Item = Token>, now: Instant) {
        if self.failure.is_none() {
            let Self { node, pmix, .. } = self;
            let turn = || {
                if links_may_have_news {
                    node.read_links(now)?;
                }
                node.turn(ready, now, pmix)
            };
            self.failure = attempt(turn).err();
        }
    }

    /// Not before tasks run: letting them go takes calls that wait for libpmix's thread.
    fn borrow_thread(&mut self, shared: &Shared<P>) -> io::Result<()> {
        if !self.node.tasks_are_running() || !std::mem::take(&mut self.may_borrow) {
            return Ok(());
        }
        let (watched, shared) = (self.node.links_descriptor().try_clone_to_owned()?, shared.clone());
        let work = move |readable| lock(&shared).as_mut().is_some_and(|state| state.borrowed_turn(readable));
        if let Some(bell) = self.pmix.lend_thread(watched, Box::new(work)) {
            self.node.mailbox().ring_for_upcalls(bell);
            self.has_borrowed = true;
        }
        Ok(())
    }

    /// Returns whether the loop goes on.
    fn borrowed_turn(&mut self, readable: bool) -> bool {
        let now = Instant::now();
        self.turn(readable, iter::empty(), now);
        let misses_links = self.must_watch_links() && !self.watches_links;
        if self.advance_alarm() || misses_links || self.failure.is_some() || self.node.is_done(now) {
            self.node.mailbox().wake();
        }
        self.failure.is_none()
    }

    /// Returns whether it has moved. One that is too early stays, so a run of fences sets it only once.
    fn advance_alarm(&mut self) -> bool {
        let sooner = self.node.next_deadline().filter(|&at| self.alarm.is_none_or(|alarm| at < alarm));
        self.alarm = sooner.or(self.alarm);
        sooner.is_some()
    }

    /// Large data must go on to other nodes while libpmix stores it.
    fn must_watch_links(&self) -> bool {
        !self.has_borrowed || !self.node.tasks_are_running() || self.node.is_sending()
    }

    fn watch_links(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        let (wanted, descriptor) = (self.must_watch_links(), self.node.links_descriptor().as_raw_fd());
        match (std::mem::replace(&mut self.watches_links, wanted), wanted) {
            (false, true) => registry.register(&mut SourceFd(&descriptor), token, Interest::READABLE),
            (true, false) => registry.deregister(&mut SourceFd(&descriptor)),
            _ => Ok(()),
        }
    }
}
