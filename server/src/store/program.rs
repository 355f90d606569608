//! Tells whether Slurm runs the MPI program itself. If so, no wrapper can put a container between it and the server.

use crate::pmix::library::Libpmix;
use fenceline_common::channel::{LocalStep, TaskProgram};
use fenceline_common::step::{Settings, settings::lookup};
use std::{
    ffi::{CStr, OsStr},
    fs,
    mem::MaybeUninit,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

#[derive(Debug, PartialEq, Eq)]
pub enum Client {
    /// It is linked with the very file that the server has loaded.
    SameLibpmix,
    /// It is linked with another libpmix, or with an MPI library that may load any.
    Other,
}

/// `None` unless the tasks' program is linked with an MPI library or libpmix, and runs on the host.
pub fn client(
    program: &TaskProgram,
    step: &LocalStep,
    settings: &Settings,
    libpmix: &Libpmix,
) -> Option<Client> {
    // The SPANK plugin pyxis takes variables in place of its options, and then starts a container.
    if program.variables.iter().any(|(name, _)| name.starts_with("PYXIS_")) {
        return None;
    }
    let variable = |name| lookup(&settings.site_env, name).or(lookup(&program.variables, name));
    let file = find(program.name.as_deref()?, variable("PATH").unwrap_or_default(), &step.working_directory)?;
    // The loader lists the libraries and runs none of their code. What the job preloads is left out, since it is
    // loaded into a wrapper too.
    let listing = Command::new(loader()?)
        .arg("--list")
        .arg(file)
        .env_clear()
        .envs(variable("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)))
        .current_dir(&step.working_directory)
        .stdin(Stdio::null())
        .output()
        .ok()?;
    let listing = String::from_utf8_lossy(&listing.stdout);
    let libraries: Vec<_> = listing.lines().filter_map(library_in).collect();
    let is_preloaded = variable("LD_PRELOAD").is_some_and(|files| files.contains("pmix"));
    match libraries.iter().find(|(name, _)| name.starts_with("libpmix.so")) {
        Some((_, path))
            if !is_preloaded
                && is_same_file(&Path::new(&step.working_directory).join(path), &libpmix.path) =>
        {
            Some(Client::SameLibpmix)
        }
        Some(_) => Some(Client::Other),
        None => libraries.iter().any(|(name, _)| name.starts_with("libmpi.so")).then_some(Client::Other),
    }
}

/// Slurm looks for a name that starts with neither a slash nor a dot along `PATH`, and then in the working directory.
fn find(name: &str, search_path: &str, working_directory: &str) -> Option<PathBuf> {
    let directories = search_path.split(':').filter(|_| !name.starts_with(['/', '.'])).chain([""]);
    let mut files = directories.map(|directory| Path::new(working_directory).join(directory).join(name));
    files.find(|file| fs::metadata(file).is_ok_and(|entry| entry.is_file()))
}

/// The name and the path in a line such as `libm.so.6 => /lib/libm.so.6 (0x7f00)`.
fn library_in(line: &str) -> Option<(&str, &str)> {
    line.trim_start().rsplit_once(" (0x")?.0.split_once(" => ")
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let [a, b] = [a, b].map(|path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino())));
    a.is_some() && a == b
}

/// The dynamic loader of this process.
fn loader() -> Option<PathBuf> {
    let mut about = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills the record when it succeeds, and the name lasts as long as the process.
    unsafe {
        (libc::dladdr(libc::getauxval(libc::AT_BASE) as _, about.as_mut_ptr()) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(about.assume_init().dli_fname).to_bytes()).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_lists_this_programs_libraries() {
        let listing =
            Command::new(loader().unwrap()).arg("--list").arg(std::env::current_exe().unwrap()).output();
        let listing = String::from_utf8(listing.unwrap().stdout).unwrap();
        let (_, path) =
            listing.lines().filter_map(library_in).find(|(name, _)| *name == "libc.so.6").unwrap();
        assert!(Path::new(path).is_file(), "{listing}");
    }

    #[test]
    fn a_path_may_hold_spaces_and_brackets() {
        assert_eq!(
            library_in("\tlibmpi.so.40 => /a (0x b)/libmpi.so.40 (0x7f)"),
            Some(("libmpi.so.40", "/a (0x b)/libmpi.so.40"))
        );
        assert_eq!(library_in("\tlibmpi.so.40 => not found"), None);
    }

    #[test]
    fn a_program_is_found_as_slurm_finds_it() {
        assert_eq!(find("sh", "/nowhere:/bin", "/"), Some("/bin/sh".into()));
        assert_eq!(find("sh", "/nowhere", "/bin"), Some("/bin/sh".into()));
        assert_eq!(find("./sh", "/bin", "/"), None);
        assert_eq!(find("bin", "/", "/"), None);
    }
}
