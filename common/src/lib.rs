//! Plain values, and the messages between slurmstepd and `fenceline-server`.
#![deny(unsafe_code)]

pub mod channel;
pub mod fault;
pub mod frame;
pub mod inspection;
mod names;
pub mod parts;
mod report;
mod request;
pub mod spawn;
pub mod stacks;
pub mod step;
pub mod sys;

pub use names::{Client, Lookup, Name, NameId, NameRequest, Persistence, Range};
pub use report::{Report, Stream};
pub use request::{Collective, EventBody, RankState, Reply, Request, TaskInfo, Ticket};
pub use spawn::{Program, SpawnPlan, Spawned};
