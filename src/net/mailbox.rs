use super::{Bell, ForwardError};
use crate::engine::Input;
use crate::step::Peer;
use std::{
    collections::VecDeque,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak},
};

/// What other threads tell the loop.
#[derive(Debug)]
pub enum Event {
    Input(Input),
    Resolved(Peer, Option<IpAddr>),
    Relayed(Peer, Result<(), ForwardError>),
    /// The loop may be waiting for the job that panicked, so it must not go on.
    Panicked(String),
}

/// The loop's end of its mailbox. Unlike a channel, it uses the same memory over and over.
#[derive(Default)]
pub(super) struct Tray(Mutex<VecDeque<Event>>);

impl Tray {
    fn events(&self) -> MutexGuard<'_, VecDeque<Event>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self) -> Option<Event> {
        self.events().pop_front()
    }
}

#[derive(Clone)]
pub struct Mailbox {
    tray: Weak<Tray>,
    waker: Arc<mio::Waker>,
    bell: Arc<OnceLock<Bell>>,
}

impl Mailbox {
    pub(super) fn new(waker: mio::Waker) -> (Self, Arc<Tray>) {
        let tray = Arc::default();
        (Self { tray: Arc::downgrade(&tray), waker: Arc::new(waker), bell: Arc::default() }, tray)
    }

    pub fn input(&self, input: Input) {
        self.post(Event::Input(input));
    }

    /// For libpmix's thread, which takes the next turn itself where it can.
    pub fn upcall(&self, input: Input) {
        match self.bell.get() {
            Some(ring) => _ = self.put(Event::Input(input)).then(ring),
            None => self.input(input),
        }
    }

    pub(super) fn ring_for_upcalls(&self, bell: Bell) {
        let _ = self.bell.set(bell);
    }

    pub(super) fn wake(&self) {
        let _ = self.waker.wake();
    }

    pub(super) fn post(&self, event: Event) {
        if self.put(event) {
            self.wake();
        }
    }

    /// Once the loop has ended there is nobody to tell.
    fn put(&self, event: Event) -> bool {
        self.tray.upgrade().map(|tray| tray.events().push_back(event)).is_some()
    }
}
