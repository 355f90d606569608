use super::Ticket;
use crate::step::{Exit, Failure, Kind, Payload, Peer, Proc, ProcList, Rank, RankSet, StepCard, StepId};
use crate::wire::{
    EventBody, Introduction, Lookup, Message, Name, Persistence, Program, Range, Report, RoundRecord,
    SpawnPlan, Spawned, TaskInfo,
};
use bytes::Bytes;
use smallvec::{SmallVec, smallvec};
use std::{sync::Arc, time::Duration};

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
    /// The outcome of an [`Output::Log`] or an [`Output::AskTimeLeft`].
    Served(Ticket, Result<Reply, Failure>),
    Spawned {
        ticket: Ticket,
        rank: Rank,
        result: Result<Spawned, String>,
    },
    /// A rank of this other step spawned this one.
    SpawnedBy(StepId),
    /// That rank waits until every rank of this step has connected.
    ParentWaits,
    Introduced(Introduction),
    /// The steps that an [`Output::Introduce`] reached.
    IntroductionsSent(Vec<StepId>),
    /// Slurm has seen all this node's tasks end.
    TasksEnded,
    /// Slurm no longer counts the step as running.
    StepOver,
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

#[derive(Debug)]
pub enum Request {
    Collective(Collective),
    Fetch {
        proc: Proc,
        packed_key: Option<Bytes>,
        refresh: bool,
        timeout: Option<Duration>,
    },
    Abort {
        rank: Rank,
        status: i32,
        message: String,
    },
    /// Pairs of a key and a packed value.
    Publish {
        rank: Rank,
        pairs: Vec<(Bytes, Bytes)>,
        range: Range,
        persistence: Persistence,
    },
    Lookup {
        rank: Rank,
        lookup: Lookup,
    },
    Unpublish {
        rank: Rank,
        keys: Vec<Bytes>,
        range: Option<Range>,
    },
    Notify {
        event: EventBody,
        whole_job: bool,
    },
    Log(Vec<Report>),
    Tasks {
        local_only: bool,
    },
    Namespaces,
    TimeLeft,

    Spawn {
        rank: Rank,
        programs: Vec<Program>,
        oversubscribe: bool,
    },
    /// The second half of a spawn.
    Adopt(Spawned),
}

impl Request {
    /// The steps that must be known to serve this.
    pub(super) fn steps(&self) -> SmallVec<[StepId; 2]> {
        match self {
            Self::Collective(collective) => collective.procs.steps().collect(),
            Self::Fetch { proc: Proc { step, .. }, .. } | Self::Adopt(Spawned { step, .. }) => {
                smallvec![*step]
            }
            _ => SmallVec::new(),
        }
    }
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
    Collective {
        data: Payload,
        context_id: Option<u64>,
    },
    Data(Payload),
    Done,
    Names(Vec<Name>),
    Tasks(Vec<TaskInfo>),
    Namespaces(Vec<String>),
    TimeLeft(Duration),
    /// The new step's namespace.
    Spawned(String),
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
    /// Tell libpmix of another step, or that it has ended.
    Describe(Arc<StepCard>),
    Undescribe(Arc<StepCard>),
    /// Give an event to the local ranks.
    Raise(EventBody),
    /// Tell the local ranks that these ranks of that step have failed.
    Lost(Arc<StepCard>, RankSet),
    /// Print a rank's texts. [`Input::Served`] follows.
    Log(Ticket, Vec<Report>),
    AskTimeLeft(Ticket),
    /// Have the launcher start a step. [`Input::Spawned`] follows.
    Spawn {
        ticket: Ticket,
        rank: Rank,
        plan: SpawnPlan,
    },
    /// Send the card to the job's running steps, but for those known. [`Input::IntroductionsSent`] follows.
    Introduce {
        card: Arc<StepCard>,
        known: Vec<StepId>,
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
