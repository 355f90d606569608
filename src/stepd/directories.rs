//! The step's directories. Root only makes and removes empty entries where the administrator points.
//! All else is done by `fenceline-server` as the job's user, so a symbolic link gains that user nothing.

use super::programs::{self, Programs};
use crate::durations::CLEAN_UP_TIMEOUT;
use crate::step::{Settings, StepId, open_mpi};
use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    sync::Arc,
};

/// Slurm repeats its kill of a cancelled step, which may hit the clean-up too.
const CLEAN_UP_TRIES: usize = 3;

/// Where Slurm has room for a step's files.
#[derive(Clone, Copy)]
pub struct Places<'a> {
    pub spool: &'a Path,
    pub tmp_fs: &'a Path,
    /// The directory that `srun --container` mounts in all the step's containers. It belongs to the job's owner.
    pub container: Option<&'a Path>,
    /// The directory that the server makes if it shares memory with the ranks.
    pub shared: &'a Path,
}

/// Removes the directories when dropped, and what Open MPI has left in `/dev/shm`.
pub struct Directories {
    /// Where libpmix keeps its own files.
    pub server: PathBuf,
    pub scratch_base: PathBuf,
    /// The ranks' `PMIX_NSDIR`.
    pub scratch: PathBuf,
    shared: PathBuf,
    /// The job's owner controls the path of `server`, so root does nothing there.
    owner_controls_server: bool,
    /// The same for `scratch`.
    owner_controls_scratch: bool,
    namespace: String,
    programs: Arc<Programs>,
}

impl Directories {
    /// The names are those that Slurm's own plugin uses, which container hooks rely on.
    pub fn create(
        places: Places<'_>,
        settings: &Settings,
        (job, step): (u32, StepId),
        namespace: &str,
        programs: Arc<Programs>,
    ) -> io::Result<Self> {
        let scratch_base = match places.container {
            Some(container) if !settings.scratch_base_from_job => container,
            _ => settings.scratch_base.as_deref().unwrap_or(places.tmp_fs),
        };
        let made = Self {
            server: places.container.unwrap_or(places.spool).join(format!("pmix.{job}.{step}")),
            scratch: scratch_base.join(format!("spmix_appdir_{}_{job}.{step}", programs.owner.uid)),
            scratch_base: scratch_base.to_owned(),
            shared: places.shared.to_owned(),
            owner_controls_server: places.container.is_some(),
            owner_controls_scratch: places.container.is_some() || settings.scratch_base_from_job,
            namespace: namespace.into(),
            programs,
        };
        if !made.owner_controls_server {
            // A killed slurmstepd of a requeued job leaves its directory behind, and that is used again.
            let _ = DirBuilder::new().mode(0o700).create(&made.server);
            made.give_to_owner(&made.server).map_err(|error| {
                io::Error::other(format!("cannot create {}: {error}", made.server.display()))
            })?;
        }
        // Root makes the scratch directory only where users cannot. Elsewhere the server makes it.
        let is_closed = |base: fs::Metadata| base.uid() == 0 && base.mode() & 0o002 == 0;
        if !made.owner_controls_scratch
            && fs::metadata(&made.scratch_base).is_ok_and(is_closed)
            && DirBuilder::new().mode(0o700).create(&made.scratch).is_ok()
        {
            let _ = made.give_to_owner(&made.scratch);
        }
        Ok(made)
    }

    fn give_to_owner(&self, path: &Path) -> io::Result<()> {
        let directory =
            fs::File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?;
        let owner = &self.programs.owner;
        fchown(directory, Some(owner.uid), Some(owner.gid))
    }

    /// Returns whether the server's and the scratch directory are gone.
    fn remove_if_empty(&self) -> bool {
        let remove = |path: &Path| {
            fs::remove_dir(path).err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
        };
        let server_is_gone = !self.owner_controls_server && remove(&self.server);
        let scratch_is_gone = !self.owner_controls_scratch && remove(&self.scratch);
        server_is_gone && scratch_is_gone
    }

    fn clean_up_as_user(&self) -> io::Result<()> {
        for _ in 0..CLEAN_UP_TRIES {
            let mut command = self.programs.as_user();
            command.args(["clean", &self.namespace]).args([&self.scratch, &self.server, &self.shared]);
            let finished = programs::run(command, &[], CLEAN_UP_TIMEOUT)?;
            if finished.status.is_none_or(|status| status.signal().is_none()) {
                return if finished.errors.is_empty() {
                    Ok(())
                } else {
                    Err(io::Error::other(finished.errors))
                };
            }
        }
        Err(io::Error::other("it was killed"))
    }
}

impl Drop for Directories {
    fn drop(&mut self) {
        // Mostly nothing is left, and no program need be started.
        if self.remove_if_empty()
            && !self.programs.job_has_own_mounts()
            && self.shared.symlink_metadata().is_err()
            && open_mpi::segments(&self.namespace, self.programs.owner.uid).is_empty()
        {
            return;
        }
        if let Err(error) = self.clean_up_as_user() {
            log::error!("the clean-up failed: {error}");
        }
        self.remove_if_empty();
    }
}
