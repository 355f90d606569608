//! libpmix takes its settings from this process's environment. That holds the site's choices, from slurmd
//! and `PMIxEnv`, and nothing of the job's but a debug level.

use crate::version::Version;
use std::{env, ffi::OsStr, path::Path};

/// Describing a rank costs libpmix about 14 µs and 7 kB. In larger steps only local ranks are
/// described one by one; the node and process maps still give every rank's host.
pub(super) const LARGE_STEP: u32 = 4096;

fn set(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: no other thread has started.
    unsafe { env::set_var(name, value) }
}

pub fn configure(version: Version, ranks: u32, directory: &Path) {
    let unless_chosen = [
        ("PMIX_MCA_gds", store_for(version, ranks)),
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
    set("TMPDIR", directory);
}

pub fn store_is_hash() -> bool {
    env::var("PMIX_MCA_gds").as_deref() == Ok("hash")
}

/// `hash` is the fastest for ordinary steps, needs no files, and is the one store that clients of every
/// version share. It gives each client its own copy of the job's description, though, so large steps use
/// the shared-memory store of libpmix 5. From libpmix 6 on, that store also holds fence data, and aborts when
/// it fills.
fn store_for(version: Version, ranks: u32) -> &'static str {
    if version.major() == 5 && ranks > LARGE_STEP { "shmem2,shmem,hash" } else { "hash" }
}
