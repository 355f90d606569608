//! Waiting for a condition instead of sleeping for a guess.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::subject::variable;

/// `scripts/guest` asks for more, because emulation is slow.
fn patience() -> Duration {
    Duration::from_secs(variable("PATIENCE").map_or(30, |text| text.parse().expect("PATIENCE is in seconds")))
}

/// Repeats `check` until it succeeds, and fails the test with its last complaint if it never does.
#[track_caller]
pub fn wait_for<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + patience();
    loop {
        match check() {
            Ok(value) => return value,
            Err(complaint) if Instant::now() > deadline => {
                panic!("after {:?}, {complaint}", patience())
            }
            Err(_) => sleep(Duration::from_millis(100)),
        }
    }
}
