//! Runs jobs on throw-away Slurm clusters, for the tests in `tests/cluster/`.
//!
//! ```no_run
//! use fenceline_cluster_tests::Cluster;
//!
//! let cluster = Cluster::start(4);
//! cluster.srun("-N4 -n8").program("fence", "data 1024").run().assert_ok(8);
//! ```
//!
//! The environment chooses what is tested: `SUITE` is the Debian release, `STOCK=1` takes Slurm's
//! own plugin, and `CLUSTER` starts the clusters' names.

#![forbid(unsafe_code)]

mod cluster;
mod extras;
mod job;
mod leftovers;
mod libpmix;
mod outcome;
mod programs;
mod subject;
mod wait;

pub use cluster::{Builder, Cluster};
pub use job::{Job, Running};
pub use libpmix::Libpmix;
pub use outcome::Outcome;
pub use subject::{Suite, is_stock, repository};
pub use wait::{PROMPTLY, time_since, wait_for};
