//! The entry points that run in srun. For `srun --async`, Slurm calls the first in the job's managing slurmstepd
//! instead, as root, and the launcher is then detached.

use super::host::{Host, entry};
use super::{abi, convert};
use crate::launcher::Launcher;
use crate::step::{StepId, settings::LONGEST_KILL_GRACE};
use crate::threads::lock;
use crate::wire::Bootstrap;
use std::{
    ffi::c_int,
    io,
    sync::{Arc, Mutex},
};

/// The components of a heterogeneous step share one launcher.
struct SharedLauncher {
    step: (u32, StepId),
    launcher: Launcher,
    components: usize,
}

static LAUNCH: Mutex<Option<SharedLauncher>> = Mutex::new(None);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_launcher_start(
    host: *const abi::fenceline_host,
    launch: *const abi::fenceline_launch,
    environment: abi::fenceline_environment,
) -> bool {
    let started = entry(|| {
        // SAFETY: the arguments are as the header describes.
        let (host, launch, switches, node_list) = unsafe {
            let launch = convert::sized(launch);
            let switches = convert::texts(launch.switches, usize::MAX);
            (Host::adopt(host), launch, switches, convert::text(launch.node_list))
        };
        let step = (launch.job_id, StepId(launch.step_id));
        let ports = convert::port_range(launch.first_port, launch.last_port);
        let mut current = lock(&LAUNCH);
        let shared = match current.take().filter(|shared| shared.step == step) {
            Some(shared) => shared,
            None => {
                let launcher = if launch.detached {
                    Launcher::detached(&ports, switches)
                } else {
                    let fills_allocation =
                        launch.flags & u64::from(abi::FENCELINE_LAUNCH_FILLS_ALLOCATION) != 0;
                    Launcher::start(step.0, step.1, &ports, switches, fills_allocation, Arc::new(host))
                };
                let mut launcher = launcher
                    .map_err(|error| io::Error::other(format!("cannot prepare the launch: {error}")))?;
                fit_switches(&mut launcher.bootstrap, node_list.as_deref());
                SharedLauncher { step, launcher, components: 0 }
            }
        };
        environment.assign_text(Bootstrap::VARIABLE, Some(&shared.launcher.bootstrap.to_text()));
        pass_on_options(&launch, environment);
        *current = Some(SharedLauncher { components: shared.components + 1, ..shared });
        Ok(())
    });
    started.is_some()
}

/// The switches of a large cluster would make Slurm drop the whole bootstrap. An older glue gives no `node_list`.
fn fit_switches(bootstrap: &mut Bootstrap, node_list: Option<&str>) {
    if let Some(node_list) = node_list.filter(|_| !bootstrap.switches.is_empty()) {
        bootstrap.narrow_switches_to(node_list);
    }
    if !bootstrap.switches.is_empty() && !bootstrap.fits_in_a_variable() {
        bootstrap.switches.clear();
        log::warn!(
            "the step runs without the hierarchy: the switches' node lists are too long for Slurm to pass on"
        );
    }
}

/// srun's options on a task's failure become settings of the step.
fn pass_on_options(launch: &abi::fenceline_launch, environment: abi::fenceline_environment) {
    let mut settings = Vec::new();
    if launch.flags & u64::from(abi::FENCELINE_LAUNCH_SURVIVES_BAD_EXIT) != 0 {
        settings.push("SLURM_PMIX_END_ON_LOST_RANK=no".to_owned());
    }
    if launch.wait_seconds > 0 {
        settings.push(format!("SLURM_PMIX_KILL_GRACE={}", launch.wait_seconds.min(LONGEST_KILL_GRACE)));
    }
    environment.assign_text(Bootstrap::OPTIONS_VARIABLE, Some(&settings.join(";")));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_launcher_finish() -> c_int {
    let code = entry(|| {
        let mut current = lock(&LAUNCH);
        if let Some(shared) = current.as_mut() {
            shared.components -= 1;
        }
        Ok(current.take_if(|shared| shared.components == 0).and_then(|shared| shared.launcher.finish()))
    });
    code.unwrap_or(Some(1)).map_or(-1, c_int::from)
}
