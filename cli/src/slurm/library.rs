//! libslurmfull, opened at run time so that one build serves every Slurm.

use anyhow::{Context, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use std::ffi::{CStr, CString, c_char, c_int};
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
        // SAFETY: the library's initialisers have no conditions.
        let library = unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL) }?;
        let directory = path.parent().unwrap_or(Path::new("/")).into();
        Ok(Self { library: Box::leak(Box::new(library)), directory })
    }

    /// Has each node's slurmd write `data` to a socket. Returns the nodes where that failed, folded.
    pub fn forward(&self, nodes: &str, socket: &str, data: &[u8]) -> Result<String> {
        type Init = unsafe extern "C" fn(*const c_char);
        type Duplicate = unsafe extern "C" fn(*const c_char) -> *mut c_char;
        type Forward = unsafe extern "C" fn(*mut *mut c_char, *const c_char, u32, *const u8) -> c_int;
        static STARTED: Once = Once::new();

        let (nodes, socket, length) = (CString::new(nodes)?, CString::new(socket)?, data.len().try_into()?);
        // SAFETY: these are the functions' types in every supported Slurm. The node list comes from
        // Slurm's allocator, because Slurm replaces it with the list of failures.
        unsafe {
            let init = self.library.get::<Init>(b"slurm_init")?;
            let duplicate = self.library.get::<Duplicate>(b"slurm_xstrdup")?;
            let forward = self.library.get::<Forward>(b"slurm_forward_data")?;
            STARTED.call_once(|| init(ptr::null()));
            let mut list = duplicate(nodes.as_ptr());
            let failed = forward(&mut list, socket.as_ptr(), length, data.as_ptr()) != 0;
            Ok(if failed { CStr::from_ptr(list).to_string_lossy().into() } else { String::new() })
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
