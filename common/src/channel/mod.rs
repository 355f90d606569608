//! The socket pair between slurmstepd and `fenceline-server`.

mod frame;
mod message;

pub use frame::{Decoder, FrameError, Framed, encode};
pub use message::{ClientEvent, Command, KnownBug, LocalStep, Notice, OtherStep, Ready, Start};

/// slurmstepd names it when it starts the server, which refuses any other than its own.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
