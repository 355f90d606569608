//! Collectives: the registry, a round, and the schedules that move its data.
#![forbid(unsafe_code)]

pub mod cost;
mod exchange;
mod members;
mod registry;
mod round;
pub mod schedule;

pub use exchange::{Chunk, Exchange};
pub use members::{Members, Place, Shape, TreeView};
pub use registry::Registry;
pub use round::{Arrival, Call, Phase, Round};
