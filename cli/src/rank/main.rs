//! The subcommands of `fenceline` that run as a step's ranks. They use only libpmix's client, so
//! they work under any plugin.

mod bench;
mod check;
mod checks;
mod client;
mod services;

use anyhow::anyhow;
use clap::Parser;
use fenceline_cli::arguments::{Arguments, Command};
use fenceline_cli::output;
use std::process::ExitCode;

fn main() -> ExitCode {
    let Arguments { json, command } = Arguments::parse();
    output::conclude(match command {
        Command::Check(options) => check::run(&options, json),
        Command::Bench(options) => bench::run(&options, json),
        _ => Err(anyhow!("this program is only the rank's side of fenceline; run fenceline itself")),
    })
}
