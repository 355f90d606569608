use super::{Dispatch, Errand, Event, Findings, Report, Wait};
use crate::step::{
    Algorithm, Exit, Failure, Key, Loss, Payload, Peer, Proc, RoundId, StepCard, StepId, Tally,
};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};
use std::{sync::Arc, time::Duration};

/// A message from one node's engine to another's. Each comes once, in any order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Up a collective's tree: everyone below has entered.
    Arrive {
        key: Key,
        serial: u64,
        tally: Tally,
    },
    /// Asks to take an arrival back. The answer is `Withdrawn`, or the `Commit` that came first.
    Withdraw {
        key: Key,
        serial: u64,
    },
    Withdrawn {
        serial: u64,
    },
    Commit {
        serial: u64,
        verdict: Verdict,
    },
    Parcel {
        /// A fast node may send for the next round while a slow one is still leaving this one.
        round: RoundId,
        spans: Vec<(u64, u32)>,
        #[serde(skip)]
        data: Payload,
    },

    /// Up a collective's tree: somebody below has waited long. `news` asks for a survey now.
    Nudge {
        key: Key,
        news: bool,
    },
    /// Down to late children: who is missing? The answer is due within `budget`.
    Ask {
        key: Key,
        wave: u64,
        budget: Duration,
    },
    Found {
        key: Key,
        wave: u64,
        findings: Findings,
    },
    /// To the root of `next`: the collectives on `path` wait for it. Whom does it wait for?
    Chase {
        path: Vec<Wait>,
        wave: u64,
        next: Key,
    },
    /// To the root of `key`: it is on this cycle.
    Cycle {
        key: Key,
        cycle: Arc<[Wait]>,
    },
    Ping,
    Pong,

    /// Direct modex, one hop at a time.
    Fetch {
        id: u64,
        want: Want,
    },
    Fetched {
        id: u64,
        result: Result<Snapshot, Failure>,
    },
    /// Follows a slow get's route. The node where it is stuck knows why, and says so.
    Trace {
        proc: Proc,
        waited: Duration,
        failed: bool,
    },

    Routed {
        from: Peer,
        to: Peer,
        hops: u8,
        errand: Errand,
    },
    Dispatch(Dispatch),
    /// Up the step's tree, about another step. The answer has no card if that step is gone.
    WhoIs(StepId),
    StepIs(StepId, Option<Arc<StepCard>>),

    /// Spreads over the step's tree to every node.
    Notice(Notice),
    /// Up the step's tree: all tasks below have ended.
    Done,
    /// On its way to the first node that still has tasks, for want of a launcher.
    Print {
        report: Report,
        descending: bool,
    },
}

/// The root's decision on a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Result {
        context_id: Option<u64>,
        #[serde(skip)]
        data: Payload,
    },
    /// The data is to move by a schedule. `offsets` is where each member's block starts, then the total.
    Exchange {
        context_id: Option<u64>,
        round: RoundId,
        algorithm: Algorithm,
        offsets: Arc<[u64]>,
    },
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// This rank ended without ever connecting, which matters only where PMIx is in use.
    NeverConnected(Proc, Exit),
    RankLost(Proc, Loss),
    NodeLost {
        peer: Peer,
        had_finished: bool,
    },
    /// The current round of this collective cannot complete.
    Refused(Key, Failure),
    Event(Event),
    StepEnded {
        step: StepId,
        clean: bool,
    },
    /// Slurm is ending the step.
    Cancelled {
        sign: CancelSign,
        /// In place of a `RankLost`, which could overtake this.
        victim: Option<(Proc, Loss)>,
    },
    /// The step is being killed.
    Abort,
    /// Every task of the step has ended.
    Over,
}

/// How a node knows that Slurm is ending the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CancelSign {
    Controller,
    /// Slurm has signalled this rank, and it has died by a signal. The others may yet live on.
    Death(Proc),
}

/// A request for one rank's data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Want {
    pub proc: Proc,
    /// The key that the caller is after, as it stands in packed data.
    pub packed_key: Option<Bytes>,
    /// How many fences over the whole step the caller has passed. Older data may be stale.
    pub epoch: u64,
    /// Only the rank's own node may answer.
    pub fresh: bool,
}

/// What a rank had committed at some moment after `epoch` fences.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub epoch: u64,
    #[serde(skip)]
    pub data: Payload,
}

impl Message {
    /// The rank data, which travels after the encoded message so that it is never copied.
    pub(super) fn payload_mut(&mut self) -> Option<&mut Payload> {
        match self {
            Self::Arrive { tally: Tally { data, .. }, .. }
            | Self::Commit { verdict: Verdict::Result { data, .. }, .. }
            | Self::Parcel { data, .. }
            | Self::Fetched { result: Ok(Snapshot { data, .. }), .. } => Some(data),
            _ => None,
        }
    }

    /// The steps that the receiver must know to act on this.
    pub fn steps(&self) -> SmallVec<[StepId; 2]> {
        match self {
            Self::Arrive { key, .. } | Self::Nudge { key, .. } | Self::Ask { key, .. } => {
                key.set.steps().collect()
            }
            Self::WhoIs(step) => smallvec![*step],
            _ => SmallVec::new(),
        }
    }

    /// Bulk messages let all others go first.
    pub fn is_bulk(&self) -> bool {
        matches!(self, Self::Parcel { .. })
    }
}
