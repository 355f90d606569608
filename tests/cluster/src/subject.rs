//! What is under test: which Debian release, and whose plugin.

use std::env;
use std::path::{Path, PathBuf};

/// A Debian release. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suite {
    Bookworm,
    Trixie,
    Forky,
}

impl Suite {
    pub fn current() -> Self {
        match variable("SUITE").as_deref() {
            None | Some("bookworm") => Self::Bookworm,
            Some("trixie") => Self::Trixie,
            Some("forky") => Self::Forky,
            Some(other) => panic!("SUITE is bookworm, trixie or forky, not {other}"),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bookworm => "bookworm",
            Self::Trixie => "trixie",
            Self::Forky => "forky",
        }
    }

    /// Where `make plugin` leaves its work.
    pub fn plugin(self) -> PathBuf {
        repository().join("target/plugin").join(self.name())
    }
}

/// Whether Slurm's own plugin is under test instead of Fenceline.
pub fn is_stock() -> bool {
    variable("STOCK").is_some()
}

pub fn repository() -> &'static Path {
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest.ancestors().nth(2).expect("this is tests/cluster")
}

/// An empty variable counts as unset, because that is how the Makefile passes one on.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
