//! The file by which PMIx tools find the step. They search `$TMPDIR` or `/tmp`, with all directories below.
//!
//! libpmix could write it, but would name its own port, which only the acceptor can reach.

use crate::durations::RENDEZVOUS_DELAY;
use crate::version::Version;
use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    process,
    sync::Mutex,
    time::Instant,
};

/// The file, while it exists.
static WRITTEN: Mutex<Option<PathBuf>> = Mutex::new(None);

pub struct Rendezvous {
    directory: PathBuf,
    text: String,
    pub due: Option<Instant>,
}

impl Rendezvous {
    /// Only the job's user can enter the directory.
    pub fn new(directory: &Path, uri: &str, version: Version) -> Self {
        let due = Some(Instant::now() + RENDEZVOUS_DELAY);
        Self { directory: directory.into(), text: format!("{uri}\n{version}\n"), due }
    }

    pub fn write_if_due(&mut self, has_first_connection: bool) {
        if self.due.take_if(|due| has_first_connection || *due <= Instant::now()).is_none() {
            return;
        }
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let host = host.trim();
        // A tool looks for the host's name without its domain.
        let short = host.split('.').next().filter(|_| host.parse::<IpAddr>().is_err()).unwrap_or(host);
        let file = self.directory.join(format!("pmix.{short}.tool.{}", process::id()));
        // The job may have removed the directory, or filled its disk, and then does without tools.
        let _ = fs::write(WRITTEN.lock().unwrap().insert(file), &self.text);
    }

    /// The tasks run on after their ranks have finalized.
    pub fn restore_soon(&mut self) {
        if WRITTEN.lock().unwrap().is_none() {
            self.due.get_or_insert(Instant::now() + RENDEZVOUS_DELAY);
        }
    }
}

/// For when the node's last rank has finalized. If the step now ends, slurmstepd finds an empty directory, and
/// need not start a process to clear it.
pub fn remove() {
    if let Some(file) = WRITTEN.lock().unwrap().take() {
        let _ = fs::remove_file(file);
    }
}
