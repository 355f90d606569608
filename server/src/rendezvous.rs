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
    time::Instant,
};

pub struct Rendezvous {
    directory: PathBuf,
    text: String,
    pub due: Instant,
}

impl Rendezvous {
    /// Only the job's user can enter the directory.
    pub fn new(directory: &Path, uri: &str, version: Version) -> Self {
        let due = Instant::now() + RENDEZVOUS_DELAY;
        Self { directory: directory.into(), text: format!("{uri}\n{version}\n"), due }
    }

    pub fn write(self) {
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let host = host.trim();
        // A tool looks for the host's name without its domain.
        let short = host.split('.').next().filter(|_| host.parse::<IpAddr>().is_err()).unwrap_or(host);
        // The job may have removed the directory, or filled its disk, and then does without tools.
        let _ = fs::write(self.directory.join(format!("pmix.{short}.tool.{}", process::id())), self.text);
    }
}
