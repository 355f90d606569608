//! Takes a sample of all the node's ranks, and disturbs them as little as it can.
//!
//! A sleeping rank is first read as it lies, since a stop restarts its system call, and a rank in disk wait cannot be
//! stopped at all. The kernel then gives only two registers, which are not always enough.

use super::elf::Files;
use super::symbols::Symbols;
use super::tracee::{self, Tracee};
use super::unwind::{Trace, unwind};
use crate::durations::STOP_TIME;
use crate::process::{self, Stat};
use crate::stacks::not_sampled;
use fenceline_common::inspection::Tasks;
use fenceline_common::stacks::{Stack, Stacks};
use fenceline_common::step::Rank;
use nix::unistd::Pid;
use std::{thread, time::Instant};

struct Sample {
    rank: Rank,
    pid: Pid,
    stat: Stat,
    tracee: Option<Result<Tracee, String>>,
    trace: Option<Trace>,
}

/// After the deadline no more debug information is read.
pub fn sample_here(tasks: &Tasks, deadline: Instant) -> Stacks {
    // Running ranks are stopped first, which gives this process their CPUs.
    let begin = |&(rank, task): &(Rank, i32)| {
        let pid = process::of_rank(task);
        let stat = Stat::of(pid);
        Sample { rank, pid, stat, tracee: stat.is_running().then(|| Tracee::stop(pid)), trace: None }
    };
    let mut samples = Vec::from_iter(tasks.iter().map(begin));
    let running = samples.iter().filter(|sample| sample.stat.is_running()).count();
    let mut files = Files::default();
    for sample in samples.iter_mut().filter(|sample| sample.tracee.is_none()) {
        sample.trace =
            tracee::registers_in_sleep(sample.pid).and_then(|at| unwind(sample.pid, at, &mut files));
        if !sample.trace.as_ref().is_some_and(|trace| trace.is_whole) {
            sample.tracee = Some(Tracee::stop(sample.pid));
        }
    }
    let stop_by = deadline.min(Instant::now() + STOP_TIME);
    for sample in &mut samples {
        if let Some(Ok(tracee)) = &mut sample.tracee
            && let Some(registers) = tracee.registers(stop_by)
        {
            sample.trace = unwind(sample.pid, registers, &mut files).or(sample.trace.take());
        }
    }
    // Where the ranks would leave this process next to no CPU, they stay stopped while names are looked up.
    if thread::available_parallelism().is_ok_and(|cpus| running <= 2 * cpus.get()) {
        for sample in &mut samples {
            sample.tracee.take_if(|tracee| tracee.is_ok());
        }
    }
    let mut symbols = Symbols::new(deadline);
    let mut finish = |sample: &Sample| match (&sample.trace, &sample.tracee) {
        (Some(trace), _) => Stack {
            frames: symbols.frames(&trace.addresses),
            note: (!sample.stat.is_usual()).then(|| sample.stat.state().into()),
        },
        (None, Some(Err(reason))) => not_sampled(reason, sample.stat),
        (None, _) => not_sampled("it did not stop in time", sample.stat),
    };
    Vec::from_iter(samples.iter().map(|sample| (finish(sample), [sample.rank].into_iter().collect()))).into()
}
