//! Gets the registers of a process's main thread.

use crate::durations::STOP_POLL_INTERVAL;
use crate::process;
use framehop::UnwindRegsNative;
use nix::{errno::Errno, sys::ptrace, unistd::Pid};
use std::{fs, thread, time::Instant};

pub struct Registers {
    pub pc: u64,
    pub rest: UnwindRegsNative,
}

impl Registers {
    #[cfg(target_arch = "x86_64")]
    fn from_all(all: &libc::user_regs_struct) -> Self {
        Self { pc: all.rip, rest: UnwindRegsNative::new(all.rip, all.rsp, all.rbp) }
    }

    #[cfg(target_arch = "x86_64")]
    fn from_two(pc: u64, sp: u64) -> Self {
        Self { pc, rest: UnwindRegsNative::new(pc, sp, 0) }
    }

    #[cfg(target_arch = "aarch64")]
    fn from_all(all: &libc::user_regs_struct) -> Self {
        Self { pc: all.pc, rest: UnwindRegsNative::new(all.regs[30], all.sp, all.regs[29]) }
    }

    #[cfg(target_arch = "aarch64")]
    fn from_two(pc: u64, sp: u64) -> Self {
        Self { pc, rest: UnwindRegsNative::new(0, sp, 0) }
    }
}

/// The stack pointer and the program counter, which the kernel tells of a thread that is not running.
pub fn registers_in_sleep(process: Pid) -> Option<Registers> {
    let line = String::from_utf8(process::read(process, "syscall")?).ok()?;
    let mut numbers =
        line.split_whitespace().rev().map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    Some(Registers::from_two(numbers.next()??, numbers.next()??))
}

/// A process that has been asked to stop. It goes on when this is dropped, or when the tracer exits.
pub struct Tracee {
    pid: Pid,
    /// A signal that was on its way to the process when that stopped.
    signal: i32,
}

impl Tracee {
    /// The error says why the process cannot be traced.
    pub fn stop(pid: Pid) -> Result<Self, String> {
        match ptrace::seize(pid, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(pid)) {
            Ok(()) => Ok(Self { pid, signal: 0 }),
            Err(Errno::EPERM) => Err(why_refused(pid)),
            Err(error) => Err(format!("ptrace failed: {}", error.desc())),
        }
    }

    /// `None` if it has not stopped by the deadline.
    pub fn registers(&mut self, deadline: Instant) -> Option<Registers> {
        let mut status = 0;
        // SAFETY: the pointer is to `status`. nix's form of the call fails on a real-time signal.
        while unsafe { libc::waitpid(self.pid.as_raw(), &mut status, libc::WNOHANG | libc::__WALL) } == 0 {
            if Instant::now() >= deadline {
                return None;
            }
            thread::sleep(STOP_POLL_INTERVAL);
        }
        if libc::WIFSTOPPED(status) && status >> 16 == 0 {
            self.signal = libc::WSTOPSIG(status);
        }
        let all = ptrace::getregs(self.pid).ok()?;
        #[cfg(target_arch = "x86_64")]
        self.undo_interruption(all);
        Some(Registers::from_all(&all))
    }

    /// The kernel restarts most calls after a stop, but has some, such as `epoll_wait`, fail with `EINTR`. This has
    /// it restart those too, unless a signal's handler is to run. The two that are left out have had their effect.
    #[cfg(target_arch = "x86_64")]
    fn undo_interruption(&self, all: libc::user_regs_struct) {
        const ERESTARTNOHAND: i64 = 514;
        let (call, result) = (all.orig_rax as i64, all.rax as i64);
        if call >= 0
            && result == -i64::from(libc::EINTR)
            && ![libc::SYS_close, libc::SYS_connect].contains(&call)
        {
            let _ = ptrace::setregs(self.pid, libc::user_regs_struct { rax: -ERESTARTNOHAND as u64, ..all });
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // SAFETY: this request reads no memory, and takes the signal's number for its data.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.pid.as_raw(), 0usize, self.signal as usize) };
    }
}

fn why_refused(pid: Pid) -> String {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match scope.trim() {
        _ if process::number(pid, "TracerPid:") > Some(0) => "a debugger is attached".into(),
        _ if process::read(pid, "maps").is_none() => "it is privileged, or not dumpable".into(),
        "" | "0" => "the kernel refuses to trace it".into(),
        "1" => "Yama's ptrace_scope is 1, so a wrapper must start the program with exec".into(),
        scope => format!("Yama's ptrace_scope is {scope}"),
    }
}
