use super::{Version, sys};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use std::{ffi::CStr, ops::Deref, sync::OnceLock};

pub(super) const SONAME: &str = "libpmix.so.2";

/// libpmix, and through it hwloc. It is opened at run time, so one build serves every version.
pub struct Libpmix {
    functions: sys::Library,
    pub version: Version,
}

impl Libpmix {
    /// The library stays open for the life of the process.
    pub fn open() -> Result<&'static Self, String> {
        static OPENED: OnceLock<Result<Libpmix, String>> = OnceLock::new();
        OPENED.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, String> {
        // SAFETY: libpmix's initialisers have no conditions, and the bindings come from its header.
        // Its own components look for its symbols in the global scope.
        let functions = unsafe {
            Library::open(Some(SONAME), RTLD_LAZY | RTLD_GLOBAL)
                .and_then(|library| sys::Library::from_library(library))
        };
        let functions = functions
            .map_err(|error| format!("cannot load {SONAME} {} or later: {error}", Version::OLDEST))?;
        // SAFETY: it returns a static string.
        let banner = unsafe { CStr::from_ptr(functions.PMIx_Get_version()) }.to_string_lossy();
        match Version::parse(&banner) {
            Some(version) if version >= Version::OLDEST => Ok(Self { functions, version }),
            _ => Err(format!("{SONAME} is \"{banner}\"; Fenceline needs {} or later", Version::OLDEST)),
        }
    }

    pub(super) fn check(&self, what: &str, status: sys::pmix_status_t) -> Result<(), String> {
        if status == sys::PMIX_SUCCESS || status == sys::PMIX_OPERATION_SUCCEEDED {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let name = unsafe { CStr::from_ptr(self.PMIx_Error_string(status)) };
        Err(format!("libpmix failed to {what}: {}", name.to_string_lossy()))
    }
}

impl Deref for Libpmix {
    type Target = sys::Library;

    fn deref(&self) -> &sys::Library {
        &self.functions
    }
}
