//! The part that runs in slurmstepd: the event loop, the tasks, the directories, the calls to srun and Slurm,
//! and the PMIx server's supervision.
#![deny(unsafe_code)]

pub(crate) mod directories;
pub(crate) mod event_loop;
pub(crate) mod node;
#[allow(unsafe_code)]
pub(crate) mod pmi_sockets;
mod proc_fs;
#[allow(unsafe_code)]
pub(crate) mod programs;
mod rpc;
pub mod server;
pub(crate) mod srun_client;
pub(crate) mod step_log;
mod supervisor;
pub(crate) mod tasks;
pub(crate) mod topology;
pub(crate) mod trace;
