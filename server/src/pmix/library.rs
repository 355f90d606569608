//! Finds and opens libpmix.

use crate::sys;
use crate::version::Version;
use fenceline_common::step::settings::LIBRARY_VARIABLE;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use std::{
    ffi::CStr,
    ops::Deref,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

const BUILT_AGAINST: &str = env!("BUILT_AGAINST");
const SONAME: &str = "libpmix.so.2";

/// libpmix, and through it hwloc. It is opened at run time, so one build serves every version.
pub struct Libpmix {
    functions: sys::Library,
    pub version: Version,
    pub path: PathBuf,
}

impl Libpmix {
    /// Without a path, this opens the library that the server was built against, or if that file is missing,
    /// the one that the dynamic loader finds. The library is never closed.
    pub fn open(path: Option<&Path>) -> Result<&'static Self, String> {
        let path = path.unwrap_or_else(|| default_path());
        let cannot_load = |error| format!("cannot load libpmix {} or later: {error}", Version::OLDEST);
        // libpmix's components look for its symbols in the global scope.
        // SAFETY: libpmix's initialisers have no conditions.
        let library = unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL) }.map_err(cannot_load)?;
        // An old version lacks functions, so the version is read first.
        // SAFETY: it has had this type in every version, and returns a static string.
        let banner = unsafe {
            let get = library.get::<unsafe extern "C" fn() -> *const libc::c_char>(b"PMIx_Get_version");
            CStr::from_ptr(get.map_err(cannot_load)?()).to_string_lossy()
        };
        let version =
            Version::parse(&banner).filter(|&version| version >= Version::OLDEST).ok_or_else(|| {
                format!(
                    "{} is \"{banner}\"; Fenceline needs libpmix {} or later",
                    path.display(),
                    Version::OLDEST
                )
            })?;
        // SAFETY: the bindings come from libpmix's header.
        let functions = unsafe { sys::Library::from_library(library) }.map_err(cannot_load)?;
        Ok(Box::leak(Box::new(Self { functions, version, path: path.into() })))
    }

    pub(super) fn check(&self, what: &str, status: sys::pmix_status_t) -> Result<(), String> {
        if status == sys::PMIX_SUCCESS || status == sys::PMIX_OPERATION_SUCCEEDED {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let name = unsafe { CStr::from_ptr(self.PMIx_Error_string(status)) };
        Err(format!("libpmix {} failed to {what}: {}", self.version, name.to_string_lossy()))
    }
}

impl Deref for Libpmix {
    type Target = sys::Library;

    fn deref(&self) -> &sys::Library {
        &self.functions
    }
}

fn default_path() -> &'static Path {
    let built_against = Path::new(BUILT_AGAINST);
    if built_against.exists() { built_against } else { Path::new(SONAME) }
}

/// Opens the first of the site's libraries whose version starts with `wanted`.
pub fn choose_library(site: &[PathBuf], wanted: Option<&[u16]>) -> Result<&'static Libpmix, String> {
    let Some(wanted) = wanted else { return Libpmix::open(site.first().map(PathBuf::as_path)) };
    let mut offered = Vec::new();
    for path in site.iter().map(PathBuf::as_path).chain(site.is_empty().then(default_path)) {
        match version_of(path) {
            Some(version) if version.starts_with(wanted) => return Libpmix::open(Some(path)),
            Some(version) => offered.push(version.to_string()),
            None => offered.push(format!("{} (which cannot be loaded)", path.display())),
        }
    }
    let wanted = wanted.iter().map(u16::to_string).collect::<Vec<_>>().join(".");
    Err(format!("{LIBRARY_VARIABLE} asks for libpmix {wanted}, and the site offers {}", offered.join(", ")))
}

/// Asks a child process, because two builds of libpmix in this one would have to share hwloc and libevent.
fn version_of(path: &Path) -> Option<Version> {
    let output =
        Command::new("/proc/self/exe").arg("version").arg(path).stderr(Stdio::inherit()).output().ok()?;
    Version::parse(&String::from_utf8_lossy(&output.stdout))
}
