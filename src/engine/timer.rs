use crate::step::{Peer, RoundId, Signature, StepId};
use fenceline_common::Ticket;

/// Every deadline of the engine. Those of one instant pass in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    /// A call's own timeout, a withdrawal to repeat, or the time to look into the wait.
    Round(Signature),
    StallCheck(Signature),
    StallProbe(Signature),
    Refusal(Signature),
    /// The round's parent is in this step, which has ended.
    LastRelease(Signature, StepId),
    Exchange(RoundId),
    Get(Ticket),
    NameRequest(u64),
    /// At the head: the timeout of this node's lookup of this number.
    Lookup(Peer, u64),
    ProcTable(u64),
    Search,
    Descriptor,
    StepExit {
        step: StepId,
        clean: bool,
    },
    Snapshots,
    NeverConnected,
    Unfinalized,
    StartUp,
    LocalWaits,
    Survey(u64),
    /// The stacks that a timeout waits for have not been shown in time.
    HeldEnd,
    TimeLimit,
    LingeringAbort,
    /// The step's state has lasted its time.
    State,
    Completion,
}
