//! One fence through the real engine of every node, on a network with latency and bandwidth.
//!
//! Messages pass through the real codec, and each node has its own buffers, as in slurmstepd. A fence of N nodes
//! with B bytes each therefore takes N × N × B bytes of memory, or up to twice that.
//!
//! The model leaves out libpmix, the launch, and contention inside the switches.

#![forbid(unsafe_code)]

mod choice;
mod costs;
mod machine;
mod run;

pub use choice::{Comparison, LINK_SPEEDS};
pub use costs::Costs;
pub use machine::{Machine, NODES_ON_A_SWITCH};
pub use run::{Figures, fence};
