//! Tells the tests, as `cfg` flags, where they will run. A test that does not apply there carries an `ignore`
//! attribute under such a flag, so that the test runner reports it as ignored, with the reason.
//!
//! - `cluster` is set by `make cluster-test`, and `guest` by `make guest-test`, through `TEST_SITE`.
//! - `suite = "bookworm"` and the like name the Debian release. They are set only with one of the two above.
//! - `slurm_before = "25.05"` is set, likewise, if the Slurm under test is of an earlier series.

use std::{env, fs, path::Path};

fn main() {
    println!("cargo::rerun-if-env-changed=TEST_SITE");
    println!("cargo::rerun-if-env-changed=SUITE");
    println!("cargo::rerun-if-env-changed=SLURM_SOURCE");
    println!(r#"cargo::rustc-check-cfg=cfg(slurm_before, values("25.05"))"#);
    println!("cargo::rustc-check-cfg=cfg(cluster, guest)");
    println!(r#"cargo::rustc-check-cfg=cfg(suite, values("bookworm", "trixie", "forky"))"#);
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let Some(site) = variable("TEST_SITE") else { return };
    assert!(site == "cluster" || site == "guest", "TEST_SITE is cluster or guest, not {site}");
    println!("cargo::rustc-cfg={site}");
    let suite = variable("SUITE").unwrap_or("bookworm".into());
    println!("cargo::rustc-cfg=suite={suite:?}");
    let is_early = match variable("SLURM_SOURCE") {
        Some(source) => version_of(&source).as_str() < "25.05",
        None => suite != "forky",
    };
    if is_early {
        println!(r#"cargo::rustc-cfg=slurm_before="25.05""#);
    }
}

/// A relative path starts at the top of the repository, as it does for make.
fn version_of(slurm_source: &str) -> String {
    let meta = Path::new("../..").join(slurm_source).join("META");
    println!("cargo::rerun-if-changed={}", meta.display());
    let text = fs::read_to_string(&meta).expect("SLURM_SOURCE is a Slurm source tree");
    let version = text.lines().find_map(|line| line.trim().strip_prefix("Version:"));
    version.expect("META has a version").trim().into()
}
