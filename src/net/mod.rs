//! The event loop, links, tasks, directories, and the part that runs in srun.
#![forbid(unsafe_code)]

mod connection;
mod couriers;
mod directories;
mod door;
mod guard;
mod herald;
mod host;
mod lane;
mod launcher;
mod links;
mod mailbox;
mod node;
mod patient_slurm;
mod printer;
mod relay;
mod runner;
mod segments;
mod spawner;
mod summary;
mod tasks;

pub use directories::{Directories, Owner};
pub use guard::guarded;
pub use host::{Bell, ForwardError, Pmix, RunningStep, Slurm, TaskRecord};
pub use launcher::{DEFAULT_NODE_PORTS, Launcher};
pub use mailbox::{Event, Mailbox};
pub use node::{Node, NodeConfig};
pub use relay::socket_name;
pub use runner::Running;
pub use spawner::SPAWNED_VARIABLE;
pub use tasks::Gate;
pub use {connection::Identity, door::PortRange, herald::Herald};

fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}
