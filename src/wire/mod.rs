//! What nodes say to each other and to the launcher, and its bounded encoding.
#![forbid(unsafe_code)]

mod channel;
mod errand;
mod frame;
pub mod handshake;
mod invitation;
mod message;
mod names;
mod report;
mod spawn;
mod survey;

pub use channel::{Inbox, Outbox};
pub use errand::{Dispatch, Errand, Event, EventBody, Introduction, TaskInfo};
pub use frame::{FRAME_PREFIX, Frame, WireError, decode, encode};
pub use invitation::Invitation;
pub use message::{CancelSign, Message, Notice, Snapshot, Verdict, Want};
pub use names::{Client, Lookup, Name, NameId, NameRequest, Persistence, Range};
pub use report::{
    Awaited, LauncherReply, LauncherRequest, NodeStatus, Report, RoundRecord, StatusRequest, Stream,
    WaitStatus,
};
pub use spawn::{Allocation, Program, SpawnPlan, Spawned};
pub use survey::{Absence, Findings, Presence, Wait};

/// Changes whenever any encoding here does. Peers of different versions refuse each other.
pub const VERSION: u16 = if cfg!(feature = "test-faults") { u16::MAX } else { 1 };
