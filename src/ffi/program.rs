//! Gives a task of a spawned step its program, directory and variables. This runs in the forked task, as the
//! job's user.

use super::{abi, host::Host};
use crate::step::Rank;
use crate::wire::Program;
use nix::unistd::{AccessFlags, access};
use std::{
    env,
    ffi::{CString, OsStr},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

fn c_string(bytes: &[u8]) -> io::Result<CString> {
    Ok(CString::new(bytes)?)
}

/// `job_path` is the job's `PATH`, which the program's own variables may replace.
pub fn prepare(
    program: &Program,
    rank: Rank,
    job_path: &str,
    host: &Host,
    environment: abi::fenceline_environment,
) -> io::Result<()> {
    let variables =
        program.environment.iter().filter_map(|pair| Some(pair.split_at(memchr::memchr(b'=', pair)?)));
    let mut path = job_path.as_bytes();
    for (name, value) in variables.map(|(name, rest)| (name, &rest[1..])) {
        environment.assign(&c_string(name)?, Some(&c_string(value)?));
        if name == b"PATH" {
            path = value;
        }
    }
    if !program.directory.is_empty() {
        env::set_current_dir(OsStr::from_bytes(&program.directory))?;
        environment.assign(c"PWD", Some(&c_string(env::current_dir()?.as_os_str().as_bytes())?));
    }
    let file = find(Path::new(OsStr::from_bytes(&program.command)), OsStr::from_bytes(path))?;
    let arguments = program.argv.iter().skip(1).map(Vec::as_slice);
    let argv = [file.as_os_str().as_bytes()]
        .into_iter()
        .chain(arguments)
        .map(c_string)
        .collect::<io::Result<_>>()?;
    if host.set_command(rank, argv) { Ok(()) } else { Err(io::ErrorKind::Unsupported.into()) }
}

/// As `mpirun` does: a bare name is looked for in `PATH`, and then in the working directory.
fn find(command: &Path, path: &OsStr) -> io::Result<PathBuf> {
    let runnable = |file: PathBuf| {
        access(&file, AccessFlags::X_OK)?;
        if file.is_file() {
            std::path::absolute(file)
        } else {
            Err(io::Error::from_raw_os_error(libc::EISDIR))
        }
    };
    let is_bare = !command.as_os_str().as_bytes().contains(&b'/');
    let in_path = env::split_paths(path)
        .filter(|_| is_bare)
        .find_map(|directory| runnable(directory.join(command)).ok());
    in_path.map_or_else(|| runnable(command.into()), Ok)
}
