//! Samples the main thread of each rank. That is done by a child of the server, so that a crash over a damaged file,
//! or a hang on a file system, costs only the sample. Yama lets a task's named tracer pass its right to children.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[path = "."]
mod supported {
    mod elf;
    pub mod sampler;
    mod symbols;
    mod tracee;
    mod unwind;
}

use crate::process::{self, Stat};
use fenceline_common::frame::{decode, encode};
use fenceline_common::inspection::Tasks;
use fenceline_common::stacks::{Stack, Stacks};
use nix::sys::{prctl, signal::Signal};
use std::{
    fs,
    io::{self, ErrorKind, Read, Write},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Command,
    sync::Mutex,
    time::{Duration, Instant},
};

/// A process has one tracer at a time.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Every task is in the result, if need be with the reason for which it has no stack.
pub fn sample(tasks: &Tasks, time: Duration) -> Stacks {
    let deadline = Instant::now() + time;
    let _turn = ONE_AT_A_TIME.lock();
    run_child(tasks, deadline.saturating_duration_since(Instant::now())).unwrap_or_else(|error| {
        let reason = match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::InvalidInput => "the time ran out".into(),
            _ => format!("the sampler failed: {error}"),
        };
        let unsampled = |&(rank, task)| {
            (not_sampled(&reason, Stat::of(process::of_rank(task))), [rank].into_iter().collect())
        };
        Vec::from_iter(tasks.iter().map(unsampled)).into()
    })
}

fn not_sampled(reason: &str, stat: Stat) -> Stack {
    Stack::not_sampled(format!("{reason}; {}", stat.state()))
}

fn run_child(tasks: &Tasks, time: Duration) -> io::Result<Stacks> {
    let (mut socket, its_end) = UnixStream::pair()?;
    socket.set_read_timeout(Some(time))?;
    let its_end = OwnedFd::from(its_end);
    let mut child =
        Command::new("/proc/self/exe").arg("stacks").stdin(its_end.try_clone()?).stdout(its_end).spawn()?;
    let mut answer = Vec::new();
    let outcome = socket
        .write_all(&encode(&(tasks, time * 3 / 4)))
        .and_then(|()| socket.shutdown(Shutdown::Write))
        .and_then(|()| socket.read_to_end(&mut answer));
    // The kernel lets the ranks go on when their tracer ends. One that is stuck in a file system is not waited for.
    let _ = child.kill();
    let _ = std::thread::Builder::new().spawn(move || child.wait());
    outcome?;
    decode(&answer).map_err(|_| io::Error::other("it crashed, or was killed"))
}

/// The child's part.
pub fn serve_request() -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // Debug information takes memory, and the kernel must rather kill this process than a rank.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    let mut request = Vec::new();
    io::stdin().read_to_end(&mut request)?;
    let (tasks, time): (Tasks, Duration) = decode(&request).map_err(io::Error::other)?;
    io::stdout().write_all(&encode(&sample_here(&tasks, Instant::now() + time)))?;
    io::stdout().flush()
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use supported::sampler::sample_here;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn sample_here(tasks: &Tasks, _: Instant) -> Stacks {
    let ranks = tasks.iter().map(|&(rank, _)| rank).collect();
    vec![(Stack::not_sampled("there is no unwinder for this processor"), ranks)].into()
}
