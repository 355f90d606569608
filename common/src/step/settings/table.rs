use super::values::{Origin, Settings, SpawnPrefix, StepLogTarget};
use crate::spawn::PREFIX_VARIABLE;
use crate::step::{Algorithm, hostlist};
use std::{ops::RangeInclusive, path::PathBuf, time::Duration};

/// One row of `docs/settings.md`.
#[derive(Debug)]
pub struct Setting {
    /// Its name in `mpi.conf`.
    pub key: &'static str,
    /// Its name in the environment, if a job may set it.
    pub variable: Option<&'static str>,
    pub takes: &'static str,
    pub default: &'static str,
    /// Stores a trimmed value, or returns `None` and changes nothing.
    pub(super) apply: Apply,
}

type Apply = fn(&mut Settings, &str, Origin) -> Option<()>;

/// In seconds.
pub const LONGEST_KILL_GRACE: u32 = 86_400;
const YES_OR_NO: &str = "yes or no";

const fn row(
    key: &'static str,
    variable: &'static str,
    takes: &'static str,
    default: &'static str,
    apply: Apply,
) -> Setting {
    let variable = if variable.is_empty() { None } else { Some(variable) };
    Setting { key, variable, takes, default, apply }
}

/// A switch of Slurm's own plugin that is accepted, and has no meaning here.
const fn idle_switch(key: &'static str, variable: &'static str) -> Setting {
    row(key, variable, YES_OR_NO, "no", |_, value, _| switch(value).map(drop))
}

#[rustfmt::skip]
pub static TABLE: &[Setting] = &[
    row("PMIxEnv", "", "NAME=value pairs separated by semicolons", "",
        |s, value, _| assignments(value).map(|pairs| s.site_env = pairs)),
    row("PMIxCliTmpDirBase", "SLURM_PMIX_TMPDIR", "an absolute path", "",
        |s, value, origin| value.starts_with('/').then(|| {
            s.scratch_base = Some(value.into());
            s.scratch_base_from_job = origin == Origin::Job;
        })),
    row("PMIxCollFence", "SLURM_PMIX_FENCE", "mixed, tree, ring or bruck", "mixed",
        |s, value, _| algorithm(value).map(|choice| s.algorithm = choice)),
    row("PMIxDebug", "PMIX_DEBUG", "a level from 0 to 100", "0",
        |s, value, _| number(value, 0..=100).map(|level| s.debug = level)),
    row("PMIxDirectConn", "SLURM_PMIX_DIRECT_CONN", YES_OR_NO, "yes",
        |s, value, _| switch(value).map(|on| s.direct_links = on)),
    row("PMIxTimeout", "SLURM_PMIX_TIMEOUT", "a whole number of seconds, at least 1", "300",
        |s, value, _| number(value, 1..=u32::MAX).map(|seconds| s.timeout = Duration::from_secs(seconds.into()))),
    row("PMIxShareServerTopology", "", YES_OR_NO, "yes",
        |s, value, _| switch(value).map(|on| s.share_topology = on)),
    row("PMIxStore", "SLURM_PMIX_STORE", "auto, shared or private", "auto",
        |s, value, _| store(value).map(|choice| s.shared_store = choice)),
    row("PMIxStallReport", "SLURM_PMIX_STALL_REPORT", "a whole number of seconds, or 0 for never", "30",
        |s, value, _| number(value, 0..=u32::MAX).map(|seconds| {
            s.stall_report = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        })),
    row("PMIxEndOnLostRank", "SLURM_PMIX_END_ON_LOST_RANK", "auto, yes or no", "auto",
        |s, value, _| if value.eq_ignore_ascii_case("auto") { Some(None) } else { switch(value).map(Some) }
            .map(|choice| s.end_on_lost_rank = choice)),
    row("PMIxKillGrace", "SLURM_PMIX_KILL_GRACE", "a number of seconds up to 86400, such as 1.5", "1.5",
        |s, value, _| value.parse().ok().filter(|seconds| (0.0..=f64::from(LONGEST_KILL_GRACE)).contains(seconds))
            .map(|seconds| s.kill_grace = Duration::from_secs_f64(seconds))),
    row("PMIxRecover", "SLURM_PMIX_RECOVER", YES_OR_NO, "no",
        |s, value, _| switch(value).map(|on| s.recover = on)),
    row("PMIxSummary", "SLURM_PMIX_SUMMARY", YES_OR_NO, "no",
        |s, value, _| switch(value).map(|on| s.summary = on)),
    row("PMIxTrace", "SLURM_PMIX_TRACE", YES_OR_NO, "no",
        |s, value, _| switch(value).map(|on| s.trace = on)),
    row("PMIxStacks", "SLURM_PMIX_STACKS", YES_OR_NO, "no",
        |s, value, _| switch(value).map(|on| s.stacks = on)),
    row("PMIxStepLog", "", "an absolute path, or syslog", "",
        |s, value, _| step_log(value).map(|target| s.step_log = Some(target))),
    row("PMIxTools", "SLURM_PMIX_TOOLS", YES_OR_NO, "yes",
        |s, value, _| switch(value).map(|on| s.tools = on)),
    row("PMIxMaxGroups", "SLURM_PMIX_MAX_GROUPS", "a number from 1 to 1048576", "65536",
        |s, value, _| number(value, 1..=1 << 20).map(|most| s.max_groups = most as usize)),
    row("PMIxTreeWidth", "SLURM_PMIX_TREE_WIDTH", "a number from 2 to 1024", "16",
        |s, value, _| number(value, 2..=1024).map(|width| s.tree_width = width as usize)),
    row("PMIxLinkSpeed", "SLURM_PMIX_LINK_SPEED", "a number of Gbit/s from 0.1 to 10000, such as 25", "10",
        |s, value, _| value.parse().ok().filter(|speed| (0.1..=10_000.0).contains(speed)).map(|speed| s.link_speed = speed)),
    row("PMIxHierarchy", "SLURM_PMIX_HIERARCHY", YES_OR_NO, "yes",
        |s, value, _| switch(value).map(|on| s.hierarchy = on)),
    row("PMIxRingOrder", "SLURM_PMIX_RING_ORDER", "a list of nodes, such as n[4-7],n[0-3]", "",
        |s, value, _| hostlist::expand(value).map(|names| s.ring_order = names)),
    row("PMIxLibrary", "", "absolute paths separated by commas", "",
        |s, value, _| paths(value).map(|paths| s.libraries = paths)),
    row("PMIxPMI", "SLURM_PMIX_PMI", YES_OR_NO, "yes",
        |s, value, _| switch(value).map(|on| s.pmi = on)),
    row("PMIxMpirunVariables", "SLURM_PMIX_MPIRUN_VARIABLES", YES_OR_NO, "no",
        |s, value, _| switch(value).map(|on| s.mpirun_variables = on)),
    row("PMIxSpawn", "", YES_OR_NO, "yes",
        |s, value, _| switch(value).map(|on| s.spawn = on)),
    row("PMIxSpawnPrefix", PREFIX_VARIABLE, "a command with its arguments, or none", "",
        |s, value, origin| {
            s.spawn_prefix = Some(SpawnPrefix { text: value.into(), is_forced: origin == Origin::SiteEnv });
            Some(())
        }),
    row("PMIxShareThread", "SLURM_PMIX_SHARE_THREAD", YES_OR_NO, "yes", |_, value, _| switch(value).map(drop)),
    row("PMIxDirectStore", "", YES_OR_NO, "yes", |_, value, _| switch(value).map(drop)),
    idle_switch("PMIxDirectConnEarly", "SLURM_PMIX_DIRECT_CONN_EARLY"),
    idle_switch("PMIxDirectConnUCX", "SLURM_PMIX_DIRECT_CONN_UCX"),
    idle_switch("PMIxDirectSameArch", "SLURM_PMIX_SAMEARCH"),
    idle_switch("PMIxFenceBarrier", "SLURM_PMIX_FENCE_BARRIER"),
    row("PMIxNetDevicesUCX", "UCX_NET_DEVICES", "any text", "", |_, _, _| Some(())),
    row("PMIxTlsUCX", "UCX_TLS", "any text", "", |_, _, _| Some(())),
];

/// `up` and `down` are Slurm's own spellings in configuration files.
pub fn switch(value: &str) -> Option<bool> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" | "up" => Some(true),
        "0" | "false" | "no" | "off" | "down" => Some(false),
        _ => None,
    }
}

/// Slurm reads `UNLIMITED` and `INFINITE` as the largest number.
fn number(value: &str, range: RangeInclusive<u32>) -> Option<u32> {
    let unlimited = ["unlimited", "infinite"].iter().any(|word| value.eq_ignore_ascii_case(word));
    let number = if unlimited { u32::MAX } else { value.parse().ok()? };
    range.contains(&number).then_some(number)
}

fn algorithm(value: &str) -> Option<Option<Algorithm>> {
    match value.to_ascii_lowercase().as_str() {
        "mixed" | "auto" => Some(None),
        "tree" => Some(Some(Algorithm::Tree)),
        "ring" => Some(Some(Algorithm::Ring)),
        "bruck" => Some(Some(Algorithm::Bruck)),
        _ => None,
    }
}

fn store(value: &str) -> Option<Option<bool>> {
    match value.to_ascii_lowercase().as_str() {
        "auto" => Some(None),
        "shared" => Some(Some(true)),
        "private" => Some(Some(false)),
        _ => None,
    }
}

fn step_log(value: &str) -> Option<StepLogTarget> {
    match value {
        _ if value.eq_ignore_ascii_case("syslog") => Some(StepLogTarget::Syslog),
        _ if value.starts_with('/') => Some(StepLogTarget::File(value.into())),
        _ => None,
    }
}

fn assignments(value: &str) -> Option<Vec<(String, String)>> {
    let assignment = |item: &str| {
        let (name, value) = item.split_once('=')?;
        // Slurm knows no single quotes, and would leave one in the name.
        (!name.trim().is_empty() && !name.contains(['\'', '"']))
            .then(|| (name.trim().to_owned(), value.trim().to_owned()))
    };
    value.split(';').filter(|item| !item.trim().is_empty()).map(assignment).collect()
}

fn paths(value: &str) -> Option<Vec<PathBuf>> {
    let items = value.split(',').map(str::trim).filter(|item| !item.is_empty());
    let paths: Vec<_> =
        items.map(|item| item.starts_with('/').then(|| item.into())).collect::<Option<_>>()?;
    (!paths.is_empty()).then_some(paths)
}
