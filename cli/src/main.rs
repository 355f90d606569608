//! The `fenceline` command.

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use fenceline_cli::arguments::{Arguments, Command};
use fenceline_cli::output::{self, Exit};
use fenceline_cli::{doctor, report, status};
use std::{env, os::unix::process::CommandExt, process, process::ExitCode};

const RANK_PROGRAM: &str = "fenceline-rank";

fn main() -> ExitCode {
    output::conclude(run(Arguments::parse()))
}

fn run(Arguments { json, command }: Arguments) -> Result<Exit> {
    match command {
        Command::Doctor(options) => doctor::run(&options, json),
        Command::Status(options) => status::run(&options, json),
        Command::Report(options) => report::run(&options, json),
        Command::CallNodes { ports } => doctor::cluster::links::call_nodes(&ports),
        Command::Check(_) | Command::Bench(_) => become_rank(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "fenceline", &mut script);
            output::write(&script)?;
            Ok(Exit::Success)
        }
        Command::Manual { directory } => {
            clap_mangen::generate_to(Arguments::command(), &directory)
                .with_context(|| format!("cannot write to {}", directory.display()))?;
            Ok(Exit::Success)
        }
    }
}

/// Executes `fenceline-rank`. An installed `fenceline` is a link into the plugin's directory, so the two
/// programs always lie side by side.
fn become_rank() -> Result<Exit> {
    let program =
        env::current_exe().context("cannot tell where this program is")?.with_file_name(RANK_PROGRAM);
    let error = process::Command::new(&program).args(env::args_os().skip(1)).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
