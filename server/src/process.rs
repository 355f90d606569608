//! What `/proc` says of the job's processes.

use memchr::memmem;
use nix::unistd::Pid;
use std::fs;

/// The most that is examined of a task's processes.
const MOST_DESCENDANTS: usize = 32;
/// How the names of MPI's, PMI's and PMIx's libraries start.
pub const RANK_LIBRARIES: [&str; 2] = ["libmpi", "libpmi"];

pub fn read(process: Pid, file: &str) -> Option<Vec<u8>> {
    fs::read(format!("/proc/{process}/{file}")).ok()
}

/// The task and its descendants, parents first.
pub fn descendants(task: Pid) -> Vec<Pid> {
    let mut all = vec![task];
    let mut next = 0;
    while let Some(&parent) = all.get(next).filter(|_| all.len() < MOST_DESCENDANTS) {
        let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
        for children in threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()) {
            all.extend(children.split_whitespace().filter_map(|child| child.parse().ok()).map(Pid::from_raw));
        }
        next += 1;
    }
    all.truncate(MOST_DESCENDANTS);
    all
}

/// The process that is a task's rank. Wrappers wait for their children, and have MPI's library only if it is
/// preloaded. libpmix gives its client a second thread.
pub fn of_rank(task: i32) -> Pid {
    let all = descendants(Pid::from_raw(task));
    let likeness = |&process: &Pid| {
        let maps = read(process, "maps").unwrap_or_default();
        let has_library =
            RANK_LIBRARIES.iter().any(|name| memmem::find(&maps, format!("/{name}").as_bytes()).is_some());
        let is_wrapper = sleeps_in(process, &["do_wait", "sigsuspend", "sigtimedwait"]);
        (has_library, has_library && number(process, "Threads:") > Some(1), !is_wrapper)
    };
    match all[..] {
        [only] => only,
        _ => all.into_iter().rev().max_by_key(likeness).expect("the task is among them"),
    }
}

/// Whether the main thread sleeps in a function of the kernel with one of these words in its name.
pub fn sleeps_in(process: Pid, words: &[&str]) -> bool {
    let function = read(process, "wchan").unwrap_or_default();
    words.iter().any(|word| memmem::find(&function, word.as_bytes()).is_some())
}

/// A field of the main thread's `status`.
pub fn number(process: Pid, name: &str) -> Option<u64> {
    let status = read(process, "status")?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
}

#[derive(Clone, Copy, Default)]
pub struct Stat {
    /// The main thread's, as `ps` shows it. 0 if the process is gone.
    state: u8,
    /// The CPU time of all threads, in clock ticks.
    pub ticks: u64,
}

impl Stat {
    pub fn of(process: Pid) -> Self {
        let parse = |stat: Vec<u8>| {
            // The program's name comes before the fields, in brackets, and may hold anything.
            let after_name = str::from_utf8(stat.get(memchr::memrchr(b')', &stat)? + 1..)?).ok()?;
            let fields: Vec<_> = after_name.split_whitespace().collect();
            let number = |place: usize| fields.get(place)?.parse::<u64>().ok();
            Some(Self { state: *fields.first()?.as_bytes().first()?, ticks: number(11)? + number(12)? })
        };
        read(process, "stat").and_then(parse).unwrap_or_default()
    }

    pub fn is_running(self) -> bool {
        self.state == b'R'
    }

    /// Whether it is running or sleeping, between which a healthy rank changes all the time.
    pub fn is_usual(self) -> bool {
        matches!(self.state, b'R' | b'S')
    }

    pub fn state(self) -> &'static str {
        match self.state {
            b'R' => "running",
            b'S' | b'I' => "sleeping",
            b'D' => "in disk wait",
            b'T' => "stopped",
            b't' => "stopped by a debugger",
            _ => "exited",
        }
    }
}
