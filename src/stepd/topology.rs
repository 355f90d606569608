//! The node's hardware topology.
//!
//! Discovering the topology is most of a launch's cost, so it is cached in the spool directory, where only root
//! can write. The file holds a digest of the node's fingerprint and the XML, and then the XML, which is empty
//! after a failed discovery.

use super::programs::{self, Programs};
use crate::durations::{TOPOLOGY_FAILURE_KEPT, TOPOLOGY_TIMEOUT};
use sha2::{Digest, Sha256};
use std::{
    fs,
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt, fs::OpenOptionsExt, process::ExitStatusExt},
    path::Path,
};

const CACHE_FILE: &str = "fenceline.topology";
const DIGEST_BYTES: usize = 32;
/// Goes up when `fenceline-topology` comes to describe the same node differently.
const CACHE_VERSION: u8 = 2;

/// `library` is the site's default libpmix, whose hwloc is used. `None` if discovery has failed.
pub fn cached_topology(programs: &Programs, spool: &Path, library: Option<&Path>) -> Option<String> {
    let (cache, fingerprint) = (spool.join(CACHE_FILE), fingerprint(programs, library));
    let digest = |xml: &[u8]| fingerprint.clone().chain_update(xml).finalize();
    let cached = fs::read(&cache).unwrap_or_default();
    let is_recent = || {
        let age =
            fs::metadata(&cache).and_then(|entry| entry.modified()).ok().and_then(|at| at.elapsed().ok());
        age.is_some_and(|age| age < TOPOLOGY_FAILURE_KEPT)
    };
    let xml = match cached.split_at_checked(DIGEST_BYTES) {
        Some((stored, xml)) if digest(xml)[..] == *stored && (!xml.is_empty() || is_recent()) => {
            log::debug!("the topology is read from the cache");
            xml.to_vec()
        }
        _ => {
            log::debug!("the topology is not in the cache, and its discovery starts");
            let xml = discover(programs, library)?;
            log::debug!("the topology's discovery ends, with {} bytes", xml.len());
            if let Err(error) = replace(&cache, &[&digest(&xml)[..], &xml].concat()) {
                log::info!("cannot keep {}: {error}", cache.display());
            }
            xml
        }
    };
    String::from_utf8(xml).ok().filter(|xml| !xml.is_empty())
}

/// Returns the XML, which is empty after a failure. `None` means that the step was cancelled meanwhile,
/// which is not to be cached.
fn discover(programs: &Programs, library: Option<&Path>) -> Option<Vec<u8>> {
    let mut command = programs.topology();
    command.args(library);
    let cause = match programs::run(command, &[], TOPOLOGY_TIMEOUT) {
        Ok(finished) => match finished.status {
            Some(status) if status.signal() == Some(libc::SIGKILL) => return None,
            Some(status) if !status.success() => format!("{status} {}", finished.errors),
            _ if finished.output.is_empty() => format!("it printed nothing {}", finished.errors),
            _ => return Some(finished.output),
        },
        Err(error) => error.to_string(),
    };
    log::info!("discovering the topology failed, and is not tried again for an hour: {cause}");
    Some(Vec::new())
}

fn replace(cache: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = cache.with_extension(format!("topology.{}", std::process::id()));
    let file = fs::OpenOptions::new().write(true).create_new(true).mode(0o644).open(&draft);
    let outcome = file.and_then(|mut file| file.write_all(contents)).and_then(|()| fs::rename(&draft, cache));
    if outcome.is_err() {
        let _ = fs::remove_file(draft);
    }
    outcome
}

/// Changes with a reboot, with the CPUs, memory nodes and devices that are present, with hwloc's settings, and
/// with the site's library.
fn fingerprint(programs: &Programs, library: Option<&Path>) -> Sha256 {
    let mut digest = Sha256::new_with_prefix(library.unwrap_or(Path::new("")).as_os_str().as_bytes());
    digest.update([CACHE_VERSION]);
    digest.update(
        library.and_then(|library| fs::metadata(library).ok()).map_or(0, |file| file.mtime()).to_be_bytes(),
    );
    for file in [
        "/proc/sys/kernel/random/boot_id",
        "/sys/devices/system/cpu/online",
        "/sys/devices/system/node/online",
    ] {
        digest.update(fs::read(file).unwrap_or_default());
    }
    let buses = ["/sys/bus/pci/devices", "/sys/class/infiniband", "/sys/class/drm"];
    let devices = buses.into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut names: Vec<_> = devices.map(|device| device.path().into_os_string()).collect();
    names.sort_unstable();
    for name in names {
        digest.update(name.as_bytes());
    }
    for (name, value) in
        programs.environment.iter().filter(|(name, _)| name.as_bytes().starts_with(b"HWLOC_"))
    {
        digest.update([name.as_bytes(), value.as_bytes()].join(&b'='));
        if name == "HWLOC_XMLFILE" {
            digest.update(fs::read(value).unwrap_or_default());
        }
    }
    digest
}
