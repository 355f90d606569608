//! The Slurm that this host has: its files, its programs and its library.

pub mod conf;
mod library;
mod version;

pub use library::Libslurm;
pub use version::Version;

use anyhow::{Context, Result, ensure};
use std::{env, fs, ops::RangeInclusive, process::Command};

/// Runs one of Slurm's programs, which must succeed, for its output.
pub fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    // The user's own defaults for squeue would filter or reshape its answer.
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
        command.env_remove(name);
    }
    let output = command.args(arguments).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Reads a value of `SrunPortRange`.
pub fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-')?;
    let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (*range.start() > 0 && !range.is_empty()).then_some(range)
}

pub fn host_name() -> Result<String> {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").context("cannot read this host's name")?;
    Ok(name.trim().into())
}
