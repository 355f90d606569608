//! Runs the real engine on a virtual clock. `docs/testing.md` explains how to repeat a run.

mod blame_checks;
mod cancel_stories;
mod checks;
mod generate;
mod limits;
mod outcomes;
mod recovery_stories;
mod rules;
mod seeds;
mod service_checks;
mod service_stories;
mod simulator;
mod stories;
