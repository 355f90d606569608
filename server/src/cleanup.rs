//! Removes what a step has left on a node. It runs as the job's user when the tasks and the server have
//! gone, since `scancel` gives the server no time to do it.

use fenceline_common::step::open_mpi;
use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    thread,
};

/// Removal recurses as deep as a rank has nested its directories, or as descriptors allow.
const DEEP_TREE_STACK: usize = 256 << 20;
const DEEPEST_UNLOCKED: usize = 64;

/// The two directories are emptied. Where the user may not remove the entry itself, slurmstepd does.
pub fn remove_leftovers(namespace: &str, scratch: &Path, directory: &Path) -> Result<(), String> {
    let work = || {
        let segments = open_mpi::segments(namespace, rustix::process::geteuid().as_raw());
        let files = segments.iter().map(|file| (file.as_path(), fs::remove_file(file)));
        let trees = [scratch, directory].into_iter().map(|tree| (tree, remove_tree(tree)));
        let failures = files.chain(trees).filter_map(|(path, removal)| {
            let error = removal.err().filter(|error| error.kind() != io::ErrorKind::NotFound)?;
            Some(format!("cannot remove {}: {error}", path.display()))
        });
        failures.collect::<Vec<_>>()
    };
    let failures = thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(DEEP_TREE_STACK).spawn_scoped(scope, work);
        thread.map_or_else(|_| work(), |thread| thread.join().expect("removal does not panic"))
    });
    if failures.is_empty() { Ok(()) } else { Err(failures.join("; ")) }
}

fn remove_tree(path: &Path) -> io::Result<()> {
    // A step whose start failed over somebody else's directory must leave that alone.
    if fs::symlink_metadata(path)?.uid() != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    fs::remove_dir_all(path).or_else(|_| {
        unlock(path, 0);
        let is_empty = || fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
        fs::remove_dir_all(path).or_else(|error| if is_empty() { Ok(()) } else { Err(error) })
    })
}

/// Ranks may leave directories that even their owner cannot empty.
fn unlock(path: &Path, depth: usize) {
    if depth < DEEPEST_UNLOCKED && fs::symlink_metadata(path).is_ok_and(|entry| entry.is_dir()) {
        let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
        fs::read_dir(path).into_iter().flatten().flatten().for_each(|entry| unlock(&entry.path(), depth + 1));
    }
}
