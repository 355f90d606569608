//! Waiting for a condition instead of sleeping for a guess.

use std::thread::sleep;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(30);

/// Repeats `check` until it succeeds, and fails the test with its last complaint if it never does.
#[track_caller]
pub fn wait_for<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match check() {
            Ok(value) => return value,
            Err(complaint) if Instant::now() > deadline => {
                panic!("after {PATIENCE:?}, {complaint}")
            }
            Err(_) => sleep(Duration::from_millis(100)),
        }
    }
}
