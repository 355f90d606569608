//! The settings that a job started from this environment would get.

use super::{daemons, findings::Findings};
use crate::output;
use crate::slurm::conf::Conf;
use fenceline::step::settings::{self, Origin, Settings, TABLE};
use serde::Serialize;
use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

const TOPIC: &str = "settings";

#[derive(Serialize)]
pub struct InForce {
    key: &'static str,
    variable: Option<&'static str>,
    value: String,
    origin: String,
    /// The file and line, or the variable.
    place: Option<String>,
}

/// `slurm_conf` comes with its directory.
pub fn examine(
    named: Option<&Path>,
    slurm_conf: Option<&(Conf, PathBuf)>,
    glues: &[PathBuf],
    findings: &mut Findings,
) -> (Settings, Vec<InForce>) {
    let conf = read(named, slurm_conf, findings);
    report_ignored_text(&conf, findings);
    for glue in glues {
        report_dropped_keys(&conf, glue, findings);
    }

    let pairs: Vec<_> = TABLE
        .iter()
        .filter_map(|setting| Some((setting.key.into(), conf.value(setting.key)?.into())))
        .collect();
    let text = |text: OsString| text.to_string_lossy().into_owned();
    let environment: Vec<_> = env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
    let resolved = settings::resolve(&pairs, &environment);
    // This shell's variables must not hide a bad value that other jobs would meet.
    let mut complaints = settings::resolve(&pairs, &[]).complaints;
    complaints
        .extend(resolved.complaints.into_iter().filter(|new| !complaints.contains(new)).collect::<Vec<_>>());
    for complaint in complaints {
        findings.fault(
            TOPIC,
            complaint,
            "correct the value or remove it; restart slurmd if mpi.conf changed",
        );
    }

    let place_of = |key| conf.get(key).map(|entry| entry.place.to_string());
    let in_force = resolved.in_force.into_iter().map(|settings::InForce { setting, value, origin }| {
        let place = match origin {
            Origin::SiteEnv => place_of("PMIxEnv"),
            Origin::Conf => place_of(setting.key),
            Origin::Job => setting.variable.map(String::from),
            Origin::Default => None,
        };
        InForce { key: setting.key, variable: setting.variable, value, origin: origin.to_string(), place }
    });
    (resolved.settings, in_force.collect())
}

fn read(named: Option<&Path>, slurm_conf: Option<&(Conf, PathBuf)>, findings: &mut Findings) -> Conf {
    let home = slurm_conf.map(|(_, home)| home.as_path());
    let usual = home.map(|home| home.join("mpi.conf")).filter(|file| file.exists());
    let Some(file) = named.or(usual.as_deref()) else {
        findings.ok(TOPIC, "there is no mpi.conf, and none is needed");
        return Conf::default();
    };
    let conf = Conf::read(file, home.or(file.parent()).unwrap_or(Path::new("/")));
    match &conf {
        Ok(_) => findings.ok(TOPIC, file.display()),
        Err(error) => findings.fault(TOPIC, format!("{error:#}"), "mend the file before slurmd next starts"),
    }
    if let (Ok(_), Some((slurm_conf, _))) = (&conf, slurm_conf) {
        daemons::examine(slurm_conf, file, findings);
    }
    conf.unwrap_or_default()
}

/// Reports the text in mpi.conf that Slurm would silently ignore.
fn report_ignored_text(conf: &Conf, findings: &mut Findings) {
    for (place, text) in &conf.unread {
        findings.fault(TOPIC, format!("{place}: Slurm ignores {text:?}"), "write Key=value, in plain ASCII");
    }
    for entry in &conf.entries {
        let (place, key) = (&entry.place, entry.key.as_str());
        if !TABLE.iter().any(|setting| setting.key.eq_ignore_ascii_case(key)) {
            let text = format!("{place}: {key} is not a key of Fenceline's");
            match TABLE.iter().find(|setting| setting.variable == Some(key)) {
                Some(setting) => {
                    findings.fault(TOPIC, text, format!("in mpi.conf it is called {}", setting.key))
                }
                None => findings.warn(
                    TOPIC,
                    text,
                    "unless another plugin reads it, use a key from the list below",
                ),
            }
        } else if !entry.rest.is_empty() {
            let text = format!("{place}: Slurm ignores {:?} after the value of {key}", entry.rest);
            findings.fault(TOPIC, text, "give each setting its own line, and quote a value that has spaces");
        } else if let Some(last) = conf.get(key).filter(|last| last.value != entry.value) {
            let text = format!("{place}: {key} is set again at {}, which wins", last.place);
            findings.warn(TOPIC, text, "remove one of the two");
        }
    }
}

/// The C part of the plugin, `glue`, passes on only the keys of mpi.conf that it was built with. Their names
/// are strings in its file, so a search of the file shows which it lacks.
fn report_dropped_keys(conf: &Conf, glue: &Path, findings: &mut Findings) {
    let Ok(bytes) = fs::read(glue) else { return };
    for (key, entry) in TABLE.iter().filter_map(|setting| Some((setting.key, conf.get(setting.key)?))) {
        if memchr::memmem::find(&bytes, format!("{key}\0").as_bytes()).is_none() {
            let text = format!(
                "{}: {key} has no effect, because {} is older and drops it",
                entry.place,
                glue.display()
            );
            findings.fault(
                TOPIC,
                text,
                "run fenceline-rebuild-glue SLURM_SOURCE; then restart slurmctld and slurmd",
            );
        }
    }
}

pub fn table(settings: &[InForce]) -> String {
    let row = |InForce { key, value, origin, place, .. }: &InForce| {
        let from = place.as_ref().map_or(origin.clone(), |place| format!("{origin} ({place})"));
        [key.to_string(), if value.is_empty() { "-".into() } else { value.clone() }, from]
    };
    output::table(["SETTING", "VALUE", "FROM"], settings.iter().map(row))
}
