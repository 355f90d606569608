use crate::collective::{Members, Shape};
use crate::step::{Exit, Failure, NodeId, Peer, Rank, Settings, StepDescriptor, StepId};
use crate::wire::inspection::{Inspection, Waits};
use crate::wire::{
    InspectRequest, Introduction, Message, Note, Report, RoundRecord, SpawnPlan, Spawned, StatusRequest,
};
use bytes::Bytes;
use fenceline_common::{Reply, Request, Ticket, channel::Command};
use std::{sync::Arc, time::Duration};

pub struct Config {
    pub descriptor: Arc<StepDescriptor>,
    pub node: NodeId,
    pub settings: Arc<Settings>,
    pub shape: Arc<Shape>,
    /// All the step's nodes, from [`Config::members`].
    pub members: Arc<Members>,
    /// Some libpmix versions give a fence's error to one local rank, and success to the others.
    pub fence_errors_reach_all: bool,
}

impl Config {
    pub fn members(step: &StepDescriptor, shape: &Shape) -> Arc<Members> {
        Arc::new(Members::new(step.layout.nodes().map(|node| Peer { step: step.id, node }).collect(), shape))
    }
}

#[derive(Debug)]
pub enum Input {
    /// An upcall. It gets exactly one [`Output::Answer`].
    Request(Ticket, Request),
    Rank(Rank, RankEvent),
    /// The answer to [`Command::ReadLocal`]; `None` if the rank has committed nothing.
    LocalData {
        id: u64,
        data: Option<Bytes>,
    },
    /// A client of the rank has connected, so what is saved of its data may become outdated.
    MayCommit(Rank),
    /// What the rank has committed so far.
    Saved(Rank, Bytes),
    /// Its client has gone, and committed no more than that.
    SavedAll(Rank),
    /// Whether the PMIx server has yet to read what ranks sent a while ago. No rank is blamed meanwhile.
    ServerBehind(bool),
    /// The server has ended with the node's last task. Gets are answered from what was saved.
    ServerEnded,
    /// The server has died or is stuck. Slurm kills it too when it cancels a step.
    ServerFailed {
        line: String,
        maybe_cancelled: bool,
    },
    Message(Peer, Message),
    /// A link to the peer has been proved.
    PeerUp(Peer),
    /// The peer's slurmstepd no longer exists.
    PeerGone(Peer),
    /// Something outside the engine makes it impossible to go on.
    Fault(String),
    /// The same, but only once a rank of this node uses PMIx.
    FaultIfUsed(String),
    /// The kernel has killed a process of the step on this node for want of memory.
    OutOfMemory,
    Warning(Report),
    /// No launcher took this [`Output::Report`].
    Undelivered(Report),
    EndReported(EndOutcome),
    /// The outcome of an [`Output::Log`] or an [`Output::AskTimeLeft`].
    Served(Ticket, Result<Reply, Failure>),
    Spawned {
        ticket: Ticket,
        rank: Rank,
        result: Result<Spawned, String>,
    },
    /// A rank of the step `parent` spawned this one, and perhaps waits until all its ranks have connected.
    SpawnedBy {
        parent: StepId,
        it_waits: bool,
    },
    Introduced(Introduction),
    /// The steps that an [`Output::Introduce`] reached.
    IntroductionsSent(Vec<StepId>),
    /// Slurm has seen all this node's tasks end.
    TasksEnded,
    /// Slurm no longer counts the step as running.
    StepOver,
    /// The job has been suspended for this much of the time since the last input, which no wait is to count.
    Suspended(Duration),
    /// A rank's socket has been used.
    RanksActive,
    /// The answer to [`Command::FindWaits`].
    Waits(Waits),
    /// From `fenceline status`. [`Output::Inspected`] follows.
    Inspect(InspectRequest),
    /// The answer to [`Command::Inspect`].
    Inspected(u64, Inspection),
    /// An [`Output::PrintStacks`] is done.
    StacksPrinted,
    /// The answer to [`Output::AskTimeLimit`], if the controller gave one.
    TimeLeft(Option<Duration>),
    /// For the step's record.
    Note(Note),
    /// This node cannot connect to the peer, as the report says.
    LinkBlocked(Peer, Report),
    Tick,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankEvent {
    Forked {
        pid: i32,
    },
    Connected,
    Finalized,
    /// The connection closed without a finalize.
    Disconnected,
    /// Slurm had told the task to end. It comes just before `Exited`.
    Signalled(Exit),
    Exited(Exit),
}

/// What became of an [`Output::End`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndOutcome {
    Printed,
    Undelivered,
    /// Slurm is ending the step itself, so its ranks' deaths are no news.
    Cancelled,
}

#[derive(Debug)]
pub enum Output {
    Send(Peer, Message),
    Answer(Ticket, Result<Reply, Failure>),
    /// Keep a link to this peer up, and tell if it goes.
    KeepLink(Peer),
    /// Every node of the step is known to have started, so one that cannot be found has died.
    AllStarted,
    /// The peer is dead; drop what is kept for it.
    DropLink(Peer),
    /// For the PMIx server.
    Command(Command),
    /// Print a rank's texts. [`Input::Served`] follows.
    Log(Ticket, Vec<Report>),
    AskTimeLeft(Ticket),
    /// The same for the engine itself. [`Input::TimeLeft`] follows.
    AskTimeLimit,
    Inspected(StatusRequest, Inspection),
    /// Have the launcher print this. [`Input::StacksPrinted`] follows.
    PrintStacks(Report),
    /// Have the launcher start a step. [`Input::Spawned`] follows.
    Spawn {
        ticket: Ticket,
        rank: Rank,
        plan: SpawnPlan,
    },
    /// Send the descriptor to the job's running steps, but for those known. [`Input::IntroductionsSent`] follows.
    Introduce {
        descriptor: Arc<StepDescriptor>,
        known: Vec<StepId>,
    },
    /// Have the launcher print this.
    Report(Report),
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
