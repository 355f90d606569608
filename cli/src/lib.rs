//! What the two programs behind the `fenceline` command share, and the subcommands that do not run as ranks.
//! Those that do are in `rank/`.

pub mod arguments;
pub mod doctor;
pub mod output;
mod slurm;
pub mod status;
mod target;
