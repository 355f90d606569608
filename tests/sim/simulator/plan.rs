//! What a run is made of: the step, what its ranks do, and what goes wrong.

use fenceline::step::{Exit, NodeId, Rank, RankSet};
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
}

#[derive(Clone, Debug)]
pub struct Fence {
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
        Self { ranks: ranks.into(), collect: true, bytes: 32, blocking: true, timeout: None }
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
    LoseRank(Rank, Exit),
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
            conf: Vec::new(),
            job_env: Vec::new(),
            switches: Vec::new(),
            fence_errors_reach_all: true,
            has_launcher: true,
            weather: Weather { longest_delay: ms(1), duplicates: 0.0, resets: 0.0 },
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
