//! Links between nodes, the route through Slurm, and the part that runs in srun.
#![forbid(unsafe_code)]

mod connection;
mod door;
mod guard;
mod herald;
mod host;
mod lane;
mod launcher;
pub(crate) mod links;
mod mailbox;
mod printer;
pub(crate) mod relay;
mod spawner;
mod summary;

pub use guard::guarded;
pub use host::{ForwardError, Owner, RunningStep, Slurm, TaskRecord};
pub use launcher::{DEFAULT_NODE_PORTS, Launcher};
pub use mailbox::{Event, Mailbox};
pub use relay::socket_name;
pub use spawner::SPAWNED_VARIABLE;
pub use {connection::Identity, door::PortRange, herald::Herald};
pub(crate) use {door::Door, door::fresh_token, lane::Lane, mailbox::Tray};

fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}
