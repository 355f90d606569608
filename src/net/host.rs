//! What the event loop needs from Slurm and from libpmix.

use crate::engine::{Reply, Ticket};
use crate::step::{Exit, Failure, Rank, RankSet, StepCard, StepId};
use crate::wire::EventBody;
use std::{net::IpAddr, os::fd::OwnedFd, time::Duration};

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

/// All but `task` may block, and are called off the loop.
pub trait Slurm: Send + Sync {
    fn address(&self, node: &str) -> Option<IpAddr>;
    /// Delivers `data` to the socket of that name in the node's spool directory.
    fn forward(&self, node: &str, socket: &str, data: &[u8]) -> Result<(), ForwardError>;
    fn task(&self, rank: Rank) -> TaskRecord;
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

pub type Bell = Box<dyn Fn() + Send + Sync>;

pub trait Pmix: Send {
    fn answer(&mut self, ticket: Ticket, result: Result<Reply, Failure>);
    fn read_local(&mut self, id: u64, rank: Rank, last_chance: bool);
    fn describe(&mut self, card: &StepCard);
    fn undescribe(&mut self, card: &StepCard);
    fn raise(&mut self, event: &EventBody);
    fn announce_losses(&mut self, card: &StepCard, ranks: &RankSet);
    /// Gives each local rank's CPUs, as a list such as `0-3,8`, before any rank connects.
    fn set_bindings(&mut self, cpus: &[(Rank, String)]);
    /// Has the thread that makes upcalls do `work` whenever `watched` is readable or the bell is rung.
    /// `work` is told whether it is readable, and returns whether to go on.
    fn lend_thread(
        &mut self,
        watched: OwnedFd,
        work: Box<dyn Fn(bool) -> bool + Send + Sync>,
    ) -> Option<Bell>;
}
