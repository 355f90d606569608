//! What the kernel's files say of the step's processes.

use std::{fs, path::Path};

/// The value of the line that starts with `name`.
fn field(file: impl AsRef<Path>, name: &str) -> Option<String> {
    let text = fs::read(file).ok()?;
    String::from_utf8_lossy(&text).lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}

pub fn allowed_cpus(pid: i32) -> Option<String> {
    field(format!("/proc/{pid}/status"), "Cpus_allowed_list:")
}

/// Whether the process has been sent SIGKILL. It may be stuck in the kernel all the same.
pub fn is_killed(pid: i32) -> bool {
    let pending = field(format!("/proc/{pid}/status"), "ShdPnd:");
    pending
        .and_then(|mask| u128::from_str_radix(&mask, 16).ok())
        .is_some_and(|mask| mask & 1 << (libc::SIGKILL - 1) != 0)
}

/// Whether the kernel has killed a process of this step for want of memory. Under cgroup v2, Slurm keeps
/// slurmstepd in a child of the step's cgroup, whose counts include those of the tasks.
pub fn step_ran_out_of_memory() -> bool {
    let Some(own) = field("/proc/self/cgroup", "0::/") else { return false };
    let Some(step) = own.strip_suffix("/slurm").filter(|step| step.contains("/step_")) else { return false };
    field(format!("/sys/fs/cgroup/{step}/memory.events"), "oom_kill ").is_some_and(|count| count != "0")
}
