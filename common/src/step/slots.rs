//! A job's slots, one for each CPU.

pub const VARIABLE: &str = "SLURM_JOB_CPUS_PER_NODE";

/// The sum of that variable's value, such as `4(x2),8`.
pub fn total(cpus_per_node: &str) -> Option<u32> {
    cpus_per_node.split(',').try_fold(0u32, |sum, run| {
        let (count, times) = run.strip_suffix(')').and_then(|run| run.split_once("(x")).unwrap_or((run, "1"));
        sum.checked_add(count.parse::<u32>().ok()?.checked_mul(times.parse().ok()?)?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_add_up() {
        assert_eq!(["2(x2),1", "2(x4000000000)", ""].map(total), [Some(5), None, None]);
    }
}
