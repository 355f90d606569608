//! Appends a step's record to `PMIxStepLog`. Nothing that goes wrong here reaches the job.

use crate::durations::{STEP_LOG_LOCK_WAIT, STEP_LOG_TIMEOUT};
use crate::step::{Layout, StepId, hostlist, settings::StepLogTarget, text::one_line};
use crate::step_record::{StepRecord, VERSION};
use crate::sys;
use nix::unistd::{Uid, User};
use std::{
    fs::{File, TryLockError},
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::mpsc,
    thread,
    time::{Instant, SystemTime},
};

/// A longer list of nodes is left out, so that the line fits in a message of syslog.
const LONGEST_NODE_LIST: usize = 2000;
const LONGEST_CAUSE: usize = 600;

#[derive(Clone)]
pub struct StepLog {
    target: StepLogTarget,
    started_at: Instant,
    pub record: StepRecord,
}

impl StepLog {
    pub fn new(target: StepLogTarget, job: u32, step: StepId, uid: u32, layout: &Layout) -> Self {
        let node_list = hostlist::fold(layout.names().iter().map(String::as_str));
        let record = StepRecord {
            version: VERSION,
            start: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            job,
            step: step.0,
            uid,
            nodes: layout.nodes().len(),
            node_list: Some(node_list).filter(|list| list.len() <= LONGEST_NODE_LIST),
            ranks: layout.size(),
            release: env!("CARGO_PKG_VERSION").into(),
            ..StepRecord::default()
        };
        Self { target, started_at: Instant::now(), record }
    }

    /// For when Fenceline itself cannot go on at this node.
    pub fn blame_node(&mut self, node: &str, cause: &str) {
        self.record.outcome = "fault".into();
        self.record.exit_code = Some(1);
        self.record.cause = Some(one_line(cause, LONGEST_CAUSE));
        self.record.culprit_node = Some(node.into());
        self.record.culprit_rank = None;
    }

    /// A record that cannot be written goes to slurmd's log.
    pub fn write(mut self) {
        self.record.duration_ms = self.started_at.elapsed().as_millis() as u64;
        let without_name = to_line(&self.record);
        let (sender, outcome) = mpsc::channel();
        let _ = thread::Builder::new().name("fenceline-log".into()).spawn(move || {
            self.record.user =
                User::from_uid(Uid::from_raw(self.record.uid)).ok().flatten().map(|user| user.name);
            let line = to_line(&self.record);
            let outcome = match &self.target {
                StepLogTarget::File(path) => append(path, &line),
                StepLogTarget::Syslog => sys::syslog(line.clone()),
            };
            sender.send(outcome.map_err(|error| (error.to_string(), line)))
        });
        let too_slow = Err(("it took too long".into(), without_name));
        if let Err((why, line)) = outcome.recv_timeout(STEP_LOG_TIMEOUT).unwrap_or(too_slow) {
            log::info!("cannot write to PMIxStepLog ({why}): {line}");
        }
    }
}

fn to_line(record: &StepRecord) -> String {
    serde_json::to_string(record).expect("plain values can be encoded")
}

/// The file is opened for each record, so it can be rotated at any time.
fn append(path: &Path, line: &str) -> io::Result<()> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file =
        File::options().read(true).append(true).create(true).mode(0o640).custom_flags(flags).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // On NFS, two hosts that append without a lock overwrite each other's lines.
    let deadline = Instant::now() + STEP_LOG_LOCK_WAIT;
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
        thread::sleep(STEP_LOG_LOCK_WAIT / 100);
    }
    // A full disk may have cut the last line short.
    let mut last = [b'\n'];
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        file.read_at(&mut last, end)?;
    }
    file.write_all(format!("{}{line}\n", if last == [b'\n'] { "" } else { "\n" }).as_bytes())
}
