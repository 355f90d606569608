//! Chooses whether a node's ranks map one copy of the topology and of the step's description, or are each sent
//! their own. A rank picks its store before it connects, and fails if it then cannot open the store's files.

mod program;

use crate::pmix::library::Libpmix;
use crate::version::Version;
use fenceline_common::channel::{LocalStep, TaskProgram};
use fenceline_common::step::{Settings, settings::lookup};
use nix::sys::statvfs::statvfs;
use program::Client;
use std::{
    fs::DirBuilder,
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

/// It needs no files, and clients of every version have it.
const HASH: &str = "hash";
/// With fewer ranks on the node, sharing the topology saves less than it costs to look at the program.
const FEWEST_LOCAL_RANKS: usize = 4;
/// What libpmix needs for each rank of the step, in every copy of the description.
const BYTES_FOR_A_RANK: u64 = 2400;
/// The room to leave in `/dev/shm`, for fence data and MPI's own segments. A write to a full one raises `SIGBUS`.
const SPARE_BYTES: u64 = 256 << 20;
/// A user is told of the setting if a node's copies take this much in all.
const NOTABLE_BYTES: u64 = 4 << 30;

pub struct Store {
    /// libpmix's stores, by preference.
    pub modules: &'static str,
    /// Holds the topology, and the files of any store but `hash`.
    pub directory: Option<PathBuf>,
}

/// A shared store that one series of libpmix has.
struct SharedStore {
    modules: &'static str,
    /// Up to these counts `hash` is cheaper: the step's ranks, and those times the node's.
    ranks: u64,
    copies: u64,
    /// Clients of any version either have the store in this form, or fall back to `hash`.
    suits_any_client: bool,
    /// Ranks lock it while they read, so one that dies can block the server for good.
    has_locks: bool,
}

/// Up to 5.0.2 and in 7 the store also takes fence data, in a segment of a fixed size, and aborts when that fills.
fn shared_store(version: Version) -> Option<SharedStore> {
    if version.is_among(Version(4, 2, 0), Version(4, 2, 9)) {
        Some(SharedStore {
            modules: "ds21,hash",
            ranks: 16,
            copies: 1024,
            suits_any_client: true,
            has_locks: true,
        })
    } else if version.is_among(Version(5, 0, 3), Version(6, 1, 0)) {
        Some(SharedStore {
            modules: "shmem2,hash",
            ranks: 128,
            copies: 1024,
            suits_any_client: false,
            has_locks: false,
        })
    } else {
        None
    }
}

impl Store {
    pub const PRIVATE: Self = Self { modules: HASH, directory: None };

    pub fn shares_description(&self) -> bool {
        self.modules != HASH
    }

    /// Makes `directory` if anything is to be shared. An error says why a store that was asked for cannot be had.
    pub fn choose(
        libpmix: &Libpmix,
        step: &LocalStep,
        settings: &Settings,
        program: &TaskProgram,
        directory: PathBuf,
    ) -> Result<Self, String> {
        let ranks = u64::from(step.layout.size());
        let shared = shared_store(libpmix.version).filter(|_| !job_asks_for_hash(program, settings));
        let shared = match settings.shared_store {
            Some(false) => return Ok(Self::PRIVATE),
            Some(true) => shared,
            None => {
                let shared = shared
                    .filter(|store| ranks > store.ranks && copies(step) >= store.copies)
                    .filter(|store| settings.loss_ends_step() || !store.has_locks);
                let shares_topology =
                    settings.share_topology && step.local_ranks().len() >= FEWEST_LOCAL_RANKS;
                if shared.is_none() && !shares_topology {
                    return Ok(Self::PRIVATE);
                }
                let Some(client) = program::client(program, step, settings, libpmix) else {
                    return Ok(Self::PRIVATE);
                };
                shared.filter(|store| store.suits_any_client || client == Client::SameLibpmix)
            }
        };
        match create(&directory, SPARE_BYTES + 2 * BYTES_FOR_A_RANK * ranks) {
            Ok(()) => {
                Ok(Self { modules: shared.map_or(HASH, |store| store.modules), directory: Some(directory) })
            }
            Err(_) if settings.shared_store.is_none() => Ok(Self::PRIVATE),
            Err(error) => {
                // The user's line names no node, so that it is printed once.
                eprintln!("cannot create {}: {error}", directory.display());
                Err(format!(
                    "the shared store cannot be made in a node's /dev/shm, so its ranks get their own copies: {error}"
                ))
            }
        }
    }

    /// A line for the user, if nobody chose the ranks' private copies, and they are large and could be shared.
    pub fn advice(&self, version: Version, step: &LocalStep, settings: &Settings) -> Option<String> {
        let is_avoidable =
            !self.shares_description() && settings.shared_store.is_none() && shared_store(version).is_some();
        (is_avoidable && copies(step) * BYTES_FOR_A_RANK >= NOTABLE_BYTES).then(|| {
            format!(
                "each rank keeps its own copy of the step's description, of about {} MB; if no container hides \
                /dev/shm, and the ranks use libpmix {version}, set SLURM_PMIX_STORE=shared",
                u64::from(step.layout.size()) * BYTES_FOR_A_RANK / 1_000_000
            )
        })
    }
}

/// How many descriptions of a rank the node's ranks hold between them under `hash`.
fn copies(step: &LocalStep) -> u64 {
    u64::from(step.layout.size()) * step.local_ranks().len() as u64
}

/// Ranks obey this variable whatever the server offers, and `PMIxEnv` sets it for the server too.
fn job_asks_for_hash(program: &TaskProgram, settings: &Settings) -> bool {
    const NAME: &str = "PMIX_MCA_gds";
    let chosen = lookup(&settings.site_env, NAME).or(lookup(&program.variables, NAME));
    chosen.is_some_and(|modules| modules == HASH || modules.starts_with('^'))
}

fn create(directory: &Path, needed_bytes: u64) -> io::Result<()> {
    let space = statvfs(directory.parent().unwrap_or(directory))?;
    // A tmpfs without a limit has no blocks at all.
    if space.blocks() > 0 && space.blocks_available().saturating_mul(space.fragment_size()) < needed_bytes {
        return Err(io::Error::other(format!("less than {} MiB are free", needed_bytes >> 20)));
    }
    DirBuilder::new().mode(0o700).create(directory)
}
