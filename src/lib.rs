//! Fenceline hosts the PMIx server in slurmstepd and carries its collectives between nodes.
//!
//! Imports point one way: `step` ← `wire`, `collective` ← `engine` ← `net`, `pmix` ← `ffi`.
//! `docs/architecture.md` is the tour.

pub mod collective;
pub mod engine;
mod fault;
pub mod ffi;
pub mod net;
pub mod pmix;
pub mod step;
pub mod wire;
