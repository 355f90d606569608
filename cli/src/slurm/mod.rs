//! The Slurm that this host has: its files, its programs and its library.

pub mod conf;
mod library;
mod programs;
mod version;

pub use library::Libslurm;
pub use programs::output_of;
pub use version::Version;

use anyhow::{Context, Result};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::{fs, io, ops::RangeInclusive};

/// Reads a value of `SrunPortRange`.
pub fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-')?;
    let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (*range.start() > 0 && !range.is_empty()).then_some(range)
}

/// A value in the output of `scontrol show config`.
pub fn setting_in<'a>(config: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = config.lines().filter_map(|line| line.split_once('='));
    pairs.find(|pair| pair.0.trim() == key).map(|pair| pair.1.trim())
}

pub fn host_name() -> Result<String> {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").context("cannot read this host's name")?;
    Ok(name.trim().into())
}

/// On all of this host's addresses.
pub fn listen(port: u16) -> io::Result<TcpListener> {
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&addresses[..])
}
