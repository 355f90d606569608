//! Fenceline on real Slurm clusters: one module for each topic. `make cluster-test` runs them.

mod abort;
mod applications;
mod back_to_back;
mod cleanup;
mod command;
mod containers;
mod description;
mod fence;
mod locality;
mod modex;
mod mpi;
mod packages;
mod repeats;
mod settings;
mod status;
mod timeout;

mod variant;
mod view;
