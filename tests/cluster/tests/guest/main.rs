//! Fenceline on nodes that are set up as a production site's: cgroup v2, core and memory limits, and a
//! private `/tmp` and `/dev/shm` for each job. `make guest-test` runs these tests in a QEMU guest.

mod ending;
mod failed_launch;
mod jobs;
mod locality;
mod private_tmp;
mod server;
mod signals;
mod site;
mod stacks;
mod wait_for_children;
