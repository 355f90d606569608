//! What a spawn asks for besides its programs: a launch prefix, a binding policy and labelled output.

use crate::step::{limits, settings::switch, text::one_line};
use crate::wire::{self, SpawnPlan};
use fenceline_common::spawn::{BIND_VARIABLE, END_OF_PREFIX, LABEL_VARIABLE, PREFIX_VARIABLE, cpu_bind};
use std::{ffi::OsString, os::unix::ffi::OsStringExt, path::Path};

/// Runs behind the prefix, since the directory and the program may exist only there. Those two and the program's
/// arguments are the script's arguments, so the shell never reads them as code. It seeks a bare name as a task
/// without a prefix does: in `PATH`, then in the directory. Some shells' `exec` takes a leading `-` for an option.
const ENTER_SCRIPT: &str = concat!(
    r#"cd -P "$1" || exit; fenceline_file=$2; shift 2; case $fenceline_file in "#,
    r#"-*) fenceline_file=./$fenceline_file ;; */*) ;; "#,
    r#"*) command -v "$fenceline_file" >/dev/null || fenceline_file=./$fenceline_file ;; "#,
    r#"esac; exec "$fenceline_file" "$@""#,
);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPrefix {
    #[error("the launch prefix \"{}\" ends inside quotes or with a backslash", one_line(.0, 200))]
    Unfinished(String),
    #[error(
        "its arguments and environment are past the limit of {} bytes, with the launch prefix",
        limits::SPAWN_BYTES
    )]
    TooLong,
}

/// Splits a launch prefix as a shell would, but expands nothing.
fn prefix_words(prefix: &[u8]) -> Result<Vec<Vec<u8>>, BadPrefix> {
    if prefix.trim_ascii().eq_ignore_ascii_case(b"none") {
        return Ok(Vec::new());
    }
    shlex::bytes::split(prefix).ok_or_else(|| BadPrefix::Unfinished(String::from_utf8_lossy(prefix).into()))
}

/// The plan in which each program that has a launch prefix has become that prefix's arguments.
pub fn behind_prefixes(plan: &SpawnPlan) -> Result<SpawnPlan, BadPrefix> {
    let mut plan = plan.clone();
    for program in &mut plan.programs {
        let mut words = prefix_words(program.variable(PREFIX_VARIABLE).unwrap_or_default())?;
        let Some(first) = words.first().cloned() else { continue };
        // With `./` in front, `cd` neither takes a relative directory for an option nor seeks it in `CDPATH`.
        let directory = Path::new(".").join(OsString::from_vec(program.directory.clone()));
        words.extend(["/bin/sh", "-c", ENTER_SCRIPT, END_OF_PREFIX].map(Vec::from));
        words.extend([directory.into_os_string().into_vec(), program.command.clone()]);
        words.extend(program.argv.iter().skip(1).cloned());
        program.command = first;
        program.argv = words;
        // The prefix starts in srun's directory, since the program's may not exist outside it.
        program.directory = b".".into();
    }
    // The plan has grown since slurmstepd measured it, and Slurm drops a variable that is too long without a word.
    if wire::encode(&plan).len() > limits::SPAWN_BYTES {
        return Err(BadPrefix::TooLong);
    }
    Ok(plan)
}

/// What holds for the whole of the new step.
#[derive(Debug, Default)]
pub struct StepOptions {
    /// The value of srun's `--cpu-bind`, where the site can bind.
    pub cpu_bind: Option<&'static str>,
    /// The launch prefix of the spawns that it makes in turn, if that is not the parent's.
    pub prefix: Option<OsString>,
    /// `None` leaves the choice to srun's own variable.
    pub label: Option<bool>,
    /// A line for each hint that is not followed.
    pub complaints: Vec<String>,
}

impl StepOptions {
    /// The first program that has an option decides it, or else `job_variable`.
    pub fn of(
        plan: &SpawnPlan,
        job_variable: impl Fn(&str) -> Option<String>,
        site_binds_tasks: bool,
    ) -> Self {
        let mut options = Self::default();
        let given = |name| {
            let own = plan.programs.iter().find_map(|program| program.variable(name));
            let value =
                own.map(|value| String::from_utf8_lossy(value).into()).or_else(|| job_variable(name))?;
            Some(one_line(value.trim(), 80)).filter(|value| !value.is_empty())
        };

        let policy = given(BIND_VARIABLE).unwrap_or_else(|| "none".into());
        let ignored = |why| format!("a spawn's binding policy \"{policy}\" is ignored: {why}");
        let binding = cpu_bind(&policy).unwrap_or_else(|| {
            options.complaints.push(ignored("it takes none, hwthread, core, socket, package or numa"));
            "none"
        });
        // srun complains of this option at a site that has no task plugin.
        if site_binds_tasks {
            options.cpu_bind = Some(binding);
        } else if binding != "none" {
            options.complaints.push(ignored("slurm.conf names no TaskPlugin"));
        }

        if let Some(value) = given(LABEL_VARIABLE) {
            options.label = switch(&value);
            if options.label.is_none() {
                options
                    .complaints
                    .push(format!("{LABEL_VARIABLE}=\"{value}\" is ignored: it takes yes or no"));
            }
        }

        // Children that share a container spawn into it in turn.
        let mut prefixes = plan.programs.iter().map(|program| program.variable(PREFIX_VARIABLE));
        if let Some(Some(first)) = prefixes.next()
            && prefixes.all(|prefix| prefix == Some(first))
        {
            options.prefix = Some(OsString::from_vec(first.into()));
        }
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::StepId;
    use crate::wire::Program;

    fn plan(variables: &[&str]) -> SpawnPlan {
        let environment = variables.iter().map(|&pair| pair.into()).collect();
        let program = Program { command: "true".into(), environment, count: 1, ..Program::default() };
        SpawnPlan {
            parent_step: StepId(0),
            parent: Default::default(),
            programs: vec![program],
            oversubscribe: false,
        }
    }

    #[test]
    fn a_prefix_is_split_but_not_expanded() {
        let words = prefix_words(br#" run 'a b' "c 'd'" e\ f $HOME * `id` ; '' "#).unwrap();
        assert_eq!(words, ["run", "a b", "c 'd'", "e f", "$HOME", "*", "`id`", ";", ""].map(Vec::from));
    }

    #[test]
    fn none_takes_back_an_earlier_prefix_and_an_empty_value_does_not() {
        let command = |later| {
            let plan = plan(&["SLURM_PMIX_SPAWN_PREFIX=run", &format!("SLURM_PMIX_SPAWN_PREFIX={later}")]);
            behind_prefixes(&plan).unwrap().programs.remove(0).command
        };
        assert_eq!(["None", " ", "other"].map(command), ["true", "run", "other"].map(Vec::from));
    }

    #[test]
    fn a_child_is_described_without_its_prefix() {
        let mut plan = plan(&["SLURM_PMIX_SPAWN_PREFIX=run image"]);
        plan.programs[0].argv = ["true", "one"].map(Vec::from).into();
        assert_eq!(behind_prefixes(&plan).unwrap().apps()[0].command.as_deref(), Some("true one"));
    }

    #[test]
    fn a_prefix_counts_towards_the_limit() {
        let prefix = format!("SLURM_PMIX_SPAWN_PREFIX={}", "x".repeat(limits::SPAWN_BYTES / 2));
        assert_eq!(behind_prefixes(&plan(&[&prefix])), Err(BadPrefix::TooLong));
    }

    #[test]
    fn open_mpis_policies_become_slurms() {
        for (policy, slurms) in [
            ("hwthread", "threads"),
            ("CORE:overload-allowed", "cores"),
            ("socket", "sockets"),
            ("package", "sockets"),
            ("numa:if-supported", "ldoms"),
            ("none", "none"),
        ] {
            let options =
                StepOptions::of(&plan(&[&format!("SLURM_PMIX_SPAWN_BIND={policy}")]), |_| None, true);
            assert_eq!((options.cpu_bind, options.complaints), (Some(slurms), vec![]));
        }
    }
}
