//! The step's two directories. Root acts only where the administrator points; wherever the user has a
//! say, the work is done with the user's own rights, so a link can lead nowhere new.

use super::segments;
use crate::step::{Settings, StepId, text::one_line};
use rustix::fs::{Gid, Mode, OFlags, Uid};
use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

/// Removal recurses as deep as a rank has nested its directories, or as descriptors allow.
const DEEP_TREE_STACK: usize = 256 << 20;
/// On a shared file system, another node may have made the directory and not yet given it away.
const HANDOVER_TIME: Duration = Duration::from_secs(1);

/// The job's user.
#[derive(Clone, Debug)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Owner {
    /// Runs `work` on a thread that has the user's rights to files, and no others.
    fn act<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        if rustix::process::geteuid().as_raw() == self.uid {
            return work();
        }
        let as_user = || {
            rustix::thread::set_thread_groups(
                &self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>(),
            )?;
            rustix::thread::set_thread_res_gid(None, Gid::from_raw(self.gid), None)?;
            rustix::thread::set_thread_res_uid(None, Uid::from_raw(self.uid), None)?;
            work()
        };
        let dumpable = rustix::process::dumpable_behavior()?;
        let result = thread::scope(|scope| {
            thread::Builder::new()
                .stack_size(DEEP_TREE_STACK)
                .spawn_scoped(scope, as_user)?
                .join()
                .unwrap_or_else(|_| Err(io::Error::other("a panic")))
        });
        // Changing ids switches off the whole process's core dumps.
        let _ = rustix::process::set_dumpable_behavior(dumpable);
        result
    }
}

/// Removes both directories when dropped.
pub struct Directories {
    /// libpmix's own. The user can reach files in it by name, but neither list nor change it.
    pub server: PathBuf,
    pub scratch_base: PathBuf,
    /// The ranks' `PMIX_NSDIR`.
    pub scratch: PathBuf,
    scratch_made: bool,
    namespace: Option<String>,
    base_from_job: bool,
    owner: Owner,
}

impl Directories {
    /// The names are stock's, which container hooks rely on.
    pub fn create(
        spool: &Path,
        tmp_fs: &Path,
        settings: &Settings,
        job: u32,
        step: StepId,
        owner: &Owner,
    ) -> Result<Self, String> {
        let scratch_base = settings.scratch_base.as_deref().unwrap_or(tmp_fs).to_owned();
        let mut made = Self {
            server: spool.join(format!("pmix.{job}.{step}")),
            scratch: scratch_base.join(format!("spmix_appdir_{}_{job}.{step}", owner.uid)),
            scratch_base,
            scratch_made: false,
            namespace: None,
            base_from_job: settings.scratch_base_from_job,
            owner: owner.clone(),
        };
        let explain =
            |path: &Path, error| format!("cannot create {}: {error}", one_line(&path.to_string_lossy(), 500));
        made.create_server().map_err(|error| explain(&made.server, error))?;
        let scratch =
            if made.base_from_job { owner.act(|| made.create_scratch()) } else { made.create_scratch() };
        scratch.map_err(|error| {
            explain(&made.scratch, error)
                + "; SLURM_PMIX_TMPDIR, PMIxCliTmpDirBase or TmpFS chooses the place"
        })?;
        made.scratch_made = true;
        Ok(made)
    }

    fn create_server(&self) -> io::Result<()> {
        // A killed slurmstepd of a requeued job leaves its directory behind.
        let _ = fs::remove_dir_all(&self.server);
        fs::create_dir(&self.server)?;
        fs::set_permissions(&self.server, Permissions::from_mode(0o711))
    }

    fn create_scratch(&self) -> io::Result<()> {
        let created = DirBuilder::new().mode(0o700).create(&self.scratch);
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = rustix::fs::open(&self.scratch, flags, Mode::empty()).map(fs::File::from);
        let deadline = Instant::now() + HANDOVER_TIME;
        let is_roots = |directory: &fs::File| {
            directory.metadata().is_ok_and(|entry| entry.uid() == 0 && self.owner.uid != 0)
        };
        while created.is_err() && opened.as_ref().is_ok_and(is_roots) && Instant::now() < deadline {
            thread::sleep(HANDOVER_TIME / 50);
        }
        match (created, opened) {
            // On a shared file system another node of the step gets there first.
            (_, Ok(directory)) if directory.metadata()?.uid() == self.owner.uid => Ok(()),
            (Ok(()), Ok(directory)) => fchown(directory, Some(self.owner.uid), Some(self.owner.gid)),
            (Err(error), _) => Err(error),
            (_, Err(error)) => Err(error.into()),
        }
    }

    /// Has `remove_scratch` also take what this namespace's ranks leave in `/dev/shm`.
    pub fn with_segments_of(mut self, namespace: &str) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    fn remove_scratch(&mut self) {
        let left = self.namespace.take().map(|namespace| segments::left_by(&namespace, self.owner.uid));
        if let Some(left) = left.filter(|left| !left.is_empty()) {
            let remove = |path: &PathBuf| log_leftover(path, fs::remove_file(path));
            let as_user = || {
                left.iter().for_each(remove);
                Ok(())
            };
            log_leftover(&left[0], self.owner.act(as_user));
        }
        if std::mem::take(&mut self.scratch_made) {
            log_leftover(&self.scratch, self.try_remove_scratch());
        }
    }

    fn try_remove_scratch(&self) -> io::Result<()> {
        // Mostly it is empty. Root may take away the entry itself in the administrator's base.
        let remove_entry = || {
            if self.base_from_job {
                Err(io::ErrorKind::PermissionDenied.into())
            } else {
                fs::remove_dir(&self.scratch)
            }
        };
        let as_user = || {
            fs::remove_dir_all(&self.scratch).or_else(|_| {
                unlock(&self.scratch, 0);
                fs::remove_dir_all(&self.scratch)
            })
        };
        remove_entry().or_else(|_| self.owner.act(as_user)).or_else(|error| remove_entry().map_err(|_| error))
    }
}

/// Ranks may leave directories that even their owner cannot empty.
fn unlock(path: &Path, depth: usize) {
    const DEEPEST: usize = 64;
    if depth < DEEPEST && fs::symlink_metadata(path).is_ok_and(|entry| entry.is_dir()) {
        let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
        fs::read_dir(path).into_iter().flatten().flatten().for_each(|entry| unlock(&entry.path(), depth + 1));
    }
}

fn log_leftover(path: &Path, removal: io::Result<()>) {
    if let Some(error) = removal.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
        log::error!("cannot remove {}: {error}", path.display());
    }
}

impl Drop for Directories {
    fn drop(&mut self) {
        self.remove_scratch();
        log_leftover(&self.server, fs::remove_dir_all(&self.server));
    }
}
