//! Runs Slurm's own programs, such as squeue.

use anyhow::{Context, Result, ensure};
use std::{env, process::Command};

/// Runs one of Slurm's programs, which must succeed, for its output.
pub fn output_of(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    // The user's own defaults for squeue or sinfo would filter or reshape its answer.
    for (name, _) in env::vars_os().filter(|(name, _)| {
        [&b"SQUEUE_"[..], b"SINFO_"].iter().any(|start| name.as_encoded_bytes().starts_with(start))
    }) {
        command.env_remove(name);
    }
    let output = command.args(arguments).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
