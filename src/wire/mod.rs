//! What nodes say to each other and to the launcher, and its bounded encoding.
#![forbid(unsafe_code)]

mod bootstrap;
mod delivery;
mod frame;
pub mod handshake;
mod launcher;
mod message;
mod note;
mod optional;
mod routed;
mod stall;
mod status;
mod topics;

pub use bootstrap::Bootstrap;
pub use delivery::{Inbox, Outbox};
pub use fenceline_common::frame::{FrameError, Framed, decode, encode};
pub use fenceline_common::{
    Client, EventBody, Lookup, Name, NameId, NameRequest, Persistence, Program, Range, RankState, Report,
    SpawnPlan, Spawned, Stream, TaskInfo,
};
pub use fenceline_common::{inspection, stacks};
pub use frame::{FRAME_PREFIX, Frame, WireError};
pub use launcher::{ABORT_TOPIC, DEATH_TOPIC, LauncherReply, LauncherRequest, OUT_OF_MEMORY, RoundRecord};
pub use message::{Broadcast, CancelSign, GetRequest, Message, Release, SlowGet, Snapshot};
pub use note::{Blame, Ending, Note, Outcome};
pub use optional::Optional;
pub use routed::{HeadMessage, Introduction, Notification, Routed};
pub use stall::{MissingNode, StallReport, Wait};
pub use status::{Awaited, InspectRequest, NodeStatus, StatusRequest, SurveySubject, WaitStatus};
pub use topics::Topics;

/// Changes whenever any encoding here does. Peers of different versions refuse each other.
pub const VERSION: u16 = if cfg!(feature = "test-faults") { u16::MAX } else { 1 };
