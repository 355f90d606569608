//! Copies of the connected ranks' sockets.
//!
//! libpmix leaves a dead rank out of collectives at once, and tells of the death a moment later. By then
//! it has shut the rank's socket down, which a copy shows.

use crate::step::Rank;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{
    collections::BTreeMap,
    net::TcpStream,
    os::fd::AsFd,
    sync::{Mutex, MutexGuard, PoisonError},
};

#[derive(Default)]
pub struct Sockets(Mutex<BTreeMap<Rank, TcpStream>>);

impl Sockets {
    fn by_rank(&self) -> MutexGuard<'_, BTreeMap<Rank, TcpStream>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` once libpmix has said that the rank is done or gone.
    pub fn set(&self, rank: Rank, socket: Option<TcpStream>) {
        match socket {
            Some(socket) => self.by_rank().insert(rank, socket),
            None => self.by_rank().remove(&rank),
        };
    }

    /// Whether libpmix has dropped one of these ranks, and not said so yet.
    pub fn any_dropped(&self, is_member: impl Fn(Rank) -> bool) -> bool {
        let sockets = self.by_rank();
        let mut states: Vec<_> =
            sockets.values().map(|socket| PollFd::new(socket.as_fd(), PollFlags::empty())).collect();
        poll(&mut states, PollTimeout::ZERO).is_ok_and(|count| count > 0)
            && sockets.keys().zip(&states).any(|(&rank, state)| state.any() == Some(true) && is_member(rank))
    }
}
