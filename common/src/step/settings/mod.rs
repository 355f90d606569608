//! Reads the settings from `PMIxEnv`, the job's environment and `mpi.conf`, in that precedence.

mod table;
mod values;

pub use table::{LONGEST_KILL_GRACE, Setting, TABLE, switch};
pub use values::{Origin, Settings, SpawnPrefix, StepLogTarget};

use super::text::one_line;

/// Picks among `PMIxLibrary`. It has no row in the table, since no key of `mpi.conf` goes with it.
pub const LIBRARY_VARIABLE: &str = "SLURM_PMIX_LIBRARY";

/// A job that sets this to `yes` finds the node's settings in it, as `key=value` lines. `fenceline doctor` does.
pub const SHOW_VARIABLE: &str = "SLURM_PMIX_SHOW_SETTINGS";

/// Names and values, as an environment or `mpi.conf` holds them.
pub type Pairs = [(String, String)];

/// One setting's value, and where it came from.
#[derive(Clone, Debug)]
pub struct InForce {
    pub setting: &'static Setting,
    pub value: String,
    pub origin: Origin,
}

#[derive(Clone, Debug, Default)]
pub struct Resolved {
    pub settings: Settings,
    pub in_force: Vec<InForce>,
    /// One line for each value that was not understood.
    pub complaints: Vec<String>,
}

/// A value that cannot be understood yields to the next in precedence.
pub fn resolve(conf: &Pairs, job_env: &Pairs) -> Resolved {
    let mut resolved = read(conf, job_env);
    resolved.settings.timeout_is_strict = resolved.settings.timeout < read(conf, &[]).settings.timeout;
    resolved
}

fn read(conf: &Pairs, job_env: &Pairs) -> Resolved {
    let mut resolved = Resolved::default();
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
