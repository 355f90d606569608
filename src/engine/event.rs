//! How the engine's parts meet: one emits an event, and `Engine::dispatch` hands it to those that it concerns.

use crate::collective::TreeView;
use crate::step::{Failure, Loss, Peer, Proc, Rank, Signature, StepDescriptor, StepId};
use crate::wire::{Blame, Broadcast, Message, Name, Note, Report, SlowGet, stacks::Stacks};
use fenceline_common::{Reply, Request, Ticket};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// A part's events are handled when it has returned, in their order. Each is followed to its last
/// consequence before the next one.
#[derive(Debug)]
pub enum Event {
    /// Every node of the step is to hear this, starting with this one.
    Broadcast(Broadcast),
    /// A line for the user, which ends nothing.
    Report(Report),
    /// srun did not take this line, so a node must print it.
    Undelivered(Report),
    /// An answer is an event, so that it cannot overtake what its call has set off, or the line that explains it.
    Answered(Ticket, Result<Reply, Failure>),
    /// The step cannot go on, for this reason.
    Fault(String),
    /// A rank, a node or a connected step is gone, and it is yet to be decided what that means.
    Loss {
        failure: Failure,
        needed_by: Option<Signature>,
    },

    /// The local ranks have been given an event from another node.
    RanksNotified,
    /// A local rank will make no more calls.
    RankExited(Proc),
    /// The step goes on without this rank, and all nodes know.
    RankLost(Proc, Loss),
    /// The step's tree has closed around this node.
    NodeLost {
        peer: Peer,
        had_finished: bool,
        head_changed: bool,
    },
    /// This node has finished, and none of the others answers it.
    CutOff,
    /// This node's own step is being killed, or has finished.
    Exiting,

    /// Something has long been waiting for this peer.
    Awaiting(Peer, Reason),
    /// The peer has been sent a stall probe, which it must answer like a ping.
    Probed(Peer),
    /// The next hop of a slow get has been checked on, and is not lost.
    HopChecked(SlowGet),
    /// A collective has waited for the whole timeout, perhaps for a node that was silent all that time.
    TimedOut {
        silent: Option<Peer>,
        /// The node that it waited for most, with the first of the ranks there.
        culprit: Option<(Peer, Option<Rank>)>,
        line: String,
    },
    /// A wait ends the step with this line, after the ranks' stacks if the job wants them.
    EndsByTimeout(String),
    /// A wait has been reported that may never end.
    LongWait,
    /// At the head: the stacks that it is to print.
    StacksSampled(Stacks),

    /// For the step's record.
    Note(Note),
    /// The step is about to end, and this is why.
    Blamed(Blame),
    /// srun is being told of the step's end.
    Ending {
        cause: String,
        code: u8,
    },

    /// Some node waits in this collective.
    CollectiveAwaited(Signature),
    /// This node has waited in the round for longer than a healthy one takes.
    RoundStalled(Signature, Arc<TreeView>),
    /// The round cannot complete, and its root cannot be asked, so it is to fail here at once.
    RoundBroken(Signature, Failure),
    /// The round cannot complete, and is to fail at every member.
    RoundRefused(Signature, Failure),
    /// The round has been released or has failed. Its data may still be moving.
    RoundClosed(Signature),
    CollectiveDone {
        signature: Signature,
        entered: Instant,
        /// At the root: the last node to enter, and how long after the first that was.
        last: Option<(Peer, Duration)>,
    },
    /// The local members' call is to fail, if they can safely be told.
    CallFailed {
        signature: Signature,
        ticket: Ticket,
        failure: Failure,
    },

    /// At the head: a request cannot be served without knowing the job's other steps.
    SearchNeeded,
    SearchEnded,
    /// The step that this was held for is now known, or known to be gone.
    Resumed(Held),
    /// At the head: another step's head is to be sent our descriptor and names.
    WelcomeDue(StepId),
    /// At the head: another step's head has sent its names.
    Welcomed(StepId, Vec<Name>),
    /// At the head: another step's head has gone, and its names with it.
    HeadLeft(StepId),
    /// Another step has ended. It stays in the step table for now, so that reports can name its nodes.
    StepEnded {
        descriptor: Arc<StepDescriptor>,
        clean: bool,
    },
    /// It follows `StepEnded`, and takes the step out of the table.
    StepForgotten(StepId),
}

/// What waits for a peer.
#[derive(Debug)]
pub enum Reason {
    Collective(Signature),
    Get(SlowGet),
    /// A request for a name, which has waited this long.
    Name(Duration),
    /// A call that names this other step.
    Descriptor(StepId),
    /// This node's tasks have ended, and it waits for the peer's.
    Completion,
}

/// Work that names a step which this node does not know yet.
#[derive(Debug)]
pub enum Held {
    Request(Ticket, Request),
    Message(Peer, Message),
}
