//! Hosts libpmix's server, through its public interface.

mod answers;
mod buffer;
mod describe;
mod environment;
pub(crate) mod info;
mod library;
mod namespace;
mod saves;
mod server;
mod tickets;
mod upcalls;
pub(crate) mod workarounds;

use crate::sys;

pub use library::Libpmix;
pub(crate) use library::choose_library;
pub(crate) use namespace::single_rank;
pub(crate) use server::{Config, Server};
