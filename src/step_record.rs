//! A line of the step log. `docs/step-log.md` explains the fields.
//!
//! Sites keep these lines. A later release may add a field that has a default, and changes none.

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    pub version: u32,
    /// In Unix time.
    pub start: u64,
    pub job: u32,
    pub step: u32,
    pub user: Option<String>,
    pub uid: u32,
    pub nodes: usize,
    pub node_list: Option<String>,
    pub ranks: u32,
    pub protocols: Vec<String>,
    pub libpmix: Option<String>,
    pub release: String,
    pub connected_ms: Option<u64>,
    pub first_fence_ms: Option<u64>,
    pub last_node: Option<String>,
    pub last_node_delay_ms: Option<u64>,
    pub duration_ms: u64,
    pub stalls: Vec<Stall>,
    pub through_slurm: bool,
    pub blocked_links: Vec<Link>,
    pub lost_nodes: Vec<String>,
    pub outcome: String,
    pub exit_code: Option<u8>,
    pub cause: Option<String>,
    pub culprit_node: Option<String>,
    pub culprit_rank: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub node: String,
    pub report: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Link {
    pub from: String,
    pub to: String,
}
