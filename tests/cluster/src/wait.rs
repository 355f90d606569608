//! Waiting for a condition instead of sleeping for a guess.

use std::thread::sleep;
use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::subject::variable;

/// Fenceline's line about a death is on srun's stderr within this time of the death.
pub const PROMPTLY: Duration = Duration::from_secs(3);

/// The time that has passed since a moment, which is given as `date +%s.%N` prints it.
#[track_caller]
pub fn time_since(moment: &str) -> Duration {
    let moment = Duration::from_secs_f64(moment.trim().parse().expect("a time in seconds"));
    (UNIX_EPOCH + moment).elapsed().expect("the moment has passed")
}

/// How long [`wait_for`] waits. `scripts/guest` asks for more with `PATIENCE`, because emulation is slow.
fn longest_wait() -> Duration {
    Duration::from_secs(variable("PATIENCE").map_or(30, |text| text.parse().expect("PATIENCE is in seconds")))
}

/// Repeats `check` until it succeeds, and fails the test with its last complaint if it never does.
#[track_caller]
pub fn wait_for<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + longest_wait();
    loop {
        match check() {
            Ok(value) => return value,
            Err(complaint) if Instant::now() > deadline => {
                panic!("after {:?}, {complaint}", longest_wait())
            }
            Err(_) => sleep(Duration::from_millis(100)),
        }
    }
}
