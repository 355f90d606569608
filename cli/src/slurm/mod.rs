//! The Slurm that this host has: its files, its programs and its library.

pub mod conf;
mod library;
mod programs;
mod version;

pub use library::Libslurm;
pub use programs::output_of;
pub use version::Version;

use anyhow::{Context, Result};
use std::{fs, ops::RangeInclusive};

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
