use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `work`, and turns a panic into the line that fails the step.
pub fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("internal error: {}", crate::step::text::one_line(text.unwrap_or("a panic"), 500))
    })
}
