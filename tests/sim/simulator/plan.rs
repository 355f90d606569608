//! What a run is made of: the job, what its ranks do, and what goes wrong.
//!
//! A plan numbers nodes and ranks across the whole job, one step after the other.

use fenceline::step::{Exit, Kind, NodeId, Peer, Proc, Rank, RankSet, StepId};
use fenceline::wire::{Persistence, Range};
use std::time::Duration;

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[derive(Clone, Debug)]
pub struct Plan {
    /// Decides the network's delays and accidents.
    pub seed: u64,
    /// Indexed by rank.
    pub node_of: Vec<NodeId>,
    /// Indexed by node. A step that an [`Op::Spawn`] names starts only then.
    pub step_of: Vec<StepId>,
    pub conf: Vec<(String, String)>,
    pub job_env: Vec<(String, String)>,
    pub switches: Vec<Vec<String>>,
    pub fence_errors_reach_all: bool,
    pub has_launcher: bool,
    pub weather: Weather,
    /// When each node's slurmstepd starts.
    pub starts: Vec<Duration>,
    /// What each node's ranks do, in step with each other. Then they wait for their calls, finalize and exit.
    pub programs: Vec<Vec<Op>>,
    pub faults: Vec<(Duration, Fault)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Weather {
    /// Each frame takes its own time up to this, so frames overtake each other.
    pub longest_delay: Duration,
    /// The chance that a frame comes twice.
    pub duplicates: f64,
    /// The chance that sending a message breaks the connection.
    pub resets: f64,
    /// The chance that a message comes with a copy in which some bytes have changed.
    pub garbles: f64,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// `PMIx_Init`, and a first commit.
    Connect,
    Pause(Duration),
    /// Commits new data, and enters.
    Fence(Fence),
    Get {
        rank: Rank,
        refresh: bool,
    },
    /// Waits for the calls that did not block.
    Wait,
    /// The node's first live rank makes this call, and those below. The value is the call's ticket.
    Publish {
        key: u32,
        range: Range,
        persistence: Persistence,
    },
    Lookup {
        key: u32,
        wait: bool,
        timeout: Option<Duration>,
    },
    Unpublish {
        key: u32,
    },
    /// The event's code is the call's ticket.
    Notify {
        whole_job: bool,
    },
    ListTasks,
    ListSteps,
    AskTimeLeft,
    Log,
    Abort(i32),
    Spawn(StepId),
}

/// Any collective.
#[derive(Clone, Debug)]
pub struct Fence {
    pub kind: Kind,
    pub ranks: RankSet,
    pub collect: bool,
    /// The size of this node's contribution.
    pub bytes: usize,
    pub blocking: bool,
    /// A call that times out is made again, with twice the time.
    pub timeout: Option<Duration>,
}

impl Fence {
    pub fn over(ranks: impl Into<RankSet>) -> Self {
        Self::of(Kind::Fence, ranks)
    }

    pub fn of(kind: Kind, ranks: impl Into<RankSet>) -> Self {
        Self { kind, ranks: ranks.into(), collect: true, bytes: 32, blocking: true, timeout: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The slurmstepd is killed, and its peers' links tell them.
    Crash(NodeId),
    /// The node stops for good, and nothing tells its peers.
    Freeze(NodeId),
    Stall(NodeId, Duration),
    /// The node runs on, but no frame gets in or out.
    Partition(NodeId, Duration),
    /// From now on nothing passes between the two hosts, not even through Slurm. With `true` each rejects the
    /// other's packets, and otherwise drops them.
    Sever(NodeId, NodeId, bool),
    LoseRank(Rank, Exit),
    /// Slurm ends the node's tasks with this signal. The controller lists the step as running.
    Cancel(NodeId, u8),
}

pub fn node_name(node: NodeId) -> String {
    format!("n{node}")
}

impl Plan {
    /// A healthy step with block placement, whose ranks connect and then do nothing.
    pub fn new(nodes: u32, ranks_each: u32) -> Self {
        Self {
            seed: 0,
            node_of: (0..nodes * ranks_each).map(|rank| NodeId(rank / ranks_each)).collect(),
            step_of: vec![StepId(0); nodes as usize],
            conf: Vec::new(),
            job_env: Vec::new(),
            switches: Vec::new(),
            fence_errors_reach_all: true,
            has_launcher: true,
            weather: Weather { longest_delay: ms(1), duplicates: 0.0, resets: 0.0, garbles: 0.0 },
            starts: vec![Duration::ZERO; nodes as usize],
            programs: vec![vec![Op::Connect]; nodes as usize],
            faults: Vec::new(),
        }
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = NodeId> + use<> {
        (0..self.programs.len() as u32).map(NodeId)
    }

    pub fn everyone(&self) -> RankSet {
        (0..self.node_of.len() as u32).into()
    }

    pub fn steps(&self) -> impl Iterator<Item = StepId> + use<> {
        (0..=self.step_of[self.step_of.len() - 1].0).map(StepId)
    }

    pub fn nodes_of(&self, step: StepId) -> impl Iterator<Item = NodeId> + use<> {
        let start = |step| self.step_of.partition_point(|other| other.0 < step) as u32;
        (start(step.0)..start(step.0.saturating_add(1))).map(NodeId)
    }

    pub fn ranks_of(&self, step: StepId) -> std::ops::Range<u32> {
        let start = |step| self.node_of.partition_point(|node| self.step_of[node.index()].0 < step) as u32;
        start(step.0)..start(step.0.saturating_add(1))
    }

    pub fn ranks_on(&self, node: NodeId) -> impl Iterator<Item = Rank> {
        (0..).map(Rank).zip(&self.node_of).filter(move |(_, host)| **host == node).map(|(rank, _)| rank)
    }

    pub fn peer(&self, node: NodeId) -> Peer {
        let step = self.step_of[node.index()];
        Peer { step, node: NodeId(node.0 - self.nodes_of(step).next().unwrap().0) }
    }

    pub fn node(&self, peer: Peer) -> Option<NodeId> {
        self.nodes_of(peer.step).nth(peer.node.index())
    }

    /// A rank that does not exist counts as the first step's.
    pub fn proc(&self, rank: Rank) -> Proc {
        let step = self.node_of.get(rank.index()).map_or(StepId(0), |node| self.step_of[node.index()]);
        Proc { step, rank: Rank(rank.0 - self.ranks_of(step).start) }
    }

    pub fn rank(&self, proc: Proc) -> Rank {
        Rank(self.ranks_of(proc.step).start.saturating_add(proc.rank.0))
    }

    pub fn recovers(&self) -> bool {
        self.job_env.iter().any(|(name, value)| name == "SLURM_PMIX_RECOVER" && value != "false")
    }

    /// The nodes that hold any of `ranks`, in order.
    pub fn hosts(&self, ranks: &RankSet) -> Vec<NodeId> {
        let mut hosts: Vec<_> =
            ranks.iter().filter_map(|rank| self.node_of.get(rank.index()).copied()).collect();
        hosts.sort_unstable();
        hosts.dedup();
        hosts
    }

    pub fn set_for_site(&mut self, key: &str, value: impl ToString) {
        self.conf.push((key.into(), value.to_string()));
    }

    pub fn set_for_job(&mut self, variable: &str, value: impl ToString) {
        self.job_env.push((variable.into(), value.to_string()));
    }

    /// Adds the fence to the program of each node that has a member.
    pub fn fence(&mut self, fence: Fence) {
        for node in self.hosts(&fence.ranks) {
            self.programs[node.index()].push(Op::Fence(fence.clone()));
        }
    }
}
