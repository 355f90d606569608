//! What the kernel's files say of the step's processes.

use crate::step::Rank;
use fenceline_common::channel::Affinity;
use std::{fs, path::Path};

/// The value of the line that starts with `name`.
fn field(file: impl AsRef<Path>, name: &str) -> Option<String> {
    let text = fs::read(file).ok()?;
    String::from_utf8_lossy(&text).lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}

/// The CPUs of each task. One that Slurm has not bound keeps slurmstepd's, or has all those of the step's cgroup.
pub fn affinities(tasks: &[(Rank, i32)]) -> Vec<(Rank, Affinity)> {
    let unbound = [allowed_cpus("self"), tasks.iter().find_map(|&(_, pid)| cgroup_cpus(pid))];
    let affinity = |&(rank, pid): &(Rank, i32)| {
        let cpus = allowed_cpus(&pid.to_string())?;
        Some((rank, Affinity { is_bound: unbound.iter().flatten().all(|all| *all != cpus), cpus }))
    };
    tasks.iter().filter_map(affinity).collect()
}

fn allowed_cpus(process: &str) -> Option<String> {
    field(format!("/proc/{process}/status"), "Cpus_allowed_list:")
}

fn cgroup_cpus(pid: i32) -> Option<String> {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let path_after = |marker| cgroups.lines().find_map(|line| Some(Path::new(line.split_once(marker)?.1)));
    let (root, path, file) = match path_after(":cpuset:/") {
        Some(of_v1) => ("/sys/fs/cgroup/cpuset", of_v1, "cpuset.effective_cpus"),
        None => ("/sys/fs/cgroup", path_after("0::/")?, "cpuset.cpus.effective"),
    };
    // A cgroup without the cpuset controller has the CPUs of its nearest ancestor with it.
    let cpus =
        path.ancestors().find_map(|path| fs::read_to_string(Path::new(root).join(path).join(file)).ok())?;
    Some(cpus.trim().to_owned())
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
