//! What the two programs behind the `fenceline` command share, and the subcommands that do not run as ranks.
//! Those that do are in `rank/`.

pub mod arguments;
pub mod doctor;
mod drawing;
pub mod output;
pub mod report;
mod slurm;
pub mod status;
mod target;
