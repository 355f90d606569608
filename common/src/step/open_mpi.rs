//! How Open MPI's own names point to a step.

use std::{fs, path::PathBuf};

/// The numbers that Open MPI 4, and 5 and later, give to the job with this namespace.
pub fn job_numbers(namespace: &str) -> [u32; 2] {
    let (name, number) = namespace.rsplit_once('@').unwrap_or((namespace, "0"));
    let hash = one_at_a_time(name);
    let job_in_5 = (hash ^ hash >> 16) << 16 | u32::from(number.parse::<u16>().unwrap_or_default());
    [one_at_a_time(namespace) & !0x8000, job_in_5]
}

/// `MPI_Comm_connect` waits for the name `JOB.RANK:TAG:accept`, which only that job will publish.
pub fn job_that_accepts(key: &[u8]) -> Option<u32> {
    let (process, tag) = str::from_utf8(key).ok()?.strip_suffix(":accept")?.split_once(':')?;
    let (job, rank) = process.split_once('.')?;
    rank.parse::<u32>().and(tag.parse::<u32>()).and(job.parse()).ok()
}

/// Jenkins's hash, from which Open MPI makes its job number.
fn one_at_a_time(text: &str) -> u32 {
    let add_shifted = |hash: u32, bits: u32| hash.wrapping_add(hash << bits);
    let hash = text.bytes().fold(0u32, |hash, byte| {
        let hash = add_shifted(hash.wrapping_add(byte.into()), 10);
        hash ^ hash >> 6
    });
    let hash = add_shifted(hash, 3);
    add_shifted(hash ^ hash >> 11, 15)
}

/// The step's files in `/dev/shm`: `sm_segment.HOST.UID.JOB.LOCAL_RANK`, or `vader_segment` in Open MPI 4.
pub fn segments(namespace: &str, uid: u32) -> Vec<PathBuf> {
    let [job_in_4, job_in_5] = job_numbers(namespace);
    let patterns = [("sm_segment.", job_in_5), ("vader_segment.", job_in_4)]
        .map(|(prefix, job)| (prefix, format!(".{uid}.{job:x}")));
    let is_ours = |file: &str| {
        let stem = file.rsplit_once('.').map_or("", |(stem, _)| stem);
        patterns.iter().any(|(prefix, suffix)| stem.starts_with(prefix) && stem.ends_with(suffix))
    };
    let entries = fs::read_dir("/dev/shm").into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_ours))
        .map(|entry| entry.path())
        .collect()
}
