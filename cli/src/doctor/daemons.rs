//! Whether slurmctld and slurmd would start with an mpi.conf. They parse it once for each MPI plugin in
//! `PluginDir`, used or not, and die of a value that any of them rejects.

use super::findings::Findings;
use super::plugins::{self, Plugin};
use crate::slurm::{Libslurm, Version, conf::Conf};
use anyhow::Result;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{dup, dup2_stderr};
use std::io::{self, Seek};
use std::{fs, fs::File, path::Path};

pub fn examine(slurm_conf: &Conf, mpi_conf: &Path, findings: &mut Findings) {
    // A missing Slurm and a plugin that does not load have findings of their own.
    let (Ok(libslurm), Some(version)) = (Libslurm::open(), Version::installed()) else { return };
    let entries =
        plugins::directories(slurm_conf, &libslurm).into_iter().flat_map(fs::read_dir).flatten().flatten();
    let files = entries.map(|entry| entry.path()).filter(|file| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"mpi_"))
            && file.extension().is_some_and(|extension| extension == "so")
    });
    for plugin in files.flat_map(|file| Plugin::load(&file)).filter(|plugin| plugin.built_for == version) {
        match with_stderr_captured(|| libslurm.accepts_mpi_conf(&plugin.library, mpi_conf)) {
            Ok((true, _)) => {}
            Ok((false, complaints)) => {
                let complaints: Vec<_> =
                    complaints.lines().filter_map(|line| Some(line.split_once("error: ")?.1)).collect();
                let text = format!(
                    "slurmctld and slurmd would not start, because {} rejects a value: {}",
                    plugin.kind,
                    complaints.join("; ")
                );
                return findings.fault(
                    "settings",
                    text,
                    "write yes or no for a switch, and plain digits for a number",
                );
            }
            Err(error) => {
                let text = format!("Slurm's parser cannot be run for {}: {error:#}", plugin.kind);
                return findings.warn("settings", text, "try the file on one node first");
            }
        }
    }
}

fn with_stderr_captured<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, String)> {
    let mut capture = File::from(memfd_create("stderr", MFdFlags::MFD_CLOEXEC)?);
    let original = dup(io::stderr())?;
    dup2_stderr(&capture)?;
    let result = work();
    dup2_stderr(original)?;
    capture.rewind()?;
    let mut printed = Vec::new();
    io::copy(&mut capture, &mut printed)?;
    Ok((result?, String::from_utf8_lossy(&printed).into()))
}
