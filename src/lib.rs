//! Fenceline gives a step's ranks a PMIx server, and carries its collectives between nodes.
//!
//! Imports point one way: `step` ← `wire`, `collective` ← `engine` ← `net` ← `stepd` ← `ffi`.
//! `docs/architecture.md` is the tour.

pub mod collective;
pub mod engine;
pub mod ffi;
pub mod net;
pub mod stepd;
pub mod wire;

use fenceline_common::fault;
pub use fenceline_common::step;
