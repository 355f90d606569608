//! Plain values that describe a step: who is in it, where, and how it is tuned.

mod algorithm;
mod contribution;
mod descriptor;
mod failure;
pub mod hostlist;
mod ids;
mod layout;
pub mod limits;
mod memory;
pub mod multi_prog;
pub mod open_mpi;
mod payload;
mod proc_set;
mod rank_set;
pub mod settings;
mod signature;
pub mod slots;
pub mod text;

pub use algorithm::Algorithm;
pub use contribution::Contribution;
pub use descriptor::{Secret, StepDescriptor};
pub use failure::{Exit, Failure, Loss};
pub use ids::{NodeId, Peer, Proc, Rank, RoundId, StepId};
pub use layout::{App, Layout, LayoutError};
pub use memory::{Budget, Reservation, size_in_bytes};
pub use payload::Payload;
pub use proc_set::{ProcList, ProcSet};
pub use rank_set::RankSet;
pub use settings::Settings;
pub use signature::{Kind, Signature};
