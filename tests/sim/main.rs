//! Runs the real engine on a virtual clock. `docs/testing.md` explains how to repeat a run.

mod checks;
mod generate;
mod seeds;
mod simulator;
mod stories;
