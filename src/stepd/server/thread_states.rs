//! Reads the states of the server's threads from `/proc`, for the watchdog.

use super::watchdog::Sample;
use std::fs;

/// The server has about six threads, but its owner can start any number.
const MOST_THREADS: usize = 32;

/// The state's letter, and the CPU time in ticks.
fn state_of(process: u32, thread: i32) -> Option<(char, u64)> {
    let line = fs::read(format!("/proc/{process}/task/{thread}/stat")).ok()?;
    // The thread's name stands in parentheses before the fields, and may hold any bytes.
    let fields = str::from_utf8(&line[memchr::memrchr(b')', &line)? + 1..]).ok()?;
    let fields: Vec<_> = fields.split_whitespace().collect();
    let ticks = |field: usize| fields.get(field)?.parse::<u64>().ok();
    Some((fields.first()?.chars().next()?, ticks(11)?.saturating_add(ticks(12)?)))
}

pub fn is_stopped(process: i32) -> bool {
    matches!(state_of(process as u32, process), Some(('T' | 't', _)))
}

/// Whether any thread is ready to run or in disk wait. A probe may be waiting for that one: for its lock, or for the
/// handshake that the acceptor is about to send. Reading `/proc` of a task that is in `exec` is a disk wait too.
fn is_delayed(process: u32) -> bool {
    let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let mut threads = entries.take(MOST_THREADS).filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    threads.any(|thread| matches!(state_of(process, thread), Some(('R' | 'D', _))))
}

/// A probe passes through the main thread to libpmix's, so both count.
pub fn sample(process: u32, libpmix_thread: i32) -> Sample {
    let states: Vec<_> =
        [process as i32, libpmix_thread].iter().filter_map(|&thread| state_of(process, thread)).collect();
    if states.iter().any(|(state, _)| matches!(state, 'T' | 't')) {
        Sample::Stopped
    } else if states.iter().any(|(state, _)| *state == 'R') {
        Sample::Runnable
    } else if is_delayed(process) {
        Sample::Delayed
    } else {
        Sample::Asleep(states.iter().fold(0, |sum, (_, ticks)| sum.saturating_add(*ticks)))
    }
}
