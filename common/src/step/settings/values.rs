use crate::step::Algorithm;
use serde::{Deserialize, Serialize};
use std::{fmt, path::PathBuf, time::Duration};

/// Where a value was given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    SiteEnv,
    Job,
    Conf,
    #[default]
    Default,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SiteEnv => "PMIxEnv",
            Self::Job => "environment",
            Self::Conf => "mpi.conf",
            Self::Default => "default",
        })
    }
}

/// The settings in force. `TABLE` gives their meanings, and the defaults that `resolve` applies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub site_env: Vec<(String, String)>,
    pub scratch_base: Option<PathBuf>,
    /// The job chose `scratch_base`, so root must not act on it.
    pub scratch_base_from_job: bool,
    /// `None` leaves the choice to the round's size.
    pub algorithm: Option<Algorithm>,
    pub debug: u32,
    pub direct_links: bool,
    pub timeout: Duration,
    /// The job has chosen a shorter `timeout` than the site's, so it bounds every wait.
    pub timeout_is_strict: bool,
    pub share_topology: bool,
    /// Whether a node's ranks read one copy of the step's description. `None` leaves that to the server.
    pub shared_store: Option<bool>,
    pub stall_report: Option<Duration>,
    /// `None` is yes, except for a rank that only omits to finalize.
    pub end_on_lost_rank: Option<bool>,
    pub kill_grace: Duration,
    /// The step is one task on a terminal, most likely a shell that runs one program after another. No setting
    /// gives this; Slurm does.
    pub is_interactive: bool,
    pub recover: bool,
    pub summary: bool,
    pub trace: bool,
    /// Whether the ranks' stacks are printed when a step hangs.
    pub stacks: bool,
    pub tools: bool,
    pub step_log: Option<StepLogTarget>,
    pub max_groups: usize,
    pub tree_width: usize,
    /// In Gbit/s.
    pub link_speed: f64,
    pub hierarchy: bool,
    pub ring_order: Vec<String>,
    /// The site's libpmix files, the default first.
    pub libraries: Vec<PathBuf>,
    /// The leading numbers of the version that the job wants among those.
    pub library_version: Option<Vec<u16>>,
    pub pmi: bool,
    pub mpirun_variables: bool,
    pub spawn: bool,
    pub spawn_prefix: Option<SpawnPrefix>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpawnPrefix {
    /// It is srun that splits this into words, so that root need not.
    pub text: String,
    /// It comes from `PMIxEnv`, so it also overrules a spawn's own.
    pub is_forced: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StepLogTarget {
    File(PathBuf),
    Syslog,
}

impl Settings {
    pub fn loss_ends_step(&self) -> bool {
        self.end_on_lost_rank != Some(false) && !self.recover
    }
}
