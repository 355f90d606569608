//! Tests on real Slurm clusters.
