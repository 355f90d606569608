use super::{Version, dictionary, sys};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL};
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
        let cannot_load = |error| format!("cannot load {SONAME} {} or later: {error}", Version::OLDEST);
        // SAFETY: libpmix's initialisers have no conditions.
        let open = |scope| unsafe { Library::open(Some(SONAME), RTLD_LAZY | scope) }.map_err(cannot_load);
        // SAFETY: the bindings come from libpmix's header.
        let functions = unsafe { sys::Library::from_library(open(RTLD_LOCAL)?) }.map_err(cannot_load)?;
        // SAFETY: it returns a static string.
        let banner = unsafe { CStr::from_ptr(functions.PMIx_Get_version()) }.to_string_lossy();
        let version =
            Version::parse(&banner).filter(|&version| version >= Version::OLDEST).ok_or_else(|| {
                format!("{SONAME} is \"{banner}\"; Fenceline needs {} or later", Version::OLDEST)
            })?;
        if version.dictionary_is_known() {
            dictionary::stand_in_front();
        }
        // Its own components look for its symbols in the global scope.
        open(RTLD_GLOBAL)?;
        Ok(Self { functions, version })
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
