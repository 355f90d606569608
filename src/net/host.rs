//! What the event loop needs from Slurm.

use crate::step::{Exit, Rank, StepId};
use std::{net::IpAddr, time::Duration};

/// The job's user.
#[derive(Clone, Debug)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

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
    /// Slurm has sent it SIGTERM or SIGKILL.
    pub signalled: bool,
}

pub struct RunningStep {
    pub id: StepId,
    pub nodes: Vec<String>,
    /// On each node, if asked for.
    pub tasks: Vec<u32>,
}

/// All but `task` and `tasks_are_over` may block, and are called off the loop.
pub trait Slurm: Send + Sync {
    fn address(&self, node: &str) -> Option<IpAddr>;
    /// Delivers `data` to the socket of that name in the node's spool directory.
    fn forward(&self, node: &str, socket: &str, data: &[u8]) -> Result<(), ForwardError>;
    fn task(&self, rank: Rank) -> TaskRecord;
    /// Whether slurmstepd is done with the tasks, which it may never have forked.
    fn tasks_are_over(&self) -> bool;
    fn kill_step(&self);
    /// Whether Slurm has ended the step or is ending it.
    fn step_is_over(&self) -> bool;
    /// `None` if the controller does not say.
    fn time_left(&self) -> Option<Duration>;
    fn binds_tasks(&self) -> bool;
    /// The job's nodes, each with its CPUs.
    fn allocation(&self, job: u32) -> Option<Vec<(String, u32)>>;
    fn running_steps(&self, job: u32, count_tasks: bool) -> Option<Vec<RunningStep>>;
}
