//! libpmix takes its settings from this process's environment. That holds the site's choices, from slurmd
//! and `PMIxEnv`, and nothing of the job's but a debug level.

use crate::store::Store;
use std::{env, ffi::OsStr, path::Path};

fn set(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: no other thread has started.
    unsafe { env::set_var(name, value) }
}

pub fn configure(store: &Store, directory: &Path) {
    let unless_chosen = [
        ("PMIX_MCA_gds", store.modules),
        // libpmix 5 and 6 guess the size of their store, and abort if it fills. Unused pages cost nothing.
        ("PMIX_MCA_gds_shmem2_segment_size_multiplier", "16"),
        // Every client has this security method, and it needs no munge socket in a container.
        ("PMIX_MCA_psec", "native"),
        // hwloc's plugins open GPUs and displays; discovery runs in a program of its own.
        ("HWLOC_PLUGINS_PATH", ""),
    ];
    for (name, value) in unless_chosen.into_iter().filter(|(name, _)| env::var_os(name).is_none()) {
        set(name, value);
    }
    // To judge a lost rank, the engine must hear of fences within one node too, and of each death at once.
    set("PMIX_MCA_pmix_server_fence_localonly_opt", "0");
    set("PMIX_MCA_pmix_event_caching_window", "0");
    // The settings in the user's home are for their clients, and a home may be slow to mount.
    set("HOME", directory);
    // libpmix 5 and 6 make their store's files here.
    set("TMPDIR", store.directory.as_deref().unwrap_or(directory));
}

pub fn store_is_hash() -> bool {
    env::var("PMIX_MCA_gds").as_deref() == Ok("hash")
}

pub fn store_is_ds21() -> bool {
    env::var("PMIX_MCA_gds").is_ok_and(|modules| modules.starts_with("ds21"))
}
