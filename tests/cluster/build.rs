//! Tells the tests, as `cfg` flags, where they will run. A test that does not apply there carries an `ignore`
//! attribute under such a flag, so that the test runner reports it as ignored, with the reason.
//!
//! - `cluster` is set by `make cluster-test`, and `guest` by `make guest-test`, through `TEST_SITE`.
//! - `suite = "bookworm"` and the like name the Debian release. They are set only with one of the two above.

use std::env;

fn main() {
    println!("cargo::rerun-if-env-changed=TEST_SITE");
    println!("cargo::rerun-if-env-changed=SUITE");
    println!("cargo::rustc-check-cfg=cfg(cluster, guest)");
    println!(r#"cargo::rustc-check-cfg=cfg(suite, values("bookworm", "trixie", "forky"))"#);
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let Some(site) = variable("TEST_SITE") else { return };
    assert!(site == "cluster" || site == "guest", "TEST_SITE is cluster or guest, not {site}");
    println!("cargo::rustc-cfg={site}");
    println!("cargo::rustc-cfg=suite={:?}", variable("SUITE").unwrap_or("bookworm".into()));
}
