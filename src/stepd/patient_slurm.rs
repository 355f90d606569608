//! Holds signed calls into Slurm back until slurmstepd has forked its tasks.
//!
//! It takes on the user's ids for that, in all threads. Slurm 22.05 lets a call go on meanwhile, and
//! then cannot read an answer that was sealed for the other uid.

use crate::net::{ForwardError, RunningStep, Slurm, TaskRecord};
use crate::step::Rank;
use std::{
    net::IpAddr,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// A node that is stuck while it forks must still reach its peers and end the step, within the loop's own timeouts.
const PATIENCE: Duration = Duration::from_millis(250);

pub struct PatientSlurm {
    slurm: Arc<dyn Slurm>,
    is_forking: Mutex<bool>,
    released: Condvar,
}

impl PatientSlurm {
    pub fn new(slurm: Arc<dyn Slurm>) -> Arc<Self> {
        Arc::new(Self { slurm, is_forking: Mutex::new(true), released: Condvar::new() })
    }

    pub fn release(&self) {
        *self.lock() = false;
        self.released.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, bool> {
        self.is_forking.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn after_short_wait(&self) -> &dyn Slurm {
        drop(self.released.wait_timeout_while(self.lock(), PATIENCE, |is_forking| *is_forking));
        &*self.slurm
    }
}

impl Slurm for PatientSlurm {
    fn address(&self, node: &str) -> Option<IpAddr> {
        self.slurm.address(node)
    }

    fn task(&self, rank: Rank) -> TaskRecord {
        self.slurm.task(rank)
    }

    fn tasks_are_over(&self) -> bool {
        self.slurm.tasks_are_over()
    }

    fn binds_tasks(&self) -> bool {
        self.slurm.binds_tasks()
    }

    fn forward(&self, node: &str, socket: &str, data: &[u8]) -> Result<(), ForwardError> {
        self.after_short_wait().forward(node, socket, data)
    }

    fn kill_step(&self) {
        self.after_short_wait().kill_step()
    }

    fn step_is_over(&self) -> bool {
        self.after_short_wait().step_is_over()
    }

    fn time_left(&self) -> Option<Duration> {
        self.after_short_wait().time_left()
    }

    fn allocation(&self, job: u32) -> Option<Vec<(String, u32)>> {
        self.after_short_wait().allocation(job)
    }

    /// It waits however long it takes: introductions follow it, and other steps accept only root's.
    fn running_steps(&self, job: u32, count_tasks: bool) -> Option<Vec<RunningStep>> {
        drop(self.released.wait_while(self.lock(), |is_forking| *is_forking));
        self.slurm.running_steps(job, count_tasks)
    }
}
