//! What nodes say to each other and to the launcher, and its bounded encoding.
#![forbid(unsafe_code)]

mod channel;
mod errand;
mod frame;
pub mod handshake;
mod invitation;
mod launcher;
mod message;
mod status;
mod survey;

pub use channel::{Inbox, Outbox};
pub use errand::{Dispatch, Errand, Event, Introduction};
pub use fenceline_common::{
    Client, EventBody, Lookup, Name, NameId, NameRequest, Persistence, Presence, Program, Range, Report,
    SpawnPlan, Spawned, Stream, TaskInfo,
};
pub use frame::{FRAME_PREFIX, Frame, WireError, decode, encode};
pub use invitation::Invitation;
pub use launcher::{LauncherReply, LauncherRequest, RoundRecord};
pub use message::{CancelSign, Message, Notice, Snapshot, Verdict, Want};
pub use status::{Awaited, NodeStatus, StatusRequest, WaitStatus};
pub use survey::{Absence, Findings, Wait};

/// Changes whenever any encoding here does. Peers of different versions refuse each other.
pub const VERSION: u16 = if cfg!(feature = "test-faults") { u16::MAX } else { 1 };
