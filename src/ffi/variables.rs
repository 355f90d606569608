//! The variables that all tasks of a step get. Those of one rank come from the server.

use super::abi::fenceline_environment as Environment;
use crate::step::settings::{InForce, Pairs, SHOW_VARIABLE, lookup, switch};
use crate::step::{Secret, Settings};
use crate::wire;
use fenceline_common::spawn::PMI_SPAWNED;

const VERSION: &str = "FENCELINE_VERSION";

pub fn set_for_open_mpi(
    environment: Environment,
    job: &Pairs,
    settings: &Settings,
    secret: &Secret,
    fence_errors_reach_all: bool,
) {
    let key = wire::handshake::sign(secret, "transport key", &[]);
    let key = format!("{}-{}", hex::encode(&key[..8]), hex::encode(&key[8..16]));
    set_default(environment, job, "OMPI_MCA_orte_precondition_transports", &key);
    // A step that a task has started would pass that task's values on to all its own.
    if lookup(job, VERSION).is_some() {
        for name in ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"] {
            environment.assign_text(&format!("OMPI_COMM_WORLD_{name}"), None);
        }
    }
    // Open MPI's finalize fences over all ranks, the lost ones too. Where libpmix cannot give that fence's error
    // to every rank, the error would end a step that is meant to survive.
    if settings.recover && !fence_errors_reach_all {
        set_default(environment, job, "OMPI_MCA_async_mpi_finalize", "1");
    }
}

/// A step that a task has started inherits that task's variables, which are wrong for it.
pub fn set_for_pmi(environment: Environment, job: &Pairs, is_served: bool) {
    if is_served {
        // MPICH 5 refuses to choose when it sees the variables of both PMI and PMIx.
        set_default(environment, job, "MPIR_CVAR_PMI_VERSION", "1");
        environment.assign_text(PMI_SPAWNED, None);
    } else if lookup(job, VERSION).is_some() {
        for name in ["PMI_FD", "PMI_RANK", "PMI_SIZE", "PMI_JOBID", PMI_SPAWNED] {
            environment.assign_text(name, None);
        }
    }
}

/// Tells `fenceline doctor --cluster` what the running slurmd has read from `mpi.conf`.
pub fn show_settings(environment: Environment, job: &Pairs, in_force: &[InForce]) {
    if lookup(job, SHOW_VARIABLE).and_then(switch) == Some(true) {
        let lines = in_force.iter().map(|entry| format!("{}={}\n", entry.setting.key, entry.value));
        environment.assign_text(SHOW_VARIABLE, Some(&lines.collect::<String>()));
    }
}

/// Call this last, since the site's variables overrule all others.
pub fn set_general(environment: Environment, site: &Pairs, process_map: &str) {
    environment.assign_text("SLURM_PMIX_MAPPING_SERV", Some(process_map).filter(|map| map.len() < 1 << 16));
    environment.assign_text(VERSION, Some(env!("CARGO_PKG_VERSION")));
    for (name, value) in site {
        environment.assign_text(name, Some(value));
    }
}

fn set_default(environment: Environment, job: &Pairs, name: &str, value: &str) {
    if lookup(job, name).is_none() {
        environment.assign_text(name, Some(value));
    }
}
