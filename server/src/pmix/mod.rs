//! Hosts libpmix's server, through its public interface.
//!
//! `setup` starts the server, `upcalls` takes libpmix's calls, and `answers` gives it slurmstepd's replies.
//! All of them work on the one `server::Server`.

mod answers;
mod buffer;
mod callbacks;
mod describe;
mod environment;
pub mod info;
pub mod library;
pub mod namespace;
mod pushed;
mod saves;
pub mod server;
pub mod setup;
mod tickets;
mod upcalls;
pub mod workarounds;
