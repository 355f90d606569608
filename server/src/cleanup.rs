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

/// `remove_dir_all` recurses as deep as a rank has nested its directories, so it gets a large stack.
const DEEP_TREE_STACK: usize = 256 << 20;
/// How deep [`make_removable`] descends.
const DEEPEST_CHMOD: usize = 64;

/// Removes Open MPI's shared-memory files and the step's directories. If the user may not write to a directory's
/// parent, the directory is only emptied, and slurmstepd removes it.
pub fn remove_leftovers(namespace: &str, directories: &[&str]) -> Result<(), String> {
    let work = || {
        let segments = open_mpi::segments(namespace, nix::unistd::geteuid().as_raw());
        let files = segments.iter().map(|file| (file.as_path(), fs::remove_file(file)));
        let trees = directories.iter().map(Path::new).map(|tree| (tree, remove_tree(tree)));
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
    // The step may have failed to start because another user's directory was in the way. That one stays.
    if fs::symlink_metadata(path)?.uid() != nix::unistd::geteuid().as_raw() {
        return Ok(());
    }
    fs::remove_dir_all(path).or_else(|_| {
        make_removable(path, 0);
        let is_empty = || fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
        fs::remove_dir_all(path).or_else(|error| if is_empty() { Ok(()) } else { Err(error) })
    })
}

/// Gives the owner full access to each directory of a tree, since ranks may have taken that away.
fn make_removable(path: &Path, depth: usize) {
    if depth < DEEPEST_CHMOD && fs::symlink_metadata(path).is_ok_and(|entry| entry.is_dir()) {
        let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            make_removable(&entry.path(), depth + 1);
        }
    }
}
