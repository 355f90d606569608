//! The trace: every `log::debug!` line of slurmstepd's, with the node's name and the time since the step
//! started there.
//!
//! At Slurm's debug level the lines go to slurmd's log as debug lines. Under `PMIxTrace` they go there as info
//! lines, and to srun's stderr, up to a limit. Otherwise the `log` crate skips them before they are formatted.

use super::srun_client::SrunClient;
use crate::durations::SHUTDOWN_TIMEOUT;
use crate::step::text::one_line;
use crate::threads::{guarded, lock};
use crate::wire::{LauncherRequest, Report, Stream};
use log::{Level, LevelFilter};
use std::{
    sync::{Mutex, mpsc},
    thread,
    time::Instant,
};

/// A job can ask for the trace, and must not be able to fill root's log with it.
const MOST_LINES: usize = 1000;
/// Lines with the target "loss" may use this many more, since they come last and matter most.
const MORE_FOR_LOSSES: usize = 100;
const LONGEST_TEXT: usize = 400;
/// The part of a namespace's name that other users must not learn has 32 hexadecimal digits. A report may have cut
/// it short, so shorter numbers are left out too. Sizes and times have fewer digits than this.
const SECRET_DIGITS: usize = 12;

static TRACE: Mutex<Option<Trace>> = Mutex::new(None);

struct Trace {
    /// The step's id and the node's name.
    label: String,
    started: Instant,
    slurm_logs_debug: bool,
    /// How many more lines may go out under `PMIxTrace`.
    lines_left: usize,
    /// The queue of the thread that calls srun, and a channel that closes when that thread has ended.
    to_srun: Option<(mpsc::Sender<String>, mpsc::Receiver<()>)>,
}

/// `srun` is given under `PMIxTrace`. It is a connection of its own, so that no report waits behind the trace.
pub fn start(label: String, started: Instant, slurm_logs_debug: bool, srun: Option<SrunClient>) {
    if !slurm_logs_debug && srun.is_none() {
        return;
    }
    let lines_left = if srun.is_some() { MOST_LINES + MORE_FOR_LOSSES } else { 0 };
    *lock(&TRACE) = Some(Trace { label, started, slurm_logs_debug, lines_left, to_srun: srun.map(forward) });
    log::set_max_level(LevelFilter::Debug);
}

fn forward(mut srun: SrunClient) -> (mpsc::Sender<String>, mpsc::Receiver<()>) {
    let (sender, lines) = mpsc::channel::<String>();
    let (is_running, has_ended) = mpsc::channel();
    let work = move || {
        let _is_running = is_running;
        for mut text in &lines {
            text.extend(lines.try_iter());
            let request = LauncherRequest::Report(Report { stream: Stream::Stderr, topic: None, text });
            // A failure is normal at the end, since srun exits with the last task.
            if srun.try_call(&request).is_err() {
                break;
            }
        }
        Ok(())
    };
    // Without this thread, the lines still reach slurmd's log.
    let _ = thread::Builder::new().name("fenceline-trace".into()).spawn(|| guarded(work));
    (sender, has_ended)
}

/// Takes the text of a debug record. Returns the line for slurmd's log and its level, if there is to be one.
pub fn record(text: &str, is_loss: bool) -> Option<(Level, String)> {
    lock(&TRACE).as_mut()?.record(text, is_loss)
}

/// Waits until the last lines have reached srun.
pub fn finish() {
    let to_srun = lock(&TRACE).as_mut().and_then(|trace| trace.to_srun.take());
    if let Some((lines, has_ended)) = to_srun {
        drop(lines);
        let _ = has_ended.recv_timeout(SHUTDOWN_TIMEOUT);
    }
}

impl Trace {
    fn record(&mut self, text: &str, is_loss: bool) -> Option<(Level, String)> {
        let text = one_line(&without_secrets(text), LONGEST_TEXT);
        let mut line = format!("trace {} +{:.6}s: {text}", self.label, self.started.elapsed().as_secs_f64());
        if self.lines_left <= if is_loss { 0 } else { MORE_FOR_LOSSES } {
            return self.slurm_logs_debug.then_some((Level::Debug, line));
        }
        self.lines_left -= 1;
        if self.lines_left == MORE_FOR_LOSSES {
            line += &format!(" (after these {MOST_LINES} lines, a node traces only losses)");
        }
        if let Some((lines, _)) = &self.to_srun {
            let _ = lines.send(format!("fenceline: {line}\n"));
        }
        Some((Level::Info, line))
    }
}

/// Leaves out long hexadecimal numbers, since ranks can put a namespace's name into the name of a group.
fn without_secrets(text: &str) -> String {
    let mut result = String::new();
    for piece in text.split_inclusive(|character: char| !character.is_ascii_hexdigit()) {
        let rest = piece.trim_start_matches(|character: char| character.is_ascii_hexdigit());
        if piece.len() - rest.len() >= SECRET_DIGITS {
            result += "...";
            result += rest;
        } else {
            result += piece;
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trace(slurm_logs_debug: bool) -> Trace {
        Trace {
            label: "1.0 n0".into(),
            started: Instant::now(),
            slurm_logs_debug,
            lines_left: MORE_FOR_LOSSES + 2,
            to_srun: None,
        }
    }

    #[test]
    fn lines_past_the_limit_are_logged_only_at_slurms_debug_level() {
        for (slurm_logs_debug, past_the_limit) in [(false, None), (true, Some(Level::Debug))] {
            let mut trace = trace(slurm_logs_debug);
            let levels = [(); 3].map(|()| trace.record("text", false).map(|line| line.0));
            assert_eq!(levels, [Some(Level::Info), Some(Level::Info), past_the_limit]);
            assert_eq!(trace.record("a loss", true).unwrap().0, Level::Info);
        }
    }

    #[test]
    fn a_namespace_loses_its_unguessable_part() {
        let text = format!("group slurm.pmix.12.0.{}@1 has 4096 bytes", "0f".repeat(16));
        let (_, line) = trace(false).record(&text, false).unwrap();
        assert!(line.ends_with("s: group slurm.pmix.12.0....@1 has 4096 bytes"), "{line}");
        assert!(!without_secrets(&text[..text.find('@').unwrap() - 1]).contains("0f"));
    }
}
