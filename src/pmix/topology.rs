//! The node's hardware topology. Discovering it is most of a launch's cost, so it is cached in the
//! spool directory, where only root can write.

use super::info::{self, MallocText, c_string};
use super::{Libpmix, sys};
use nix::{
    sys::{signal, wait},
    unistd::{ForkResult, fork},
};
use sha2::{Digest, Sha256};
use std::{
    env,
    ffi::{CStr, OsString},
    fs,
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt, net::UnixStream},
    path::Path,
    ptr,
    sync::OnceLock,
    time::Duration,
};

const CACHE_FILE: &str = "fenceline.topology";
const ONLINE_CPUS: &str = "/sys/devices/system/cpu/online";
const DIGEST_BYTES: usize = 32;
/// A GPU driver may hang.
const DISCOVERY_TIME: Duration = Duration::from_secs(20);
/// The topology is the whole node's, however narrow this step's cgroup is.
const WHOLE_NODE: u32 = sys::HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | sys::HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM;

static SITE_PLUGIN_PATH: OnceLock<Option<OsString>> = OnceLock::new();

/// Call before hwloc's plugins are switched off for this process.
pub fn remember_plugin_path() {
    SITE_PLUGIN_PATH.get_or_init(|| env::var_os("HWLOC_PLUGINS_PATH"));
}

pub struct Topology {
    /// It lives as long as the process.
    pub loaded: sys::pmix_topology_t,
    /// For the ranks. A shared-memory copy would have them complain wherever a container hides its file.
    pub xml: Option<String>,
}

pub fn load(libpmix: &Libpmix, spool: &Path) -> Result<Topology, String> {
    let (cache, fingerprint) = (spool.join(CACHE_FILE), fingerprint(libpmix));
    let digest = |xml: &[u8]| fingerprint.clone().chain_update(xml).finalize();
    let from = |xml: Option<&[u8]>| {
        let loaded = sys::pmix_topology_t {
            source: c"hwloc".as_ptr().cast_mut(),
            topology: open(libpmix, xml)?.cast(),
        };
        Some(Topology { loaded, xml: xml.map(|xml| String::from_utf8_lossy(xml).into()) })
    };
    let cached = fs::read(&cache).unwrap_or_default();
    let fresh = cached.split_at_checked(DIGEST_BYTES).filter(|(stored, xml)| digest(xml)[..] == **stored);
    if let Some(topology) = fresh.and_then(|(_, xml)| from(Some(xml))) {
        return Ok(topology);
    }
    let xml = discover_in_child(libpmix)
        .inspect_err(|error| log::info!("discovering the topology failed: {error}"));
    if let Ok(xml) = &xml {
        let draft = cache.with_extension(format!("topology.{}", std::process::id()));
        let written = fs::OpenOptions::new().write(true).create_new(true).mode(0o644).open(&draft);
        let written = written.and_then(|mut file| file.write_all(&[&digest(xml)[..], xml].concat()));
        if let Err(error) = written.and_then(|()| fs::rename(&draft, &cache)) {
            log::info!("cannot keep {}: {error}", cache.display());
            let _ = fs::remove_file(draft);
        }
    }
    // The last resort lacks what hwloc's plugins find, so ranks are left to look for themselves.
    xml.ok()
        .and_then(|xml| from(Some(&xml)))
        .or_else(|| from(None))
        .ok_or("hwloc cannot discover this node's topology".into())
}

/// Changes with a reboot, with the CPUs, memory nodes and devices that are present, and with hwloc's settings.
fn fingerprint(libpmix: &Libpmix) -> Sha256 {
    let mut digest = Sha256::new_with_prefix(libpmix.version.to_string());
    for file in ["/proc/sys/kernel/random/boot_id", ONLINE_CPUS, "/sys/devices/system/node/online"] {
        digest.update(fs::read(file).unwrap_or_default());
    }
    let buses = ["/sys/bus/pci/devices", "/sys/class/infiniband", "/sys/class/drm"];
    let devices = buses
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten()
        .map(|device| device.path().into_os_string());
    let hwloc_settings = env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"HWLOC_"));
    let mut names: Vec<_> =
        devices.chain(hwloc_settings.map(|(name, value)| [name, value].join("=".as_ref()))).collect();
    names.sort_unstable();
    names.iter().for_each(|name| digest.update(name.as_bytes()));
    digest.update(env::var_os("HWLOC_XMLFILE").and_then(|file| fs::read(file).ok()).unwrap_or_default());
    digest
}

/// Reads `xml`, which ends with a NUL, or else discovers.
fn open(libpmix: &Libpmix, xml: Option<&[u8]>) -> Option<sys::hwloc_topology_t> {
    let mut topology = ptr::null_mut();
    // SAFETY: this is hwloc's documented sequence, and the buffer outlives the load.
    unsafe {
        (libpmix.hwloc_topology_init(&mut topology) == 0).then_some(())?;
        let loaded = xml.is_none_or(|xml| {
            libpmix.hwloc_topology_set_xmlbuffer(topology, xml.as_ptr().cast(), xml.len() as i32) == 0
        }) && libpmix
            .hwloc_topology_set_io_types_filter(topology, sys::HWLOC_TYPE_FILTER_KEEP_IMPORTANT)
            == 0
            && libpmix.hwloc_topology_set_flags(topology, WHOLE_NODE.into()) == 0
            && libpmix.hwloc_topology_load(topology) == 0
            && libpmix.hwloc_topology_allow(
                topology,
                ptr::null(),
                ptr::null(),
                sys::HWLOC_ALLOW_FLAG_ALL.into(),
            ) == 0;
        if !loaded {
            libpmix.hwloc_topology_destroy(topology);
        }
        loaded.then_some(topology)
    }
}

/// hwloc's plugins open GPUs and never close them, so a child does the work. Slurm's main thread,
/// which would reap the child, is the one that runs this.
fn discover_in_child(libpmix: &Libpmix) -> io::Result<Vec<u8>> {
    let (mut reader, mut writer) = UnixStream::pair()?;
    reader.set_read_timeout(Some(DISCOVERY_TIME))?;
    // SAFETY: the child uses only the C library, which is made safe across a fork, and leaves by `_exit`.
    let child = match unsafe { fork() }? {
        ForkResult::Parent { child } => child,
        // SAFETY: the child has one thread, and hwloc's buffer holds `length` bytes.
        ForkResult::Child => unsafe {
            match SITE_PLUGIN_PATH.get().and_then(Option::as_ref) {
                Some(path) => {
                    libc::setenv(c"HWLOC_PLUGINS_PATH".as_ptr(), c_string(path.as_bytes()).as_ptr(), 1)
                }
                None => libc::unsetenv(c"HWLOC_PLUGINS_PATH".as_ptr()),
            };
            let (mut xml, mut length) = (ptr::null_mut(), 0);
            if open(libpmix, None).is_some_and(|topology| {
                libpmix.hwloc_topology_export_xmlbuffer(topology, &mut xml, &mut length, 0) == 0
            }) {
                let _ = writer.write_all(info::slice(xml.cast(), length as usize));
            }
            libc::_exit(0)
        },
    };
    drop(writer);
    let mut xml = Vec::new();
    let result = reader.read_to_end(&mut xml);
    let _ = signal::kill(child, signal::SIGKILL);
    // A child that is stuck in a driver is left for Slurm to reap.
    let _ = wait::waitpid(child, result.is_err().then_some(wait::WaitPidFlag::WNOHANG));
    result?;
    if xml.last() == Some(&0) { Ok(xml) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// Where a rank runs, in libpmix's notations.
pub struct Binding {
    pub cpuset: String,
    pub locality: String,
    pub packages: String,
}

/// `cpus` is a list such as `0-3,8`. `None` if the rank may run anywhere on a node of several packages:
/// it would seem to share a socket with everyone.
pub fn binding(libpmix: &Libpmix, cpus: &str) -> Option<Binding> {
    let cpuset = format!("hwloc:{cpus}");
    let (mut parsed, mut locality) = (sys::pmix_cpuset_t::default(), ptr::null_mut());
    // SAFETY: libpmix allocates both parts of the set and the string, and leaves them to us.
    let locality = unsafe {
        if libpmix.PMIx_Parse_cpuset_string(c_string(&*cpuset).as_ptr(), &mut parsed) == sys::PMIX_SUCCESS {
            libpmix.PMIx_server_generate_locality_string(&parsed, &mut locality);
            libpmix.hwloc_bitmap_free(parsed.bitmap.cast());
            libc::free(parsed.source.cast());
        }
        MallocText::own(locality)
    }?;
    let locality = CStr::to_string_lossy(locality.as_c_str()).into_owned();
    let packages = locality.split(':').find(|level| level.starts_with("SK")).unwrap_or_default().to_owned();
    let is_unbound = packages.contains(['-', ','])
        && fs::read_to_string(ONLINE_CPUS).is_ok_and(|online| online.trim() == cpus);
    (!is_unbound).then_some(Binding { cpuset, locality, packages })
}
