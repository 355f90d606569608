//! The server's own directory and the ranks' scratch directory, in the job's own view of the file system.

use crate::durations::HANDOVER_TIME;
use fenceline_common::{channel::Mount, step::text::one_line};
use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    thread,
    time::Instant,
};

pub fn create(path: &Path) -> Result<(), String> {
    create_or_adopt(path).map_err(|error| {
        format!("{}; SLURM_PMIX_TMPDIR, PMIxCliTmpDirBase or TmpFS chooses the place", explain(path, &error))
    })
}

/// slurmstepd has made it already, unless it lies in the directory that `srun --container` mounts.
pub fn create_for_server(path: &Path) -> Result<(), String> {
    create_or_adopt(path).map_err(|error| explain(path, &error))
}

/// The path by which ranks know a directory. One outside the mount keeps its path.
pub fn in_container(path: &Path, mount: &Mount) -> PathBuf {
    match path.strip_prefix(&mount.source) {
        Ok(rest) => mount.destination.components().chain(rest.components()).collect(),
        Err(_) => path.to_owned(),
    }
}

/// A directory that is there already will do if it is the user's.
fn create_or_adopt(path: &Path) -> io::Result<()> {
    let Err(error) = DirBuilder::new().mode(0o700).create(path) else { return Ok(()) };
    let me = nix::unistd::geteuid().as_raw();
    let deadline = Instant::now() + HANDOVER_TIME;
    loop {
        match fs::symlink_metadata(path).ok().filter(|entry| entry.is_dir()).map(|entry| entry.uid()) {
            Some(owner) if owner == me => return Ok(()),
            Some(0) if Instant::now() < deadline => thread::sleep(HANDOVER_TIME / 50),
            _ => return Err(error),
        }
    }
}

fn explain(path: &Path, error: &io::Error) -> String {
    let path = one_line(&path.to_string_lossy(), 500);
    format!("cannot create {path}: {error}")
}
