//! Starts the steps that ranks spawn. It runs in srun, as the job's user, and starts another srun for
//! each. The two talk over the child's standard input, so a rank's arguments are on no command line.

use super::Slurm;
use crate::step::{slots, text::one_line};
use crate::wire::{self, SpawnPlan, Spawned};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    collections::HashMap,
    env,
    io::{self, Read, Write},
    net::Shutdown,
    os::fd::{AsFd, OwnedFd},
    os::unix::net::UnixStream,
    process::{Child, Command},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

/// Tells a child's srun that its standard input is its parent's line.
pub const SPAWNED_VARIABLE: &str = "SLURM_PMIX_SPAWNED";
/// Earlier children may have disconnected and not yet left their slots.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(5);
const START_TIME: Duration = Duration::from_secs(120);
/// srun takes its options from `SLURM_` and `SRUN_` variables too. Those with one of these words
/// describe the parent step, and must not shape the child.
const PARENT_WORDS: &[&str] = &[
    "NTASKS",
    "NPROCS",
    "NNODES",
    "NUM_NODES",
    "TASKS_PER",
    "CPUS_PER_TASK",
    "CPUS_PER_GPU",
    "TRES",
    "THREADS",
    "HINT",
    "BIND",
    "DIST",
    "ARBITRARY",
    "HOSTFILE",
    "STEP",
    "PROCID",
    "LOCALID",
    "NODEID",
    "GTIDS",
    "HET_",
    "PACK_",
    "MEM_PER",
    "OVERCOMMIT",
    "EXCLUSIVE",
    "EXACT",
    "WHOLE",
    "GPUS_PER_TASK",
    "SRUN_COMM",
    "MODE",
    "PTY",
    "MULTI",
    "BCAST",
    "RELATIVE",
    "RESV_PORTS",
];

pub struct Spawner {
    job: u32,
    slurm: Arc<dyn Slurm>,
    children: Vec<Child>,
    has_spawned: bool,
    /// Set when the parent step ends.
    orphaned: Arc<AtomicBool>,
    worst_code: Option<u8>,
}

impl Spawner {
    pub fn new(job: u32, slurm: Arc<dyn Slurm>, orphaned: Arc<AtomicBool>) -> Self {
        Self { job, slurm, children: Vec::new(), has_spawned: false, orphaned, worst_code: None }
    }

    pub fn spawn(&mut self, plan: &SpawnPlan, asked_at: Instant) -> Result<Spawned, String> {
        self.reap(false);
        let nodes = self.place(plan, asked_at + WAIT_FOR_ROOM)?;
        let (mut line, childs_end) = UnixStream::pair().map_err(|error| error.to_string())?;
        let mut child = self
            .srun(plan, &nodes)
            .and_then(|mut srun| srun.stdin(OwnedFd::from(childs_end)).spawn())
            .map_err(|error| format!("cannot run srun: {error}"))?;
        let mut answer = Vec::new();
        let mut converse = || {
            line.set_read_timeout(Some(START_TIME))?;
            line.set_write_timeout(Some(START_TIME))?;
            line.write_all(&wire::encode(plan))?;
            line.shutdown(Shutdown::Write)?;
            line.read_to_end(&mut answer)
        };
        let timed_out = converse().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        let result = wire::decode(&answer).unwrap_or_else(|_| match timed_out {
            true => Err(format!("Slurm did not start the step within {} s", START_TIME.as_secs())),
            false => Err("srun did not start the step".into()),
        });
        if result.is_ok() {
            self.has_spawned = true;
            self.children.push(child);
        } else {
            if timed_out {
                end(&child);
            }
            let _ = child.wait();
        }
        result
    }

    fn place(&self, plan: &SpawnPlan, deadline: Instant) -> Result<Vec<String>, String> {
        let allocation =
            self.slurm.allocation(self.job).ok_or("Slurm's controller did not list the job's nodes")?;
        loop {
            if self.orphaned.load(Ordering::Relaxed) {
                return Err("the step is ending".into());
            }
            let mut busy = HashMap::<String, u32>::new();
            for step in self
                .slurm
                .running_steps(self.job, true)
                .ok_or("Slurm's controller did not list the job's steps")?
            {
                step.nodes
                    .into_iter()
                    .zip(step.tasks)
                    .for_each(|(node, tasks)| *busy.entry(node).or_default() += tasks);
            }
            let programs = plan.programs.iter().map(|program| (program.count, program.hosts.as_str()));
            match slots::place(&allocation, busy, programs, plan.oversubscribe) {
                Err(slots::Unplaced::NoRoom { .. }) if self.has_spawned && Instant::now() < deadline => {
                    thread::sleep(WAIT_FOR_ROOM / 40)
                }
                Ok(nodes) if nodes.is_empty() => return Err("it asks for no task".into()),
                placed => return placed.map_err(|why| why.to_string()),
            }
        }
    }

    fn srun(&self, plan: &SpawnPlan, nodes: &[String]) -> io::Result<Command> {
        let mut srun = Command::new(env::current_exe()?);
        for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            let is_option =
                (name.starts_with("SLURM_") || name.starts_with("SRUN_")) && !name.starts_with("SLURM_PMIX_");
            if is_option && PARENT_WORDS.iter().any(|word| name.contains(word)) {
                srun.env_remove(name);
            }
        }
        let command = String::from_utf8_lossy(plan.programs.first().map_or(&[], |program| &program.command));

        srun.env(SPAWNED_VARIABLE, "1")
            .arg(format!("--mpi={}", env::var("SLURM_MPI_TYPE").unwrap_or_else(|_| "pmix".into())))
            .arg(format!("--jobid={}", self.job))
            .arg(format!("--job-name={}", one_line(command.rsplit('/').next().unwrap_or_default(), 64)))
            .arg(format!("--ntasks={}", nodes.len()))
            .arg(format!("--nodelist={}", nodes.join(",")))
            // The parent holds all its nodes' CPUs, and which of them it uses is not known here.
            .args([
                "--distribution=arbitrary",
                "--overlap",
                "--overcommit",
                "--cpus-per-task=1",
                "--input=none",
                "--quiet",
                // Variables may name the file that the parent is writing.
                "--open-mode=append",
            ])
            .args(env::var_os("SLURM_HET_SIZE").map(|_| "--het-group=0"))
            // Where nothing binds, srun complains of this option.
            .args(self.slurm.binds_tasks().then_some("--cpu-bind=none"))
            // Each task puts its own program in this one's place.
            .arg("/bin/false");
        Ok(srun)
    }

    fn reap(&mut self, wait: bool) {
        self.children.retain_mut(|child| {
            let Ok(status) = (if wait { child.wait().map(Some) } else { child.try_wait() }) else {
                return false;
            };
            let failure =
                status.filter(|status| !status.success()).map(|status| status.code().unwrap_or(1) as u8);
            self.worst_code = self.worst_code.max(failure);
            status.is_none()
        });
    }

    /// Waits for the children. Returns the worst of their exit codes, if one failed.
    pub fn finish(mut self) -> Option<u8> {
        self.reap(true);
        self.worst_code
    }
}

/// srun cancels its step on this signal.
fn end(child: &Child) {
    let _ = kill_process(Pid::from_child(child), Signal::TERM);
}

/// A spawned step's line to the srun of its parent.
pub struct ParentLine(UnixStream);

impl ParentLine {
    /// `None` unless this srun was started by a [`Spawner`].
    pub fn open() -> io::Result<Option<(Self, SpawnPlan)>> {
        if env::var_os(SPAWNED_VARIABLE).is_none() {
            return Ok(None);
        }
        let (mut line, mut plan) = (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), Vec::new());
        line.read_to_end(&mut plan)?;
        Ok(Some((Self(line), wire::decode(&plan).map_err(io::Error::other)?)))
    }

    pub fn answer(mut self, result: &Result<Spawned, String>) {
        let _ = self.0.write_all(&wire::encode(result)).and_then(|()| self.0.shutdown(Shutdown::Write));
    }
}
