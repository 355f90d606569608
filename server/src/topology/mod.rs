//! The node's hardware, through hwloc.

use crate::pmix::info::{self, MallocText, c_string};
use crate::pmix::library::Libpmix;
use crate::sys;
use std::{collections::HashSet, ffi::CStr, fs::File, os::fd::AsRawFd, path::Path, ptr};

/// hwloc's components that ask a GPU's driver. Those see only the GPUs of the job in whose cgroup they run, and number
/// them from 0, while all the node's jobs share the result. Every GPU is still there as a PCI device, from sysfs.
const GPU_COMPONENTS: [&CStr; 6] = [c"cuda", c"nvml", c"rsmi", c"levelzero", c"opencl", c"gl"];
/// The topology is the whole node's, however narrow this step's cgroup is.
const WHOLE_NODE: u32 = sys::HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | sys::HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM;
const CANNOT_DISCOVER: &str = "hwloc cannot discover this node's topology";

pub fn discover_as_xml(libpmix: &Libpmix) -> Result<String, String> {
    let topology = open(libpmix, None).ok_or(CANNOT_DISCOVER)?;
    let (mut xml, mut length) = (ptr::null_mut(), 0);
    // SAFETY: hwloc's buffer is a terminated string, which lasts as long as the process.
    unsafe {
        match libpmix.hwloc_topology_export_xmlbuffer(topology, &mut xml, &mut length, 0) {
            0 => Ok(info::c_str(xml).to_string_lossy().into()),
            _ => Err(CANNOT_DISCOVER.into()),
        }
    }
}

/// Loads the topology from `xml`, or discovers it if there is none or it cannot be read. The topology lives as
/// long as the process. The XML is returned only if it was used: discovery in this process lacks the devices
/// that hwloc's plugins find, so its result is not passed on, and ranks then discover for themselves.
pub(crate) fn load(
    libpmix: &Libpmix,
    xml: Option<String>,
) -> Result<(sys::pmix_topology_t, Option<String>), String> {
    let from_xml = xml.as_deref().and_then(|xml| open(libpmix, Some(c_string(xml).as_bytes_with_nul())));
    let (topology, xml) = match from_xml {
        Some(topology) => (topology, xml),
        None => (open(libpmix, None).ok_or(CANNOT_DISCOVER)?, None),
    };
    Ok((sys::pmix_topology_t { source: c"hwloc".as_ptr().cast_mut(), topology: topology.cast() }, xml))
}

/// Writes the topology to `path` in the form that a process maps and need not parse. Returns the address at which
/// it must be mapped, and its length.
pub(crate) fn share(
    libpmix: &Libpmix,
    topology: &sys::pmix_topology_t,
    path: &Path,
) -> Option<(usize, usize)> {
    // This is far from a program, its heap and libraries, and the middle of the address space, where libpmix maps
    // its store. A rank that has something else there reads the XML.
    const ADDRESS: u64 = 0x2000_0000_0000;
    let (address, mut length) = (usize::try_from(ADDRESS).ok()?, 0);
    let (topology, file) = (topology.topology.cast(), File::create_new(path).ok()?);
    // SAFETY: hwloc maps the file only where nothing else is, and unmaps it again.
    let is_written = unsafe {
        libpmix.hwloc_shmem_topology_get_length(topology, &mut length, 0) == 0
            && libpmix.hwloc_shmem_topology_write(topology, file.as_raw_fd(), 0, address as _, length, 0) == 0
    };
    is_written.then_some((address, length))
}

/// Loads a topology from `xml`, which must end with a NUL. Without `xml`, hwloc discovers it.
fn open(libpmix: &Libpmix, xml: Option<&[u8]>) -> Option<sys::hwloc_topology_t> {
    let mut topology = ptr::null_mut();
    // SAFETY: this is hwloc's documented sequence, and the buffer outlives the load.
    unsafe {
        if libpmix.hwloc_topology_init(&mut topology) != 0 {
            return None;
        }
        for name in GPU_COMPONENTS {
            // This fails only for a component that is not installed.
            libpmix.hwloc_topology_set_components(
                topology,
                sys::HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST.into(),
                name.as_ptr(),
            );
        }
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

/// Where a rank runs, in libpmix's notations.
pub(crate) struct Binding {
    pub cpuset: String,
    pub locality: String,
    pub packages: String,
}

impl Binding {
    pub fn spans_packages(&self) -> bool {
        self.packages.contains(['-', ','])
    }
}

/// How many CPUs the lists, such as `0-3,8`, have between them.
pub(crate) fn count_cpus<'a>(lists: impl Iterator<Item = &'a str>) -> usize {
    let cpus_in = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    HashSet::<u32>::from_iter(lists.flat_map(|list| list.split(',')).filter_map(cpus_in).flatten()).len()
}

/// `cpus` is a list such as `0-3,8`.
pub(crate) fn binding(libpmix: &Libpmix, cpus: &str) -> Option<Binding> {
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
    Some(Binding { cpuset, locality, packages })
}
