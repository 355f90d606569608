//! The ranks' scratch directory, in the job's own view of the file system.

use crate::durations::HANDOVER_TIME;
use fenceline_common::step::text::one_line;
use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::Path,
    thread,
    time::Instant,
};

/// A directory that is there already will do if it is the user's.
pub fn create(path: &Path) -> Result<(), String> {
    let Err(error) = DirBuilder::new().mode(0o700).create(path) else { return Ok(()) };
    let me = nix::unistd::geteuid().as_raw();
    let deadline = Instant::now() + HANDOVER_TIME;
    loop {
        match fs::symlink_metadata(path).ok().filter(|entry| entry.is_dir()).map(|entry| entry.uid()) {
            Some(owner) if owner == me => return Ok(()),
            Some(0) if Instant::now() < deadline => thread::sleep(HANDOVER_TIME / 50),
            _ => return Err(explain(path, &error)),
        }
    }
}

fn explain(path: &Path, error: &io::Error) -> String {
    let path = one_line(&path.to_string_lossy(), 500);
    format!("cannot create {path}: {error}; SLURM_PMIX_TMPDIR, PMIxCliTmpDirBase or TmpFS chooses the place")
}
