//! Holds signed calls into Slurm back until slurmstepd has forked its tasks.
//!
//! It takes on the user's ids for that, in all threads. Slurm 22.05 lets a call go on meanwhile, and
//! then cannot read an answer that was sealed for the other uid.

use super::{ForwardError, RunningStep, Slurm, TaskRecord};
use crate::step::Rank;
use std::{
    net::IpAddr,
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::Duration,
};

/// A node that is stuck while it forks must still be able to end the step.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct PatientSlurm {
    slurm: Arc<dyn Slurm>,
    is_holding: Mutex<bool>,
    released: Condvar,
}

impl PatientSlurm {
    pub fn new(slurm: Arc<dyn Slurm>) -> Arc<Self> {
        Arc::new(Self { slurm, is_holding: Mutex::new(true), released: Condvar::new() })
    }

    pub fn release(&self) {
        *self.is_holding.lock().unwrap_or_else(PoisonError::into_inner) = false;
        self.released.notify_all();
    }

    fn once_released(&self) -> &dyn Slurm {
        let is_holding = self.is_holding.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.released.wait_timeout_while(is_holding, PATIENCE, |is_holding| *is_holding));
        // Later calls do not wait again.
        self.release();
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

    fn binds_tasks(&self) -> bool {
        self.slurm.binds_tasks()
    }

    fn forward(&self, node: &str, socket: &str, data: &[u8]) -> Result<(), ForwardError> {
        self.once_released().forward(node, socket, data)
    }

    fn kill_step(&self) {
        self.once_released().kill_step()
    }

    fn step_is_over(&self) -> bool {
        self.once_released().step_is_over()
    }

    fn time_left(&self) -> Option<Duration> {
        self.once_released().time_left()
    }

    fn allocation(&self, job: u32) -> Option<Vec<(String, u32)>> {
        self.once_released().allocation(job)
    }

    fn running_steps(&self, job: u32, count_tasks: bool) -> Option<Vec<RunningStep>> {
        self.once_released().running_steps(job, count_tasks)
    }
}
