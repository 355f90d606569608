//! Answers slurmstepd's questions about the ranks' processes. What takes time gets a thread of its own.

use crate::channel::send;
use crate::durations::{CPU_SAMPLE_TIME, POLLING_SAMPLE_TIME};
use crate::process::{self, Stat};
use crate::stacks;
use fenceline_common::channel::Notice;
use fenceline_common::inspection::{Inspection, RankDetail, Tasks, Waits};
use fenceline_common::step::Rank;
use nix::unistd::{Pid, SysconfVar, sysconf};
use std::{collections::BTreeMap, thread, time::Duration, time::Instant};

const SLEEPS_OF_POLLING: u64 = 5;

/// The age of each rank's unanswered call.
pub type Calls = BTreeMap<Rank, Duration>;

/// `is_certain`: one of the calls is PMI's, which the server has read itself.
pub fn waits(calls: Calls, is_certain: bool, tasks: &Tasks) -> Waits {
    let waiting = tasks.iter().filter(|(rank, _)| calls.contains_key(rank));
    let is_confirmed =
        is_certain || any_waits(&Vec::from_iter(waiting.map(|&(_, task)| process::of_rank(task))));
    Waits { ranks: calls.into_iter().collect(), is_confirmed }
}

/// A blocking call of libpmix sleeps on a futex. Open MPI polls, with a short sleep between two looks.
fn any_waits(processes: &[Pid]) -> bool {
    if processes.iter().any(|&process| process::sleeps_in(process, &["futex"])) {
        return true;
    }
    let sleeps = |&process: &Pid| process::number(process, "voluntary_ctxt_switches:").unwrap_or(0);
    let before = Vec::from_iter(processes.iter().map(sleeps));
    if !before.is_empty() {
        thread::sleep(POLLING_SAMPLE_TIME);
    }
    processes.iter().zip(before).any(|(process, before)| sleeps(process) >= before + SLEEPS_OF_POLLING)
}

pub fn start(id: u64, tasks: Tasks, stacks: Option<Duration>, calls: Calls) {
    let work = move || {
        let found = match stacks {
            Some(time) => Inspection { stacks: stacks::sample(&tasks, time), ..Inspection::default() },
            None => Inspection { ranks: details(&tasks, &calls), ..Inspection::default() },
        };
        send(Notice::Inspected(id, found));
    };
    if let Err(error) = thread::Builder::new().name("inspect".into()).spawn(work) {
        eprintln!("cannot look at the ranks: {error}");
        send(Notice::Inspected(id, Inspection::default()));
    }
}

fn details(tasks: &Tasks, calls: &Calls) -> Vec<RankDetail> {
    let ticks_a_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100) as f64;
    let first_look = |&(rank, task): &(Rank, i32)| {
        let pid = process::of_rank(task);
        (rank, pid, Stat::of(pid), Instant::now())
    };
    let before = Vec::from_iter(tasks.iter().map(first_look));
    thread::sleep(CPU_SAMPLE_TIME);
    let detail = |(rank, pid, earlier, since): (_, _, Stat, Instant)| {
        let stat = Stat::of(pid);
        let used = stat.ticks.saturating_sub(earlier.ticks) as f64 / ticks_a_second;
        RankDetail {
            rank,
            pid: pid.as_raw(),
            kernel_state: stat.state().into(),
            cpu_percent: (100.0 * used / since.elapsed().as_secs_f64()).round() as u32,
            waited: calls.get(&rank).copied(),
        }
    };
    before.into_iter().map(detail).collect()
}

pub fn signal(tasks: &Tasks, signal: i32) {
    for &(_, task) in tasks {
        // SAFETY: the call takes only numbers. nix's form of it lacks the real-time signals.
        unsafe { libc::kill(process::of_rank(task).as_raw(), signal) };
    }
}
