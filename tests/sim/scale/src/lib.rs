//! One fence through the real engine of every node, on a network with latency and bandwidth.
//!
//! The model leaves out libpmix, the launch, and contention inside the switches.

#![forbid(unsafe_code)]

mod costs;
mod machine;
mod run;

pub use costs::Costs;
pub use machine::Machine;
pub use run::{Figures, fence};
