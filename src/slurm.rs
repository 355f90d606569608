//! What the library needs from Slurm. `ffi` provides it, through the glue's table of functions.
#![forbid(unsafe_code)]

use crate::durations::FORK_WAIT;
use crate::step::{Exit, Rank, StepId};
use crate::threads::lock;
use std::{
    net::IpAddr,
    sync::{Arc, Condvar, Mutex},
    time::Duration,
};

/// The job's user.
#[derive(Clone, Debug)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// Why `slurm_forward_data` did not deliver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForwardError {
    /// The node's slurmd answered that nothing listens for this step.
    NoListener,
    Unreachable,
}

/// What slurmstepd knows of one of its tasks.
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
    /// The number of tasks on each node. It is empty unless the tasks were to be counted.
    pub tasks: Vec<u32>,
}

/// All but `task`, `tasks_are_over` and `is_suspended` may block, and are never called on an event loop's thread.
pub trait Slurm: Send + Sync {
    fn address(&self, node: &str) -> Option<IpAddr>;
    /// Delivers `data` to the socket of that name in the node's spool directory.
    fn forward(&self, node: &str, socket: &str, data: &[u8]) -> Result<(), ForwardError>;
    fn task(&self, rank: Rank) -> TaskRecord;
    /// Whether slurmstepd is done with the tasks, which it may never have forked.
    fn tasks_are_over(&self) -> bool;
    fn is_suspended(&self) -> bool;
    fn kill_step(&self);
    /// Whether Slurm has ended the step or is ending it.
    fn step_is_over(&self) -> bool;
    /// The same, but false if the step is over only because its tasks have ended by themselves.
    fn step_is_cancelled(&self) -> bool;
    /// The time until the job's limit, or `None` if the controller does not say.
    fn time_left(&self) -> Option<Duration>;
    /// Whether the site has a task plugin, which may bind tasks to CPUs.
    fn binds_tasks(&self) -> bool;
    /// The job's nodes, each with its CPUs.
    fn allocation(&self, job: u32) -> Option<Vec<(String, u32)>>;
    fn running_steps(&self, job: u32, count_tasks: bool) -> Option<Vec<RunningStep>>;
}

/// Holds RPCs back until slurmstepd has forked its tasks.
///
/// While it forks, all of slurmstepd's threads have the user's ids. Slurm 22.05 lets an RPC go on meanwhile,
/// and then cannot read an answer that was sealed for the other uid.
pub struct DeferredSlurm {
    slurm: Arc<dyn Slurm>,
    is_forking: Mutex<bool>,
    forking_ended: Condvar,
}

impl DeferredSlurm {
    pub fn new(slurm: Arc<dyn Slurm>) -> Arc<Self> {
        Arc::new(Self { slurm, is_forking: Mutex::new(true), forking_ended: Condvar::new() })
    }

    pub fn end_forking(&self) {
        *lock(&self.is_forking) = false;
        self.forking_ended.notify_all();
    }

    /// For calls that send no RPC.
    pub fn local(&self) -> &dyn Slurm {
        &*self.slurm
    }

    /// For RPCs that must go out even if the forking never ends. It waits a short while at most.
    pub fn rpc(&self) -> &dyn Slurm {
        drop(self.forking_ended.wait_timeout_while(lock(&self.is_forking), FORK_WAIT, |forking| *forking));
        &*self.slurm
    }

    /// For RPCs that are accepted only from slurmstepd's own uid. It waits however long the forking takes.
    pub fn rpc_after_forking(&self) -> &dyn Slurm {
        drop(self.forking_ended.wait_while(lock(&self.is_forking), |forking| *forking));
        &*self.slurm
    }
}
