use super::Ticket;
use crate::step::{Exit, Failure, Kind, Payload, Peer, Proc, ProcList, Rank};
use crate::wire::{Message, Report, RoundRecord};
use bytes::Bytes;
use std::time::Duration;

#[derive(Debug)]
pub enum Input {
    /// An upcall. It gets exactly one [`Output::Answer`].
    Request(Ticket, Request),
    Rank(Rank, RankEvent),
    /// The answer to [`Output::ReadLocal`]; `None` if the rank has committed nothing.
    LocalData {
        id: u64,
        data: Option<Bytes>,
    },
    Message(Peer, Message),
    /// A link to the peer has been proved.
    PeerUp(Peer),
    /// The peer's slurmstepd no longer exists.
    PeerGone(Peer),
    /// Something outside the engine makes it impossible to go on.
    Fault(String),
    Warning(Report),
    /// No launcher took this [`Output::Say`].
    Unheard(Report),
    EndReported(Delivery),
    /// Slurm has seen all this node's tasks end.
    TasksEnded,
    /// Slurm no longer counts the step as running.
    StepOver,
    Tick,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankEvent {
    Connected,
    Finalized,
    /// The connection closed without a finalize.
    Disconnected,
    Exited(Exit),
}

#[derive(Debug)]
pub enum Request {
    Collective(Collective),
    Fetch { proc: Proc, packed_key: Option<Bytes>, refresh: bool, timeout: Option<Duration> },
    Abort { rank: Rank, status: i32, message: String },
}

/// All of this node's members have entered a collective.
#[derive(Debug)]
pub struct Collective {
    pub kind: Kind,
    pub procs: ProcList,
    pub data: Bytes,
    pub collect: bool,
    pub wants_context_id: bool,
    pub timeout: Option<Duration>,
    /// libpmix gave up on a local member.
    pub incomplete: bool,
    /// The call cannot be served. The engine knows how to tell that to every local member.
    pub refusal: Option<Failure>,
}

#[derive(Debug, PartialEq)]
pub enum Reply {
    Collective { data: Payload, context_id: Option<u64> },
    Data(Payload),
}

/// What became of an [`Output::End`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Printed,
    Unheard,
    /// Slurm is ending the step itself, so its ranks' deaths are no news.
    Cancelled,
}

#[derive(Debug)]
pub enum Output {
    Send(Peer, Message),
    Answer(Ticket, Result<Reply, Failure>),
    /// Keep a link to this peer up, and tell if it goes.
    Hold(Peer),
    /// The peer is dead; drop what is kept for it.
    Forget(Peer),
    /// Get what a local rank has committed. Unless `last_chance`, wait for its first commit.
    ReadLocal {
        id: u64,
        rank: Rank,
        last_chance: bool,
    },
    /// Have the launcher print this.
    Say(Report),
    /// Print this from here, where tasks still run.
    Print(Report),
    Record(RoundRecord),
    /// Tell the launcher why the step ends. [`Input::EndReported`] follows.
    End {
        report: Report,
        code: u8,
        unless_cancelled: bool,
    },
    /// Have Slurm kill the step.
    KillStep,
    /// Slurm's kill has not come; kill this node's tasks.
    KillTasks,
    /// Ask Slurm whether the step still runs. [`Input::StepOver`] may follow.
    AskIfOver,
    /// Nobody needs this node any more.
    Finished,
}
