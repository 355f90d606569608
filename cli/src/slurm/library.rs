//! libslurmfull, opened at run time so that one build serves every Slurm.

use anyhow::{Context, Result};
use fenceline::step::hostlist;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{process::Command, ptr, sync::Once};

/// It stays open for the life of the process.
#[derive(Clone)]
pub struct Libslurm {
    library: &'static Library,
    /// Where Slurm's own plugins are too: the default `PluginDir`.
    pub directory: PathBuf,
}

impl Libslurm {
    /// Opens the library that srun uses. Plugins find Slurm's symbols in it, as they do in srun.
    pub fn open() -> Result<Self> {
        let path = linked_by("srun").or_else(|| linked_by("slurmd"));
        let path = path.context("found no srun or slurmd on PATH that links libslurmfull.so")?;
        // Without the last flag, Slurm's calls of its own `error` would reach glibc's, which ends the process.
        // SAFETY: the library's initialisers have no conditions.
        let library = unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_DEEPBIND) }?;
        let directory = path.parent().unwrap_or(Path::new("/")).into();
        Ok(Self { library: Box::leak(Box::new(library)), directory })
    }

    /// Has each node's slurmd write `data` to a socket. Returns the nodes where that failed, as a host list.
    pub fn forward(&self, nodes: &[String], socket: &str, data: &[u8]) -> Result<String> {
        static STARTED: Once = Once::new();
        // SAFETY: this is the function's type in every supported Slurm.
        unsafe {
            let init = self.library.get::<unsafe extern "C" fn(*const c_char)>(b"slurm_init")?;
            STARTED.call_once(|| init(ptr::null()));
        }
        if !socket.contains("%h") {
            return self.forward_to(&hostlist::fold(nodes.iter().map(String::as_str)), socket, data);
        }
        // slurmd would put the node's name in the place of %h, where its spool directory has the host's.
        let mut failed = Vec::new();
        for node in nodes {
            failed.push(self.forward_to(node, &socket.replace("%h", &self.host_of(node)?), data)?);
        }
        failed.retain(|list| !list.is_empty());
        Ok(failed.join(","))
    }

    fn host_of(&self, node: &str) -> Result<String> {
        type GetHostname = unsafe extern "C" fn(*const c_char) -> *const c_char;
        // SAFETY: this is the function's type in every supported Slurm. Its result is null or terminated.
        unsafe {
            let host =
                self.library.get::<GetHostname>(b"slurm_conf_get_hostname")?(CString::new(node)?.as_ptr());
            Ok(if host.is_null() { node.into() } else { CStr::from_ptr(host).to_string_lossy().into() })
        }
    }

    fn forward_to(&self, nodes: &str, socket: &str, data: &[u8]) -> Result<String> {
        type Duplicate = unsafe extern "C" fn(*const c_char) -> *mut c_char;
        type Forward = unsafe extern "C" fn(*mut *mut c_char, *const c_char, u32, *const u8) -> c_int;

        let (nodes, socket, length) = (CString::new(nodes)?, CString::new(socket)?, data.len().try_into()?);
        // SAFETY: these are the functions' types in every supported Slurm. The node list comes from
        // Slurm's allocator, because Slurm replaces it with the list of failures.
        unsafe {
            let duplicate = self.library.get::<Duplicate>(b"slurm_xstrdup")?;
            let forward = self.library.get::<Forward>(b"slurm_forward_data")?;
            let mut list = duplicate(nodes.as_ptr());
            let failed = forward(&mut list, socket.as_ptr(), length, data.as_ptr()) != 0;
            Ok(if failed { CStr::from_ptr(list).to_string_lossy().into() } else { String::new() })
        }
    }

    /// Parses mpi.conf with the keys and types that a plugin declares, as slurmctld and slurmd do when they
    /// start. Returns whether they would accept it. The parser prints its complaints to the standard error.
    pub fn accepts_mpi_conf(&self, plugin: &Library, file: &Path) -> Result<bool> {
        type Options = unsafe extern "C" fn(*mut *mut c_void, *mut c_int);
        type Resize = unsafe extern "C" fn(
            *mut *mut c_void,
            usize,
            usize,
            bool,
            bool,
            *const c_char,
            c_int,
            *const c_char,
        );
        type Create = unsafe extern "C" fn(*const c_void) -> *mut c_void;
        type Parse = unsafe extern "C" fn(*mut c_void, *mut u32, *const c_char, u32, *const c_char) -> c_int;
        /// More than the size of one key's record in any Slurm.
        const RECORD_BYTES: usize = 256;
        const IGNORE_UNKNOWN_KEYS: u32 = 1;

        let (file, here) = (CString::new(file.as_os_str().as_bytes())?, c"fenceline".as_ptr());
        let (mut options, mut count) = (ptr::null_mut(), 0);
        // SAFETY: these are the functions' types in every supported Slurm. Resizing adds the zeros that end the list.
        unsafe {
            plugin.get::<Options>(b"mpi_p_conf_options")?(&mut options, &mut count);
            if count == 0 {
                return Ok(true);
            }
            let resize = self.library.get::<Resize>(b"slurm_xrecalloc")?;
            resize(&mut options, count as usize + 1, RECORD_BYTES, true, false, here, 0, here);
            let table = self.library.get::<Create>(b"slurm_s_p_hashtbl_create")?(options);
            let parse = self.library.get::<Parse>(b"slurm_s_p_parse_file")?;
            Ok(parse(table, ptr::null_mut(), file.as_ptr(), IGNORE_UNKNOWN_KEYS, ptr::null()) == 0)
        }
    }
}

/// Asks the dynamic linker, as `ldd` does.
fn linked_by(program: &str) -> Option<PathBuf> {
    let output = Command::new(program).arg("-V").env("LD_TRACE_LOADED_OBJECTS", "1").output().ok()?;
    String::from_utf8_lossy(&output.stdout).lines().find_map(|line| {
        let (path, _address) = line.trim().strip_prefix("libslurmfull.so => ")?.rsplit_once(" (")?;
        Some(path.into())
    })
}
