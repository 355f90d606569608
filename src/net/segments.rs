//! Open MPI leaves its files in `/dev/shm` for the PMIx server to delete. libpmix would do that as root,
//! for any path that a rank names, so they are found here by their names instead.

use crate::step::open_mpi;
use std::{fs, path::PathBuf};

/// The step's segments: `sm_segment.HOST.UID.JOB.LOCAL_RANK`, or `vader_segment` in Open MPI 4.
pub fn left_by(namespace: &str, uid: u32) -> Vec<PathBuf> {
    let [job_in_4, job_in_5] = open_mpi::job_numbers(namespace);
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
