//! Keeps the server's heap small, since it counts against the job's memory for as long as the step runs.

use std::sync::Once;

/// With one arena, libpmix's thread reuses the megabytes that the main thread frees once the step is described.
pub fn use_one_arena() {
    // SAFETY: `mallopt` has no preconditions.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives the kernel the free pages that the start-up has left between live data. Only the first call does so,
/// because later collectives use their pages again.
pub fn trim_once() {
    static TRIMMED: Once = Once::new();
    // SAFETY: `malloc_trim` has no preconditions.
    TRIMMED.call_once(|| _ = unsafe { libc::malloc_trim(0) });
}
