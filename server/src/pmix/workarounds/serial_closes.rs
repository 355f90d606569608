//! When a rank's socket closes, libpmix's `lost_connection` queues the end of a collective that lies within
//! the node. If a second socket closes before the queue is run, it queues that again, and frees the collective
//! twice. Where a step is to survive such losses, the acceptor relays the ranks' bytes, and passes on a close
//! only when libpmix has dealt with the one before. Any other step ends with those ranks anyway.
//!
//! Versions: 4.2.0 to 6.1.0.
//! Test: `libpmix_bugs::two_ranks_die_together_in_a_fence_within_their_node`.

use crate::version::Version;
use fenceline_common::channel::LocalStep;
use std::collections::VecDeque;

pub fn are_needed(version: Version, step: &LocalStep) -> bool {
    version.is_among(Version(4, 2, 0), Version(6, 1, 0)) && step.local_ranks().len() > 1
}

/// Connections that their ranks have closed. libpmix is told of the first only.
pub struct SerialCloses<T>(VecDeque<T>);

impl<T> Default for SerialCloses<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: Copy + PartialEq> SerialCloses<T> {
    pub fn push(&mut self, connection: T) {
        if !self.0.contains(&connection) {
            self.0.push_back(connection);
        }
    }

    pub fn current(&self) -> Option<T> {
        self.0.front().copied()
    }

    pub fn finish_current(&mut self) {
        self.0.pop_front();
    }
}
