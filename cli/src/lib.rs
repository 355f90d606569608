//! The `fenceline` command, less the parts that run as a rank, which are in `rank/`.

pub mod arguments;
pub mod doctor;
pub mod output;
pub mod slurm;
pub mod status;
