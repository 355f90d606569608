//! Carries messages between nodes: over TCP where it can, and through `slurm_forward_data` where it cannot.
//!
//! [`links::Links`] makes every decision, and does no I/O. `Network` carries the decisions out, with a
//! `Connection` for each socket. A `Listener` accepts TCP callers, and Slurm's deliveries on the `RelaySocket`.
#![forbid(unsafe_code)]

pub(crate) mod connection;
pub mod links;
pub(crate) mod listener;
pub(crate) mod network;
pub(crate) mod relay;
pub(crate) mod tcp;
pub(crate) mod write_queue;

pub use crate::slurm::ForwardError;
pub use relay::socket_name;
pub use tcp::DEFAULT_NODE_PORTS;
