use super::ForwardError;
use crate::engine::Input;
use crate::step::Peer;
use std::{
    collections::VecDeque,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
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
pub(crate) struct Tray(Mutex<VecDeque<Event>>);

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
}

impl Mailbox {
    pub(crate) fn new(waker: mio::Waker) -> (Self, Arc<Tray>) {
        let tray = Arc::default();
        (Self { tray: Arc::downgrade(&tray), waker: Arc::new(waker) }, tray)
    }

    pub fn input(&self, input: Input) {
        self.post(Event::Input(input));
    }

    pub(super) fn post(&self, event: Event) {
        if self.put(event) {
            let _ = self.waker.wake();
        }
    }

    /// Once the loop has ended there is nobody to tell.
    fn put(&self, event: Event) -> bool {
        self.tray.upgrade().map(|tray| tray.events().push_back(event)).is_some()
    }
}
