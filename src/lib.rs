//! Fenceline gives a step's ranks a PMIx server, and carries its collectives between nodes.
//!
//! Imports point one way: `step` ← `wire`, `collective` ← `engine` ← `transport` ← `stepd`, `launcher` ← `ffi`.
//! `docs/architecture.md` is the tour.

pub mod collective;
pub mod durations;
pub mod engine;
pub mod ffi;
pub(crate) mod launcher;
pub(crate) mod slurm;
pub mod step_record;
pub mod stepd;
pub(crate) mod threads;
pub mod transport;
pub mod wire;

pub use fenceline_common::step;
use fenceline_common::{fault, sys};
