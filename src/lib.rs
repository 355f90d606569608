//! Fenceline.
