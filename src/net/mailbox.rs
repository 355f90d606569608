use super::{Bell, ForwardError};
use crate::engine::Input;
use crate::step::Peer;
use std::{
    net::IpAddr,
    sync::{Arc, OnceLock, mpsc},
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

#[derive(Clone)]
pub struct Mailbox {
    sender: mpsc::Sender<Event>,
    waker: Arc<mio::Waker>,
    bell: Arc<OnceLock<Bell>>,
}

impl Mailbox {
    pub(super) fn new(waker: mio::Waker) -> (Self, mpsc::Receiver<Event>) {
        let (sender, receiver) = mpsc::channel();
        (Self { sender, waker: Arc::new(waker), bell: Arc::default() }, receiver)
    }

    pub fn input(&self, input: Input) {
        self.post(Event::Input(input));
    }

    /// For libpmix's thread, which takes the next turn itself where it can.
    pub fn upcall(&self, input: Input) {
        match self.bell.get() {
            Some(ring) => _ = self.sender.send(Event::Input(input)).map(|()| ring()),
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
        // Once the loop has ended there is nobody to tell.
        if self.sender.send(event).is_ok() {
            self.wake();
        }
    }
}
