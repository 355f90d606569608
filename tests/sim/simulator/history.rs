//! What a run's ranks and user saw.

use super::Op;
use bytes::{Buf, BufMut, Bytes};
use fenceline::engine::Reply;
use fenceline::step::{Failure, NodeId, Rank, StepId};
use fenceline::wire::Report;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

#[derive(Debug, Default)]
pub struct History {
    /// Every upcall, indexed by its ticket.
    pub calls: Vec<Call>,
    /// Every report that a node made, repeats included.
    pub reports: Vec<Said>,
    /// What the user read.
    pub printed: Vec<String>,
    pub exit_code: Option<u8>,
    /// When the first step was killed, and when each was.
    pub killed_at: Option<Duration>,
    pub kills: BTreeMap<StepId, Duration>,
    /// Each event that a node's ranks were given, by the ticket of its call.
    pub events: Vec<(NodeId, usize)>,
    /// Each loss that a node's ranks were told of.
    pub losses: Vec<(NodeId, Rank)>,
    pub tasks_ended: BTreeMap<NodeId, Duration>,
    /// The nodes to which some peer has had a link.
    pub linked: BTreeSet<NodeId>,
    /// The nodes that still led a group when they finished.
    pub group_leaders: Vec<NodeId>,
    /// The run was cut short, because its messages multiplied.
    pub stormed: bool,
    pub fates: Vec<Fate>,
}

#[derive(Debug)]
pub struct Call {
    pub node: NodeId,
    /// The first of its live ranks.
    pub rank: Rank,
    pub op: Op,
    pub made_at: Duration,
    /// How many times the node's ranks had committed since their first commit.
    pub version: u32,
    pub answers: Vec<(Duration, Result<Reply, Failure>)>,
}

#[derive(Debug)]
pub struct Said {
    pub node: NodeId,
    pub at: Duration,
    pub report: Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Running,
    Finished { idle: bool },
    Crashed,
    Frozen,
    NeverStarted,
}

impl Call {
    pub fn success(&self) -> Option<(Duration, &Reply)> {
        self.answers.first().and_then(|(at, result)| Some((*at, result.as_ref().ok()?)))
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.answers.first()?.1.as_ref().err()
    }
}

/// A contribution starts with its call's ticket, and no stretch of it looks like another's.
pub fn contribution(ticket: usize, bytes: usize) -> Bytes {
    if bytes == 0 {
        return Bytes::new();
    }
    let mut data = (ticket as u32).to_be_bytes().to_vec();
    let period: Vec<u8> = (0..bytes.min(251)).map(|at| (at * 7 + ticket) as u8).collect();
    data.extend(period.repeat(bytes.div_ceil(period.len())));
    data.truncate(bytes.max(4));
    data.into()
}

/// The one key that every rank puts.
pub const KEY: &[u8] = b"key";

pub fn rank_data(rank: Rank, version: u32) -> Bytes {
    let mut data = KEY.to_vec();
    data.put_u32(rank.0);
    data.put_u32(version);
    data.into()
}

pub fn read_rank_data(data: &[u8]) -> Option<(Rank, u32)> {
    let mut fields = data.strip_prefix(KEY)?;
    Some((Rank(fields.try_get_u32().ok()?), fields.try_get_u32().ok()?))
}
