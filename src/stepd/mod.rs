//! The part that runs in slurmstepd: the loop, the tasks, the directories, and the PMIx server's supervision.
#![deny(unsafe_code)]

mod couriers;
mod directories;
mod node;
mod patient_slurm;
#[allow(unsafe_code)]
mod programs;
mod runner;
pub mod server;
mod tasks;
mod topology;

pub use directories::Directories;
pub use node::{Node, NodeConfig};
pub use programs::Programs;
pub use runner::Running;
pub use server::Server;
pub use tasks::Gate;
pub use topology::cached_topology;

/// Where a job names a port on srun's host, root connects to no other.
pub const UNPRIVILEGED_PORTS: std::ops::RangeInclusive<u16> = 1024..=u16::MAX;
