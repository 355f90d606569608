use serde::{Deserialize, Serialize};
use std::fmt;

/// How a round's data travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    Tree,
    Ring,
    Bruck,
    /// A binary tree that enters each switch once. A wide one would have its leaders send large data many times over.
    SwitchTree,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tree => "tree",
            Self::SwitchTree => "tree of switches",
            Self::Ring => "ring",
            Self::Bruck => "bruck",
        })
    }
}
