//! libpmix takes its settings from slurmstepd's own environment. That holds the site's choices, from
//! slurmd and `PMIxEnv`, and nothing of the job's but a debug level.

use super::{Version, topology};
use crate::step::Settings;
use std::{
    env,
    ffi::OsStr,
    io::{self, BufRead, BufReader, Read},
    os::fd::IntoRawFd,
    path::Path,
    thread,
};

const MOST_DEBUG_LINES: usize = 20_000;
const LONGEST_DEBUG_LINE: u64 = 1000;

fn set(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: libpmix's thread has not started, and Slurm's do not use the environment meanwhile.
    unsafe { env::set_var(name, value) }
}

/// Returns whether the store in force makes files of its own.
pub fn configure(settings: &Settings, version: Version, ranks: u32, directory: &Path) -> bool {
    for (name, value) in &settings.site_env {
        set(name, value);
    }
    topology::remember_plugin_path();
    let unless_chosen = [
        ("PMIX_MCA_gds", version.store_for(ranks)),
        // Every client has this method, and it needs no munge socket in a container.
        ("PMIX_MCA_psec", "native"),
        // hwloc's plugins open GPUs and displays; discovery runs in a process of its own.
        ("HWLOC_PLUGINS_PATH", ""),
    ];
    for (name, value) in unless_chosen.into_iter().filter(|(name, _)| env::var_os(name).is_none()) {
        set(name, value);
    }
    // Sensors would have root watch files that a rank names.
    set("PMIX_MCA_psensor", "^file,heartbeat");
    // These would have root write a rank's text to the system's log, or mail it.
    set("PMIX_MCA_plog", "^syslog,smtp");
    // A fence within one node must be seen too, and a death at once, for the rules on lost ranks.
    set("PMIX_MCA_pmix_server_fence_localonly_opt", "0");
    set("PMIX_MCA_pmix_event_caching_window", "0");
    if settings.debug > 0 {
        log_debug_output(settings.debug)
            .unwrap_or_else(|error| log::info!("cannot log libpmix's output: {error}"));
    }
    let store_makes_files = env::var("PMIX_MCA_gds").as_deref() != Ok("hash");
    if store_makes_files {
        set("TMPDIR", directory);
    }
    store_makes_files
}

/// Stock has libpmix write a file under `/tmp`, as root, by a name that anyone can foresee.
fn log_debug_output(level: u32) -> io::Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut reader = BufReader::new(reader);
    thread::Builder::new().name("fenceline-debug".into()).spawn(move || {
        for _ in 0..MOST_DEBUG_LINES {
            let mut line = Vec::new();
            match reader.by_ref().take(LONGEST_DEBUG_LINE).read_until(b'\n', &mut line) {
                Ok(1..) => log::info!("libpmix: {}", String::from_utf8_lossy(&line)),
                _ => break,
            }
        }
        let _ = io::copy(&mut reader, &mut io::sink());
    })?;
    set("PMIX_OUTPUT_STDERR_FD", writer.into_raw_fd().to_string());
    set("PMIX_DEBUG", level.to_string());
    Ok(())
}
