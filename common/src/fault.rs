//! Panics on demand, for the tests. The shipped library is built without `test-faults`, and has no such switch.

/// Panics if this host's `/run/fenceline-panic` names `place`.
#[cfg(feature = "test-faults")]
pub fn panic_if_asked(place: &str) {
    let asked = std::fs::read_to_string("/run/fenceline-panic").unwrap_or_default();
    assert!(asked != place, "the test asked for a panic in {place:?}");
}

#[cfg(not(feature = "test-faults"))]
pub fn panic_if_asked(_place: &str) {}
