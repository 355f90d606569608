//! Reads the settings from `PMIxEnv`, the job's environment and `mpi.conf`, in that precedence.

mod table;

pub use table::{Setting, TABLE};

use super::{Algorithm, text::one_line};
use std::{fmt, path::PathBuf, time::Duration};

/// Picks among `PMIxLibrary`. It has no row in the table, since no key of `mpi.conf` goes with it.
pub const LIBRARY_VARIABLE: &str = "SLURM_PMIX_LIBRARY";

/// Names and values, as an environment or `mpi.conf` holds them.
pub type Pairs = [(String, String)];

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

/// The settings in force. [`TABLE`] gives their meanings and defaults.
#[derive(Clone, Debug, PartialEq)]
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
    /// The job chose `timeout`, so it bounds every wait.
    pub timeout_from_job: bool,
    pub share_topology: bool,
    pub stall_report: Option<Duration>,
    pub end_on_lost_rank: bool,
    pub recover: bool,
    pub summary: bool,
    pub trace: bool,
    pub max_groups: usize,
    pub tree_width: usize,
    pub hierarchy: bool,
    pub ring_order: Vec<String>,
    /// The site's libpmix files, the default first.
    pub libraries: Vec<PathBuf>,
    /// The leading numbers of the version that the job wants among those.
    pub library_version: Option<Vec<u16>>,
    pub spawn: bool,
}

/// One setting's value, and where it came from.
#[derive(Clone, Debug)]
pub struct InForce {
    pub setting: &'static Setting,
    pub value: String,
    pub origin: Origin,
}

#[derive(Clone, Debug)]
pub struct Resolved {
    pub settings: Settings,
    pub in_force: Vec<InForce>,
    /// One line for each value that was not understood.
    pub complaints: Vec<String>,
}

impl Settings {
    pub fn loss_ends_step(&self) -> bool {
        self.end_on_lost_rank && !self.recover
    }
}

impl Default for Settings {
    fn default() -> Self {
        resolve(&[], &[]).settings
    }
}

/// A value that cannot be understood yields to the next in precedence.
pub fn resolve(conf: &Pairs, job_env: &Pairs) -> Resolved {
    let mut resolved = Resolved { settings: table::blank(), in_force: Vec::new(), complaints: Vec::new() };
    for setting in TABLE {
        // PMIxEnv is the table's first row, so the others find it read.
        let site_env = resolved.settings.site_env.clone();
        let sources = [
            (Origin::SiteEnv, setting.variable, &site_env[..]),
            (Origin::Job, setting.variable, job_env),
            (Origin::Conf, Some(setting.key), conf),
        ];
        let mut chosen = None;
        for (origin, name, pairs) in sources {
            let Some((name, value)) = name.and_then(|name| Some((name, lookup(pairs, name)?))) else {
                continue;
            };
            if (setting.apply)(&mut resolved.settings, value, origin).is_some() {
                chosen = Some((value, origin));
                break;
            }
            let place = if origin == Origin::Job { String::new() } else { format!(" in {origin}") };
            let (value, takes) = (one_line(value, 80), setting.takes);
            resolved.complaints.push(format!("{name}=\"{value}\"{place} is ignored: it takes {takes}"));
        }
        let (value, origin) = chosen.unwrap_or((setting.default, Origin::Default));
        if chosen.is_none() && !value.is_empty() {
            (setting.apply)(&mut resolved.settings, value, origin).expect("defaults are valid");
        }
        resolved.in_force.push(InForce { setting, value: value.into(), origin });
    }
    if let Some(value) =
        lookup(&resolved.settings.site_env, LIBRARY_VARIABLE).or(lookup(job_env, LIBRARY_VARIABLE))
    {
        let numbers = value.splitn(3, '.').map(|number| number.parse().ok()).collect::<Option<Vec<_>>>();
        if numbers.is_none() {
            resolved.complaints.push(format!(
                "{LIBRARY_VARIABLE}=\"{}\" is ignored: it takes the version of one of the site's libraries, such as 5 or 5.0.8",
                one_line(value, 80)
            ));
        }
        resolved.settings.library_version = numbers;
    }
    resolved
}

/// The last value given to `name`. An empty one counts as none.
pub fn lookup<'a>(pairs: &'a Pairs, name: &str) -> Option<&'a str> {
    let named = |same: fn(&str, &str) -> bool| pairs.iter().rfind(|pair| same(pair.0.trim(), name));
    let pair = named(|a, b| a == b).or_else(|| named(str::eq_ignore_ascii_case))?;
    Some(pair.1.trim()).filter(|value| !value.is_empty())
}
