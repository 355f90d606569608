//! The tests of `fenceline check`. A new one is a function and a line in [`TESTS`].
//!
//! A test makes all its collective calls before it judges anything, so that a rank that finds a fault
//! leaves no other waiting.

mod description;
mod exchange;
mod services;
mod spawn;

use crate::client::{Client, WILDCARD, name};
use anyhow::Result;
use fenceline::step::settings;

pub struct Test {
    pub name: &'static str,
    /// What a pass means.
    pub shows: &'static str,
    pub needs: Needs,
    pub run: fn(&Client) -> Result<()>,
}

pub enum Needs {
    Ranks(u32),
    TwoNodes,
    /// The test cannot run under another plugin, for the reason given.
    Fenceline(&'static str),
    Recovery,
}

pub static TESTS: &[Test] = &[
    // First, because libpmix asks no other node for a rank whose data a fence has once brought.
    Test {
        name: "direct modex",
        shows: "ranks read each other's data without a fence",
        needs: Needs::TwoNodes,
        run: exchange::direct_modex,
    },
    Test {
        name: "barrier",
        shows: "no rank leaves a fence before the last one enters",
        needs: Needs::Ranks(2),
        run: exchange::barrier,
    },
    Test {
        name: "data",
        shows: "a fence brings every rank's data to every node",
        needs: Needs::Ranks(1),
        run: exchange::data,
    },
    Test {
        name: "job description",
        shows: "sizes, ranks and hosts are given, and agree",
        needs: Needs::Ranks(1),
        run: description::job,
    },
    Test {
        name: "subsets",
        shows: "the even and the odd ranks fence apart",
        needs: Needs::Ranks(3),
        run: exchange::subsets,
    },
    Test {
        name: "names",
        shows: "a published name is found on every node, until it is unpublished",
        needs: Needs::Ranks(1),
        run: services::names,
    },
    Test {
        name: "events",
        shows: "one rank's event reaches all others",
        needs: Needs::Fenceline("an event would end a step of Slurm's own plugin"),
        run: services::events,
    },
    Test {
        name: "process sets",
        shows: "each application is a process set",
        needs: Needs::Ranks(1),
        run: services::process_sets,
    },
    Test {
        name: "query",
        shows: "the step is among the job's namespaces",
        needs: Needs::Ranks(1),
        run: services::query,
    },
    Test {
        name: "log",
        shows: "the plugin takes a text for srun's stderr",
        needs: Needs::Fenceline("Slurm's own plugin drops a text and reports success"),
        run: services::log,
    },
    Test {
        name: "connect",
        shows: "the ranks connect and disconnect",
        needs: Needs::TwoNodes,
        run: Client::connect_and_disconnect,
    },
    Test {
        name: "groups",
        shows: "a group's members get one context id",
        needs: Needs::TwoNodes,
        run: services::groups,
    },
    Test {
        name: "spawn",
        shows: "a rank starts a program in a new step",
        needs: Needs::Ranks(1),
        run: spawn::one_task,
    },
    // Last, because it costs a rank.
    Test {
        name: "recovery",
        shows: "the last rank leaves; the others are told, and fence without it",
        needs: Needs::Recovery,
        run: services::recovery,
    },
];

impl Needs {
    /// What the step lacks for the test to mean anything.
    pub fn unmet(&self, client: &Client) -> Result<Option<String>> {
        let is_fenceline = std::env::var_os("FENCELINE_VERSION").is_some();
        Ok(match *self {
            Self::Ranks(least) => (client.size < least).then(|| format!("{least} ranks")),
            Self::Fenceline(why) => (!is_fenceline).then(|| format!("Fenceline: {why}")),
            Self::Recovery => {
                let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
                let variables: Vec<_> =
                    std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))).collect();
                let recovers = is_fenceline && settings::resolve(&[], &variables).settings.recover;
                (!recovers || client.size < 2).then(|| "Fenceline, 2 ranks and SLURM_PMIX_RECOVER=1".into())
            }
            Self::TwoNodes => (client.number(WILDCARD, name(pmix_sys::PMIX_LOCAL_SIZE))? == client.size)
                .then(|| "2 nodes".into()),
        })
    }
}
