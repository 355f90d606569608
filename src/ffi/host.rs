//! Slurm's services and its log, through the glue's table.

use super::{abi, convert};
use crate::slurm::{ForwardError, RunningStep, Slurm, TaskRecord};
use crate::step::{Exit, Rank, StepId, hostlist, text::one_line};
use crate::stepd::trace;
use crate::threads::guarded;
use std::{
    ffi::{CStr, CString, c_char, c_void},
    io,
    net::IpAddr,
    os::fd::{FromRawFd, OwnedFd},
    time::Duration,
};

const LONGEST_LOG_LINE: usize = 4000;

/// Runs the body of a C entry point. An error or a panic goes to Slurm's log, and gives `None`.
pub fn entry<T>(body: impl FnOnce() -> io::Result<T>) -> Option<T> {
    match guarded(body) {
        Ok(value) => Some(value),
        Err(error) => {
            log::error!("{error}");
            None
        }
    }
}

/// The Slurm process that has loaded the library.
#[derive(Clone, Copy)]
pub struct Host(abi::fenceline_host);

impl Host {
    /// Copies the table, and sends the `log` crate's records and panics to Slurm's log from now on.
    ///
    /// # Safety
    /// `host` is as the header describes.
    pub unsafe fn adopt(host: *const abi::fenceline_host) -> Self {
        // SAFETY: by the caller's promise.
        let host = Self(unsafe { convert::sized(host) });
        if log::set_boxed_logger(Box::new(host)).is_ok() {
            log::set_max_level(log::LevelFilter::Info);
            std::panic::set_hook(Box::new(|panic| log::info!("{panic}")));
        }
        host
    }

    /// The job's mount namespace, if slurmstepd is outside it and the glue can tell.
    pub fn job_mounts(&self) -> Option<OwnedFd> {
        // SAFETY: the function has no conditions, and leaves the descriptor to us.
        unsafe {
            Some(self.0.open_job_mounts?())
                .filter(|&descriptor| descriptor >= 0)
                .map(|open| OwnedFd::from_raw_fd(open))
        }
    }

    /// In a forked task, replaces the program that Slurm is about to execute. The memory is left to the `exec`.
    /// Returns false if the glue is too old to do this.
    pub fn set_command(&self, rank: Rank, argv: Vec<CString>) -> bool {
        let Some(set_command) = self.0.set_command else { return false };
        let argv =
            argv.into_iter().map(CString::into_raw).chain([std::ptr::null_mut()]).collect::<Vec<_>>().leak();
        // SAFETY: the list ends with a null, and is never freed.
        unsafe { set_command(rank.0, argv.as_mut_ptr()) };
        true
    }
}

impl log::Log for Host {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let text = record.args().to_string();
        let line = if record.level() >= log::Level::Debug {
            trace::record(&text, record.target() == "loss")
        } else {
            Some((record.level(), text))
        };
        let (Some(log), Some((level, line))) = (self.0.log, line) else { return };
        let level = match level {
            log::Level::Error | log::Level::Warn => abi::FENCELINE_LOG_ERROR,
            log::Level::Info => abi::FENCELINE_LOG_INFO,
            log::Level::Debug | log::Level::Trace => abi::FENCELINE_LOG_DEBUG,
        };
        let line = CString::new(one_line(&line, LONGEST_LOG_LINE)).unwrap_or_default();
        // SAFETY: the function only borrows the line.
        unsafe { log(level, line.as_ptr()) };
    }

    fn flush(&self) {}
}

impl Slurm for Host {
    fn address(&self, node: &str) -> Option<IpAddr> {
        let (node, mut text) = (CString::new(node).ok()?, [0u8; 64]);
        // SAFETY: the function writes at most the given capacity.
        if !unsafe { self.0.node_address?(node.as_ptr(), text.as_mut_ptr().cast(), text.len()) } {
            return None;
        }
        CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.parse().ok()
    }

    fn forward(&self, node: &str, socket: &str, data: &[u8]) -> Result<(), ForwardError> {
        let (Some(forward), Ok(node), Ok(socket)) =
            (self.0.forward, CString::new(node), CString::new(socket))
        else {
            return Err(ForwardError::Unreachable);
        };
        // SAFETY: the function only borrows its arguments.
        match unsafe { forward(node.as_ptr(), socket.as_ptr(), data.as_ptr(), data.len()) } {
            abi::FENCELINE_FORWARDED => Ok(()),
            abi::FENCELINE_NO_LISTENER => Err(ForwardError::NoListener),
            _ => Err(ForwardError::Unreachable),
        }
    }

    fn task(&self, rank: Rank) -> TaskRecord {
        // SAFETY: the function takes any rank.
        let record = self.0.task.map(|task| unsafe { task(rank.0) }).unwrap_or_default();
        let exit = match record.wait_status {
            status if libc::WIFSIGNALED(status) => Exit::Signal(libc::WTERMSIG(status) as u8),
            status => Exit::Code(libc::WEXITSTATUS(status) as u8),
        };
        TaskRecord {
            pid: (record.pid > 0).then_some(record.pid),
            exit: record.exited.then_some(exit),
            signalled: record.signalled,
        }
    }

    fn tasks_are_over(&self) -> bool {
        // SAFETY: the function has no conditions.
        self.0.tasks_are_over.is_some_and(|ask| unsafe { ask() })
    }

    fn is_suspended(&self) -> bool {
        // SAFETY: the function has no conditions.
        self.0.is_suspended.is_some_and(|ask| unsafe { ask() })
    }

    fn kill_step(&self) {
        if let Some(kill_step) = self.0.kill_step {
            // SAFETY: the function has no conditions.
            unsafe { kill_step() };
        }
    }

    fn time_left(&self) -> Option<Duration> {
        // SAFETY: the function has no conditions.
        unsafe { self.0.time_left?() }.try_into().ok().map(Duration::from_secs)
    }

    fn binds_tasks(&self) -> bool {
        // SAFETY: the function has no conditions.
        self.0.binds_tasks.is_some_and(|ask| unsafe { ask() })
    }

    fn running_steps(&self, job: u32, count_tasks: bool) -> Option<Vec<RunningStep>> {
        unsafe extern "C" fn visit(
            steps: *mut c_void,
            id: u32,
            host_list: *const c_char,
            tasks: *const u16,
            node_count: u32,
        ) {
            // SAFETY: the arguments are as the header describes, and the context is the list below.
            unsafe {
                let nodes =
                    convert::text(host_list).and_then(|list| hostlist::expand(&list)).unwrap_or_default();
                let tasks = convert::numbers(tasks, node_count).into_iter().map(u32::from).collect();
                (*steps.cast::<Vec<RunningStep>>()).push(RunningStep { id: StepId(id), nodes, tasks });
            }
        }
        let mut steps = Vec::new();
        // SAFETY: the list outlives the call.
        unsafe { self.0.running_steps?(job, count_tasks, Some(visit), std::ptr::from_mut(&mut steps).cast()) }
            .then_some(steps)
    }

    fn allocation(&self, job: u32) -> Option<Vec<(String, u32)>> {
        unsafe extern "C" fn visit(nodes: *mut c_void, name: *const c_char, cpus: u32) {
            // SAFETY: the arguments are as the header describes, and the context is the list below.
            unsafe {
                (*nodes.cast::<Vec<(String, u32)>>()).extend(convert::text(name).map(|name| (name, cpus)))
            }
        }
        let mut nodes = Vec::new();
        // SAFETY: the list outlives the call.
        unsafe { self.0.allocation?(job, Some(visit), std::ptr::from_mut(&mut nodes).cast()) }
            .then_some(nodes)
    }

    fn step_is_cancelled(&self) -> bool {
        // SAFETY: the functions have no conditions. The first release's glue has only the second.
        self.0.step_is_cancelled.or(self.0.step_is_over).is_some_and(|is_cancelled| unsafe { is_cancelled() })
    }

    fn step_is_over(&self) -> bool {
        // SAFETY: the function has no conditions.
        self.0.step_is_over.is_some_and(|is_over| unsafe { is_over() })
    }
}
