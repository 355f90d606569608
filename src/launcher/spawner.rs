//! Starts the steps that ranks spawn. It runs in srun, as the job's user, and starts another srun for
//! each. The two talk over the child's standard input, so a rank's arguments are on no command line.

use super::spawn_options::{self, StepOptions};
use super::{placement, printer::Printer};
use crate::durations::{SPAWN_ROOM_POLL_INTERVAL, SPAWN_ROOM_WAIT, SPAWN_START_TIMEOUT};
use crate::slurm::Slurm;
use crate::step::text::one_line;
use crate::wire::{self, Report, SpawnPlan, Spawned};
use fenceline_common::spawn::PREFIX_VARIABLE;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::{
    collections::HashMap,
    env,
    fs::File,
    io::{self, Read, Write},
    net::Shutdown,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    os::unix::net::UnixStream,
    process::{Child, Command},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Instant,
};

/// Tells a child's srun that its standard input is a socket to its parent's srun.
pub const SPAWNED_VARIABLE: &str = "SLURM_PMIX_SPAWNED";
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
    /// Only then is it worth waiting for slots to come free.
    has_spawned: bool,
    parent_has_ended: Arc<AtomicBool>,
    worst_code: Option<u8>,
    printer: Printer,
}

impl Spawner {
    pub fn new(job: u32, slurm: Arc<dyn Slurm>, parent_has_ended: Arc<AtomicBool>) -> Self {
        Self {
            job,
            slurm,
            children: Vec::new(),
            has_spawned: false,
            parent_has_ended,
            worst_code: None,
            printer: Printer::default(),
        }
    }

    /// Blocks until the new step's tasks have found their programs.
    pub fn spawn(&mut self, plan: &SpawnPlan, asked_at: Instant) -> io::Result<Spawned> {
        self.reap(false);
        placement::check_size(plan.programs.iter().map(|program| program.count)).map_err(io::Error::other)?;
        let childs_plan = spawn_options::behind_prefixes(plan).map_err(io::Error::other)?;
        let options = StepOptions::of(plan, |name| env::var(name).ok(), self.slurm.binds_tasks());
        for complaint in &options.complaints {
            self.printer.print(&Report::once(complaint));
        }
        let nodes = self.place(plan, asked_at + SPAWN_ROOM_WAIT).map_err(io::Error::other)?;
        let (socket, childs_end) = UnixStream::pair()?;
        let mut child = self
            .start_srun(plan, &options, &nodes, childs_end)
            .map_err(|error| io::Error::other(format!("cannot run srun: {error}")))?;
        let mut answer = Vec::new();
        let timed_out = send_plan(&socket, &childs_plan, &mut answer)
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        let reason = match wire::decode(&answer) {
            Ok(Ok(spawned)) => {
                self.has_spawned = true;
                self.children.push(child);
                return Ok(spawned);
            }
            Ok(Err(reason)) => reason,
            Err(_) if timed_out => {
                format!("Slurm did not start the step within {} s", SPAWN_START_TIMEOUT.as_secs())
            }
            Err(_) => "srun did not start the step".into(),
        };
        if timed_out {
            // srun cancels its step on this signal.
            let _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
        }
        let _ = child.wait();
        Err(io::Error::other(reason))
    }

    /// Returns the node of each new task, or the reason for the user.
    fn place(&self, plan: &SpawnPlan, deadline: Instant) -> Result<Vec<String>, String> {
        let allocation =
            self.slurm.allocation(self.job).ok_or("Slurm's controller did not list the job's nodes")?;
        loop {
            if self.parent_has_ended.load(Ordering::Relaxed) {
                return Err("the step is ending".into());
            }
            let steps = self
                .slurm
                .running_steps(self.job, true)
                .ok_or("Slurm's controller did not list the job's steps")?;
            let mut busy = HashMap::<String, u32>::new();
            for (node, tasks) in steps.into_iter().flat_map(|step| step.nodes.into_iter().zip(step.tasks)) {
                *busy.entry(node).or_default() += tasks;
            }
            let programs = plan.programs.iter().map(|program| (program.count, program.hosts.as_str()));
            match placement::place(&allocation, busy, programs, plan.oversubscribe) {
                Err(placement::Unplaced::NoRoom { .. }) if self.has_spawned && Instant::now() < deadline => {
                    thread::sleep(SPAWN_ROOM_POLL_INTERVAL)
                }
                Ok(nodes) if nodes.is_empty() => return Err("it asks for no task".into()),
                placed => return placed.map_err(|why| why.to_string()),
            }
        }
    }

    fn start_srun(
        &self,
        plan: &SpawnPlan,
        options: &StepOptions,
        nodes: &[String],
        channel: UnixStream,
    ) -> io::Result<Child> {
        // The list has a name for each task, which soon passes Linux's 128 KiB for an argument or a variable. So it
        // goes in a file that the child inherits.
        let mut host_file = File::from(memfd_create("fenceline-hosts", MFdFlags::empty())?);
        host_file.write_all(host_file_text(nodes).as_bytes())?;

        let mut srun = Command::new(env::current_exe()?);
        for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            let is_option =
                (name.starts_with("SLURM_") || name.starts_with("SRUN_")) && !name.starts_with("SLURM_PMIX_");
            if is_option && PARENT_WORDS.iter().any(|word| name.contains(word)) {
                srun.env_remove(name);
            }
        }
        if options.label.is_some() {
            srun.env_remove("SLURM_LABELIO");
        }
        let command = String::from_utf8_lossy(plan.programs.first().map_or(&[], |program| &program.command));

        srun.env(SPAWNED_VARIABLE, "1")
            .envs(options.prefix.as_ref().map(|prefix| (PREFIX_VARIABLE, prefix)))
            // The site may have given the name `pmix` back to Slurm's own plugin since the parent started.
            .arg("--mpi=pmix_rs")
            .arg(format!("--jobid={}", self.job))
            .arg(format!("--job-name={}", one_line(command.rsplit('/').next().unwrap_or_default(), 64)))
            .arg(format!("--ntasks={}", nodes.len()))
            .arg(format!("--nodelist=/proc/self/fd/{}", host_file.as_raw_fd()))
            // The parent holds all its nodes' CPUs, and which of them it uses is not known here.
            .args([
                "--distribution=arbitrary",
                "--overlap",
                "--overcommit",
                "--cpus-per-task=1",
                "--input=none",
                "--quiet",
                // An inherited variable may name the output file that the parent is writing.
                "--open-mode=append",
            ])
            .args(env::var_os("SLURM_HET_SIZE").map(|_| "--het-group=0"))
            .args(options.cpu_bind.map(|binding| format!("--cpu-bind={binding}")))
            .args((options.label == Some(true)).then_some("--label"))
            // Each forked task replaces this with its own program, from the plan.
            .arg("/bin/false")
            .stdin(OwnedFd::from(channel))
            .spawn()
    }

    /// Notes the exit codes of the children that have ended, or with `wait` of all.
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
    pub fn wait_for_children(&mut self) -> Option<u8> {
        self.reap(true);
        self.worst_code
    }
}

/// srun folds the names into a buffer that is only as long as the file's lines, and fails if they outgrow it, as
/// a thousand names without a final number do. The commas, which it skips, make room for separators and brackets.
fn host_file_text(nodes: &[String]) -> String {
    nodes.iter().flat_map(|node| [node, ",,\n"]).collect()
}

/// Gives the child's srun its plan, and reads its answer.
fn send_plan(mut socket: &UnixStream, plan: &SpawnPlan, answer: &mut Vec<u8>) -> io::Result<usize> {
    socket.set_read_timeout(Some(SPAWN_START_TIMEOUT))?;
    socket.set_write_timeout(Some(SPAWN_START_TIMEOUT))?;
    socket.write_all(&wire::encode(plan))?;
    socket.shutdown(Shutdown::Write)?;
    socket.read_to_end(answer)
}

/// The socket from a spawned step's srun to its parent's.
pub struct ParentChannel(UnixStream);

impl ParentChannel {
    /// `None` unless this srun was started by a [`Spawner`].
    pub fn open() -> io::Result<Option<(Self, SpawnPlan)>> {
        if env::var_os(SPAWNED_VARIABLE).is_none() {
            return Ok(None);
        }
        let (mut socket, mut plan) =
            (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), Vec::new());
        socket.read_to_end(&mut plan)?;
        Ok(Some((Self(socket), wire::decode(&plan).map_err(io::Error::other)?)))
    }

    pub fn answer(mut self, result: &Result<Spawned, String>) {
        let _ = self.0.write_all(&wire::encode(result)).and_then(|()| self.0.shutdown(Shutdown::Write));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::hostlist;

    #[test]
    fn the_host_files_lines_are_as_long_as_the_folded_list() {
        for names in [&["alpha", "alpha"][..], &["r1n1", "r2n1"], &["a1", "a1", "b1", "b1"]] {
            let nodes: Vec<_> = names.repeat(1000).into_iter().map(String::from).collect();
            let room: usize = host_file_text(&nodes).lines().map(str::len).sum();
            assert!(room >= hostlist::fold(nodes.iter().map(String::as_str)).len(), "{names:?}");
        }
    }
}
