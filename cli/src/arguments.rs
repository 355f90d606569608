//! The command line. The help, the manual pages and the completions all come from here.

use crate::target::Target;
use clap::{Args, Parser, Subcommand, value_parser};
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  fenceline doctor                          check this host
  srun --mpi=pmix -N2 -n4 fenceline check   test the plugin that serves the step
  fenceline status 4711.0                   see what a step is waiting for

Exit codes:
  0  all is well
  1  a fault, a failed test, or a node that did not answer
  2  a bad command line
  3  the command could not do its work
  4  the job is another user's";

const DOCTOR_EXAMPLES: &str = "\
Examples:
  sudo fenceline doctor                   on a compute node, with slurmd's rights
  fenceline doctor --mpi-conf new.conf    before new.conf replaces mpi.conf
  srun -N8 fenceline doctor --json        on several nodes
  fenceline doctor --cluster -- -A admin  what all running nodes have, as jobs of that account";

const CHECK_EXAMPLES: &str = "\
Examples:
  srun --mpi=pmix_rs -N2 -n4 fenceline check   Fenceline
  srun --mpi=pmix_v5 -N2 -n4 fenceline check   Slurm's own plugin, to compare";

const BENCH_EXAMPLES: &str = "\
Examples:
  srun --mpi=pmix_rs -N64 fenceline bench                         Fenceline
  SLURM_PMIX_FENCE=ring srun --mpi=pmix_v5 -N64 fenceline bench   Slurm's own ring, to compare";

const STATUS_EXAMPLES: &str = "\
Examples:
  fenceline status                 all your steps
  fenceline status 4711            every running step of a job
  fenceline status --stacks 4711   where its ranks are in their programs
  fenceline status 4711.2 --json   one step
  fenceline status 4700_11         a task of a job array";

const REPORT_EXAMPLES: &str = "\
Examples:
  fenceline report /var/log/slurm/steps.jsonl --plot start-up.svg
  zcat steps.jsonl.*.gz | fenceline report - steps.jsonl";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(fenceline completions bash)";

/// Check, test and watch Fenceline, the PMIx plugin behind srun --mpi=pmix
#[derive(Parser)]
#[command(name = "fenceline", bin_name = "fenceline", version, after_help = EXAMPLES)]
#[command(disable_help_subcommand = true)]
pub struct Arguments {
    /// Print JSON in place of tables
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Check this host, and say how to mend each fault
    #[command(after_help = DOCTOR_EXAMPLES)]
    Doctor(Doctor),
    /// Run under srun, to test whichever PMIx plugin serves the step
    #[command(after_help = CHECK_EXAMPLES)]
    Check(Check),
    /// Run under srun, to time the fences of whichever PMIx plugin serves the step
    #[command(after_help = BENCH_EXAMPLES)]
    Bench(Bench),
    /// Show what the ranks of a running step are waiting for
    #[command(after_help = STATUS_EXAMPLES)]
    Status(Status),
    /// Sum up step logs: start-up times, nodes that stand out, and blocked links
    #[command(after_help = REPORT_EXAMPLES)]
    Report(Report),
    /// A task of doctor --cluster
    #[command(hide = true)]
    CallNodes { ports: String },
    /// Print the completions for a shell
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
}

#[derive(Args)]
pub struct Doctor {
    /// Read this slurm.conf [default: $SLURM_CONF, or the usual places]
    #[arg(long, value_name = "FILE")]
    pub conf: Option<PathBuf>,
    /// Read this mpi.conf [default: the one beside slurm.conf]
    #[arg(long, value_name = "FILE")]
    pub mpi_conf: Option<PathBuf>,
    /// This node's name in slurm.conf [default: $SLURMD_NODENAME, or the host's name]
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Run a short step on every node, to compare what they have and to test their links
    #[arg(long, conflicts_with_all = ["conf", "mpi_conf", "node"])]
    pub cluster: bool,
    /// Ask only these nodes [default: those of the caller's job, or all]
    #[arg(long, value_name = "LIST", requires = "cluster")]
    pub nodes: Option<String>,
    /// Options for the srun of --cluster
    #[arg(last = true, value_name = "SRUN_OPTION", requires = "cluster")]
    pub srun_options: Vec<String>,
}

#[derive(Args)]
pub struct Check {
    /// How long a test may take before it counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = value_parser!(u64).range(2..=86400))]
    pub timeout: u64,
}

#[derive(Args)]
pub struct Bench {
    /// How many bytes each rank puts; 0 is a fence without data
    #[arg(long, value_name = "BYTES,...", value_delimiter = ',', default_value = "0,1024,65536")]
    pub sizes: Vec<u32>,
    /// The most fences to time for each size
    #[arg(long, value_name = "COUNT", default_value_t = 20, value_parser = value_parser!(u32).range(1..=1000))]
    pub rounds: u32,
    /// How long one size may take before it counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u64).range(1..=86400))]
    pub timeout: u64,
}

#[derive(Args)]
pub struct Status {
    /// The job, and perhaps one of its steps [default: all the caller's steps]
    #[arg(value_name = "JOB[.STEP]")]
    pub target: Option<Target>,
    /// Show each rank's node, process id, kernel state and CPU use
    #[arg(long)]
    pub ranks: bool,
    /// Sample every rank's stack, and show them as one tree
    #[arg(long)]
    pub stacks: bool,
    /// Also draw that tree into this file
    #[arg(long, value_name = "FILE", requires = "stacks")]
    pub svg: Option<PathBuf>,
    /// Ask again after each pause, until the job ends
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true, default_missing_value = "2")]
    #[arg(value_parser = value_parser!(u64).range(1..=86400))]
    pub watch: Option<u64>,
    /// How long to wait for each answer [default: 5]. With --stacks, the nodes first get this long to sample [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..=86400))]
    pub timeout: Option<u64>,
    /// The name or address at which the nodes reach this host [default: the host's name]
    #[arg(long, value_name = "HOST")]
    pub address: Option<String>,
}

#[derive(Args)]
pub struct Report {
    /// Files that PMIxStepLog or syslog has written; - is the standard input
    #[arg(value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    /// Also plot the start-up times into this SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
}
