//! Fenceline on real Slurm clusters: one module for each topic. `make cluster-test` runs them.

mod abort;
mod applications;
mod back_to_back;
mod cancel;
mod cleanup;
mod command;
mod containers;
mod description;
mod faulty_build;
mod fence;
mod hierarchy;
mod locality;
mod lost_node;
mod lost_rank;
mod modex;
mod mpi;
mod network;
mod packages;
mod repeats;
mod root;
mod scale;
mod settings;
mod several_steps;
mod sockets;
mod spawn;
mod stall;
mod status;
mod timeout;

mod paused_job;
mod variant;
mod view;
