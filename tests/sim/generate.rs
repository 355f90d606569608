//! Makes a plan from a seed. Its programs are correct, so only its faults can make a run fail.

use crate::rules::culprits;
use crate::simulator::{Fault, Fence, Op, Plan, Weather, ms, node_name, secs};
use fenceline::step::{Exit, Kind, NodeId, Rank, RankSet, StepId};
use fenceline::wire::{Persistence, Range};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom, seq::SliceRandom};
use std::time::Duration;

/// Longer than any timer, so that a step which ends with this pause has nothing left to hold.
pub const SETTLING_TIME: Duration = secs(1000);

/// From here on, each node has a name of its own, which it never withdraws.
const HOME_KEYS: u32 = 100;

pub fn plan(seed: u64) -> Plan {
    let mut dice = Dice(SmallRng::seed_from_u64(seed));
    let most = dice.pick(&[3, 3, 6, 6, 6, 12, 12, 40]);
    let nodes = dice.0.random_range(1..=most);
    match seed % 4 {
        0 | 1 => dice.plan(seed, nodes),
        2 => dice.plan_with_services(seed, nodes.min(12), 1),
        _ => dice.plan_with_services(seed, nodes.min(12) + 2, 2 + seed as u32 / 4 % 2),
    }
}

pub fn plan_with_nodes(seed: u64, nodes: u32) -> Plan {
    Dice(SmallRng::seed_from_u64(seed)).plan(seed, nodes)
}

struct Dice(SmallRng);

impl Dice {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    fn chance(&mut self, chance: f64) -> bool {
        self.0.random_bool(chance)
    }

    /// Short times are as likely as long ones, by order of magnitude.
    fn time(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(1e-4_f64.powf(self.0.random()))
    }

    fn node(&mut self, plan: &Plan) -> NodeId {
        NodeId(self.0.random_range(0..plan.nodes().len() as u32))
    }

    fn rank(&mut self, plan: &Plan) -> Rank {
        Rank(self.0.random_range(0..plan.node_of.len() as u32))
    }

    fn plan(mut self, seed: u64, nodes: u32) -> Plan {
        let mut plan = Plan { seed, ..Plan::new(nodes, 1) };
        self.shape(&mut plan);
        self.programs(&mut plan);
        self.mishaps(&mut plan);
        if self.chance(0.4) {
            self.losses(&mut plan);
        }
        plan
    }

    fn plan_with_services(mut self, seed: u64, nodes: u32, steps: u32) -> Plan {
        let mut plan = Plan { seed, ..Plan::new(nodes, 1) };
        plan.step_of = (0..nodes).map(|node| StepId(node * steps / nodes)).collect();
        self.shape(&mut plan);
        plan.node_of.sort_by_key(|node| plan.step_of[node.index()]);
        plan.fence_errors_reach_all = true;
        self.mishaps(&mut plan);
        if self.chance(0.4) {
            self.losses(&mut plan);
        }
        if steps > 1 {
            // A rank learns of another step only once that runs.
            plan.starts.fill(Duration::ZERO);
            plan.fence(Fence::of(Kind::Connect, plan.everyone()));
        }
        let culprits = culprits(&plan);
        let sound: Vec<_> = plan.nodes().filter(|node| !culprits.contains(node)).collect();
        for node in plan.nodes() {
            let home =
                Op::Publish { key: HOME_KEYS + node.0, range: Range::Job, persistence: Persistence::Step };
            plan.programs[node.index()].push(home);
        }
        for turn in 0..self.0.random_range(1..4) {
            self.groups(&mut plan, turn);
            for node in plan.nodes() {
                while self.chance(0.7) {
                    let op = self.service_call(&plan, node, &sound);
                    plan.programs[node.index()].push(op);
                }
            }
        }
        if steps > 1 {
            plan.fence(Fence::of(Kind::Disconnect, plan.everyone()));
        }
        for step in plan.steps().filter(|_| plan.recovers()).collect::<Vec<_>>() {
            let survives = |rank: &Rank| sound.contains(&plan.node_of[rank.index()]);
            let survivors: RankSet = plan.ranks_of(step).map(Rank).filter(survives).collect();
            for kind in [Kind::Fence, Kind::Construct("rest".into()), Kind::Destruct("rest".into())] {
                plan.fence(Fence::of(kind, survivors.clone()));
            }
        }
        if self.chance(0.5) {
            plan.programs.iter_mut().for_each(|program| program.push(Op::Pause(SETTLING_TIME)));
        }
        plan
    }

    /// Overlapping groups, which each node enters at once and in an order of its own.
    fn groups(&mut self, plan: &mut Plan, turn: u32) {
        let mut groups = Vec::new();
        for number in 0..self.0.random_range(0..4) {
            let count = self.0.random_range(1..=plan.node_of.len());
            groups.push((
                format!("g{turn}.{number}"),
                (0..count).map(|_| self.rank(plan)).collect::<RankSet>(),
            ));
        }
        for node in plan.nodes() {
            for kind in [Kind::Construct, Kind::Destruct] {
                groups.shuffle(&mut self.0);
                for (name, ranks) in &groups {
                    if plan.hosts(ranks).contains(&node) {
                        let fence =
                            Fence { blocking: false, ..Fence::of(kind(name[..].into()), ranks.clone()) };
                        plan.programs[node.index()].push(Op::Fence(fence));
                    }
                }
                plan.programs[node.index()].push(Op::Wait);
            }
        }
    }

    fn service_call(&mut self, plan: &Plan, node: NodeId, sound: &[NodeId]) -> Op {
        let key = self.0.random_range(0..3);
        let mates: Vec<_> =
            plan.nodes_of(plan.step_of[node.index()]).filter(|mate| sound.contains(mate)).collect();
        match self.0.random_range(0..12) {
            0..3 => Op::Publish {
                key,
                range: self.pick(&[Range::Process, Range::Node, Range::Step, Range::Job, Range::Job]),
                persistence: self.pick(&[Persistence::FirstRead, Persistence::Process, Persistence::Step]),
            },
            3 | 4 => Op::Lookup { key, wait: false, timeout: None },
            5 => Op::Lookup { key, wait: true, timeout: Some(self.time(secs(3))) },
            6 if !mates.is_empty() => {
                Op::Lookup { key: HOME_KEYS + self.pick(&mates).0, wait: true, timeout: None }
            }
            7 => Op::Unpublish { key },
            8 => Op::Notify { whole_job: self.chance(0.5) },
            9 => self.pick(&[Op::ListTasks, Op::ListTasks, Op::ListSteps, Op::AskTimeLeft, Op::Log]),
            10 => Op::Get { rank: self.rank(plan), refresh: false },
            _ => Op::Pause(self.time(secs(3))),
        }
    }

    fn shape(&mut self, plan: &mut Plan) {
        for _ in 0..self.pick(&[0, 0, 1, 3]) * plan.nodes().len() {
            let node = self.node(plan);
            plan.node_of.push(node);
        }
        if self.chance(0.5) {
            plan.node_of.shuffle(&mut self.0);
        }
        plan.set_for_job("SLURM_PMIX_FENCE", self.pick(&["mixed", "tree", "ring", "bruck"]));
        plan.set_for_job("SLURM_PMIX_TREE_WIDTH", self.pick(&[2, 2, 3, 16]));
        let mut names: Vec<_> = plan.nodes().map(node_name).collect();
        if self.chance(0.3) {
            names.shuffle(&mut self.0);
            plan.switches = names[1..].chunks(self.0.random_range(1..=8)).map(<[_]>::to_vec).collect();
        }
        if self.chance(0.3) {
            names.shuffle(&mut self.0);
            plan.set_for_job(
                "SLURM_PMIX_RING_ORDER",
                names[..self.0.random_range(1..=names.len())].join(","),
            );
        }
        plan.fence_errors_reach_all = self.chance(0.5);
        plan.has_launcher = self.chance(0.8);
    }

    fn programs(&mut self, plan: &mut Plan) {
        let nodes = plan.nodes().len();
        let mut sets = vec![plan.everyone()];
        for _ in 0..self.pick(&[0, 1, 3]) {
            let count = self.0.random_range(1..=plan.node_of.len());
            sets.push((0..count).map(|_| self.rank(plan)).collect::<RankSet>());
        }
        sets.sort();
        sets.dedup();
        // Calls that time out change places with later ones, so all calls on a set collect or none does.
        let sets: Vec<_> = sets.into_iter().map(|ranks| (ranks, self.chance(0.7))).collect();
        // Where libpmix cannot deliver a timeout, it ends the step; a story shows that.
        let may_time_out = plan.fence_errors_reach_all || plan.node_of.len() == nodes;
        let impatience = if may_time_out { self.pick(&[0.0, 0.0, 0.2, 0.8]) } else { 0.0 };
        let (dawdling, getting) = (self.pick(&[0.0, 0.1, 0.5]), self.pick(&[0.0, 0.2, 0.7]));
        let queueing = self.pick(&[0.0, 0.3, 0.9]);
        let largest = if nodes <= 6 && self.chance(0.03) { 600_000 } else { self.pick(&[8, 100]) };
        let popular = self.rank(plan);
        for _ in 0..self.0.random_range(1..=if nodes > 100 { 2 } else { 7 }) {
            let (ranks, collect) = self.pick(&sets);
            for node in plan.hosts(&ranks) {
                let mut ops = Vec::new();
                if self.chance(dawdling) {
                    ops.push(Op::Pause(self.time(secs(5))));
                }
                ops.push(Op::Fence(Fence {
                    kind: Kind::Fence,
                    ranks: ranks.clone(),
                    collect,
                    bytes: if collect && self.chance(0.9) { self.0.random_range(1..=largest) } else { 0 },
                    blocking: !self.chance(queueing),
                    timeout: self.chance(impatience).then(|| ms(1) + self.time(secs(2))),
                }));
                while self.chance(getting) {
                    let rank = if self.chance(0.7) { popular } else { self.rank(plan) };
                    ops.push(Op::Get { rank, refresh: self.chance(0.1) });
                }
                plan.programs[node.index()].extend(ops);
            }
        }
        if self.chance(0.5) {
            let node = self.node(plan);
            plan.programs[node.index()].push(Op::Pause(SETTLING_TIME));
        }
    }

    /// What a job must survive in silence. Together these stay below the stall report's time.
    fn mishaps(&mut self, plan: &mut Plan) {
        plan.weather = Weather {
            longest_delay: self.pick(&[ms(0), ms(1), ms(5), ms(30)]),
            duplicates: self.pick(&[0.0, 0.1]),
            resets: self.pick(&[0.0, 0.0, 0.02, 0.2]),
            garbles: 0.0,
        };
        for _ in 0..self.pick(&[0, 0, 1, 2]) {
            let (node, at, time) = (self.node(plan), self.time(secs(5)), self.time(secs(10)));
            match self.0.random_range(0..4) {
                0 => plan.starts[node.index()] = time,
                1 => plan.programs[node.index()].insert(0, Op::Pause(time)),
                2 => plan.faults.push((at, Fault::Stall(node, time))),
                _ => plan.faults.push((at, Fault::Partition(node, time))),
            }
        }
    }

    fn losses(&mut self, plan: &mut Plan) {
        plan.set_for_job("SLURM_PMIX_RECOVER", self.chance(0.5));
        let ends = if self.chance(0.9) { self.pick(&["auto", "yes"]) } else { "no" };
        plan.set_for_job("SLURM_PMIX_END_ON_LOST_RANK", ends);
        for _ in 0..self.pick(&[1, 1, 2]) {
            let (node, at) = (self.node(plan), self.time(secs(5)));
            let exit = self.pick(&[Exit::Code(0), Exit::Code(3), Exit::Signal(9), Exit::Signal(11)]);
            match self.0.random_range(0..8) {
                0..3 => plan.faults.push((at, Fault::Crash(node))),
                3..6 => plan.faults.push((at, Fault::LoseRank(self.rank(plan), exit))),
                6 => plan.faults.push((at, Fault::Freeze(node))),
                _ => plan.starts[node.index()] = secs(45),
            }
        }
    }
}
