use super::frame::FRAME_PREFIX;
use super::routed::{HeadMessage, Notification, Routed};
use super::stall::{StallReport, Wait};
use crate::step::{
    Algorithm, Contribution, Exit, Failure, Loss, Payload, Peer, Proc, RoundId, Signature, StepDescriptor,
    StepId, limits,
};
use bytes::Bytes;
use fenceline_common::{Report, frame::Format, frame::Framed};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};
use std::{sync::Arc, time::Duration};

/// A message from one node's engine to another's. Each comes once, in any order.
///
/// Hosts of different releases share steps, so variants and fields keep their order, and new ones go last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Up a collective's tree: everyone below has entered.
    Arrive {
        signature: Signature,
        serial: u64,
        contribution: Contribution,
    },
    /// Asks to take an arrival back. The answer is `Withdrawn`, or the `Release` that came first.
    Withdraw {
        signature: Signature,
        serial: u64,
    },
    Withdrawn {
        serial: u64,
    },
    Release {
        serial: u64,
        release: Release,
    },
    Chunk {
        /// A fast node may send for the next round while a slow one is still leaving this one.
        round: RoundId,
        spans: Vec<(u64, u32)>,
        data: Payload,
    },

    /// Up a collective's tree: somebody below has waited long. `urgent` asks for a stall probe now.
    StallNotice {
        signature: Signature,
        urgent: bool,
    },
    /// Down to late children: who is missing? The answer is due within `budget`.
    StallProbe {
        signature: Signature,
        probe: u64,
        budget: Duration,
    },
    StallReply {
        signature: Signature,
        probe: u64,
        stall: StallReport,
    },
    /// To the root of `next`: the collectives on `path` wait for it. Whom does it wait for?
    CycleProbe {
        path: Vec<Wait>,
        probe: u64,
        next: Signature,
    },
    /// To the root of `signature`: it is on this cycle.
    Cycle {
        signature: Signature,
        cycle: Arc<[Wait]>,
    },
    Ping,
    Pong,

    /// Direct modex, one hop at a time.
    Fetch {
        id: u64,
        request: GetRequest,
    },
    Fetched {
        id: u64,
        result: Result<Snapshot, Failure>,
    },
    /// Follows a slow get's route. The node where it is stuck knows why, and says so.
    SlowGet(SlowGet),

    Routed {
        from: Peer,
        to: Peer,
        hops: u8,
        message: Routed,
    },
    HeadMessage(HeadMessage),
    /// Up the step's tree, about another step. The answer has no descriptor if that step is gone.
    FindStep(StepId),
    StepFound(StepId, Option<Arc<StepDescriptor>>),

    /// Spreads over the step's tree to every node.
    Broadcast(Broadcast),
    /// Up the step's tree: all tasks below have ended.
    Done,
    /// A report that srun did not take, on its way to the first node that still has tasks.
    Print {
        report: Report,
        descending: bool,
    },
}

/// The root's decision on a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Release {
    Result {
        context_id: Option<u64>,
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

/// News for every node of a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Broadcast {
    /// This rank ended without ever connecting, which matters only where PMIx is in use.
    NeverConnected(Proc, Exit),
    RankLost(Proc, Loss),
    NodeLost {
        peer: Peer,
        had_finished: bool,
    },
    /// The current round of this collective cannot complete.
    Refused(Signature, Failure),
    Event(Notification),
    StepEnded {
        step: StepId,
        clean: bool,
    },
    /// Slurm is ending the step.
    Cancelled {
        sign: CancelSign,
        /// A rank that died of it. A `RankLost` of its own could arrive before the news of the cancel.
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
pub struct GetRequest {
    pub proc: Proc,
    /// The key that the caller is after, as it stands in packed data.
    pub packed_key: Option<Bytes>,
    /// How many fences over the whole step the caller has passed. Older data may be stale.
    pub epoch: u64,
    /// Only the rank's own node may answer.
    pub fresh: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowGet {
    pub proc: Proc,
    pub waited: Duration,
    /// The caller has been given an error.
    pub failed: bool,
}

/// What a rank had committed at some moment after `epoch` fences.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub epoch: u64,
    pub data: Payload,
}

impl Framed for Message {
    const FORMAT: Format =
        Format { prefix_bytes: FRAME_PREFIX, length_at: 0, longest_body: limits::FRAME_BYTES };

    fn data(&mut self) -> Option<&mut Payload> {
        match self {
            Self::Arrive { contribution: Contribution { data, .. }, .. }
            | Self::Release { release: Release::Result { data, .. }, .. }
            | Self::Chunk { data, .. }
            | Self::Fetched { result: Ok(Snapshot { data, .. }), .. } => Some(data),
            _ => None,
        }
    }
}

impl Message {
    /// The steps that the receiver must know to act on this.
    pub fn steps(&self) -> SmallVec<[StepId; 2]> {
        match self {
            Self::Arrive { signature, .. }
            | Self::StallNotice { signature, .. }
            | Self::StallProbe { signature, .. } => signature.set.steps().collect(),
            Self::FindStep(step) => smallvec![*step],
            _ => SmallVec::new(),
        }
    }

    /// Bulk messages let all others go first.
    pub fn is_bulk(&self) -> bool {
        matches!(self, Self::Chunk { .. })
    }
}
