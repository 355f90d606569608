//! Plain values that describe a step: who is in it, where, and how it is tuned.

mod algorithm;
mod card;
mod failure;
pub mod hostlist;
mod ids;
mod key;
mod layout;
pub mod limits;
pub mod multi_prog;
pub mod open_mpi;
mod payload;
mod proc_set;
mod rank_set;
pub mod settings;
pub mod slots;
mod tally;
pub mod text;

pub use algorithm::Algorithm;
pub use card::{Secret, StepCard};
pub use failure::{Exit, Failure, Loss};
pub use ids::{NodeId, Peer, Proc, Rank, RoundId, StepId};
pub use key::{Key, Kind};
pub use layout::{App, Layout, LayoutError};
pub use payload::Payload;
pub use proc_set::{ProcList, ProcSet};
pub use rank_set::RankSet;
pub use settings::Settings;
pub use tally::Tally;
