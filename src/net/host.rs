//! What the event loop needs from Slurm and from libpmix.

use crate::engine::{Reply, Ticket};
use crate::step::{Exit, Failure, Rank};
use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForwardError {
    /// The node's slurmd answered that nothing listens for this step.
    NoListener,
    Unreachable,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TaskRecord {
    /// `None` until the task is forked.
    pub pid: Option<i32>,
    pub exit: Option<Exit>,
}

/// All but `task` may block, and are called off the loop.
pub trait Slurm: Send + Sync {
    fn address(&self, node: &str) -> Option<IpAddr>;
    /// Delivers `data` to the socket of that name in the node's spool directory.
    fn forward(&self, node: &str, socket: &str, data: &[u8]) -> Result<(), ForwardError>;
    fn task(&self, rank: Rank) -> TaskRecord;
    fn kill_step(&self);
    /// Whether Slurm has ended the step or is ending it.
    fn step_is_over(&self) -> bool;
}

pub trait Pmix: Send {
    fn answer(&mut self, ticket: Ticket, result: Result<Reply, Failure>);
    fn read_local(&mut self, id: u64, rank: Rank, last_chance: bool);
    /// Gives each local rank's CPUs, as a list such as `0-3,8`, before any rank connects.
    fn set_bindings(&mut self, cpus: &[(Rank, String)]);
}
