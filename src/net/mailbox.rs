use super::ForwardError;
use crate::engine::Input;
use crate::step::Peer;
use std::{
    net::IpAddr,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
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
}

impl Mailbox {
    pub(super) fn new(waker: mio::Waker) -> (Self, mpsc::Receiver<Event>) {
        let (sender, receiver) = mpsc::channel();
        (Self { sender, waker: Arc::new(waker) }, receiver)
    }

    pub fn input(&self, input: Input) {
        self.post(Event::Input(input));
    }

    pub(super) fn post(&self, event: Event) {
        // Once the loop has ended there is nobody to tell.
        if self.sender.send(event).is_ok() {
            let _ = self.waker.wake();
        }
    }
}

/// Runs `work`, and turns a panic into the line that fails the step.
pub fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("internal error: {}", crate::step::text::one_line(text.unwrap_or("a panic"), 500))
    })
}
