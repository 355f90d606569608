//! What one node gives a step, as a task's environment shows it.

use super::nodes::{Node, Srun, first_error};
use fenceline::step::settings::{SHOW_VARIABLE, TABLE, lookup};
use serde::Serialize;
use std::{collections::BTreeMap, process::Stdio};

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Installation {
    pub plugin: &'static str,
    pub release: String,
    pub libpmix: String,
    /// The first release does not tell them.
    pub settings: BTreeMap<String, String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum NoAnswer {
    Busy,
    /// The controller has not granted the job or the step.
    Refused(String),
    Failed(String),
}

pub fn ask(node: &Node, srun: &Srun) -> Result<Installation, NoAnswer> {
    let mut command = srun.on(&[node], "pmix_rs");
    command.env(SHOW_VARIABLE, "yes").stdin(Stdio::null()).args(["/usr/bin/env", "-0"]);
    let output = command.output().map_err(|error| NoAnswer::Failed(format!("cannot run srun: {error}")))?;
    if !output.status.success() {
        let why = first_error(&output.stderr);
        let is_busy = ["nodes are busy", "Immediate execution impossible", "node not available"]
            .iter()
            .any(|words| why.contains(words));
        let is_refused =
            ["Unable to allocate", "Unable to create step", "invalid partition", "unrecognized option"];
        let general = without_particulars(&why, &node.name);
        return Err(match is_refused.iter().any(|words| why.contains(words)) {
            _ if is_busy => NoAnswer::Busy,
            true => NoAnswer::Refused(general),
            false => NoAnswer::Failed(general),
        });
    }
    let pairs = |text: &str, separator| {
        Vec::from_iter(
            text.split(separator)
                .filter_map(|pair| pair.split_once('='))
                .map(|(name, value)| (name.into(), value.into())),
        )
    };
    let variables = pairs(&String::from_utf8_lossy(&output.stdout), '\0');
    let Some(release) = lookup(&variables, "FENCELINE_VERSION") else {
        return Err(NoAnswer::Failed("another plugin than Fenceline has served it".into()));
    };
    Ok(Installation {
        plugin: "pmix_rs",
        release: release.into(),
        libpmix: lookup(&variables, "PMIX_VERSION").unwrap_or("unknown").into(),
        settings: pairs(lookup(&variables, SHOW_VARIABLE).unwrap_or_default(), '\n').into_iter().collect(),
    })
}

/// Nodes that fail alike are folded, so the line must not name the node or the step.
fn without_particulars(line: &str, node: &str) -> String {
    let words = line.split(' ').filter(|word| !word.starts_with("StepId=") && !word.starts_with("JobId="));
    let general = |word: &str| {
        if word.trim_end_matches([':', ',']) == node { word.replace(node, "NODE") } else { word.into() }
    };
    Vec::from_iter(words.map(general)).join(" ")
}

impl Installation {
    pub fn release_in_words(&self) -> String {
        if self.settings.is_empty() { format!("{}, the first", self.release) } else { self.release.clone() }
    }

    pub fn changed_settings(&self) -> String {
        let is_default =
            |key: &str, value: &str| TABLE.iter().any(|row| row.key == key && row.default == value);
        let changed = self.settings.iter().filter(|(key, value)| !is_default(key, value));
        match Vec::from_iter(changed.map(|(key, value)| format!("{key}={value}"))) {
            _ if self.settings.is_empty() => "not told".into(),
            pairs if pairs.is_empty() => "the defaults".into(),
            pairs => pairs.join(" "),
        }
    }
}
