//! The entry points that run in srun.

use super::{abi, convert, entry, host::Host};
use crate::net::Launcher;
use crate::step::StepId;
use crate::wire::Bootstrap;
use std::{
    ffi::c_int,
    sync::{Arc, Mutex, PoisonError},
};

/// The components of a heterogeneous step share one launcher.
struct Shared {
    step: (u32, StepId),
    launcher: Launcher,
    components: usize,
}

static LAUNCH: Mutex<Option<Shared>> = Mutex::new(None);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_launcher_start(
    host: *const abi::fenceline_host,
    launch: *const abi::fenceline_launch,
    environment: abi::fenceline_environment,
) -> bool {
    let started = entry(|| {
        // SAFETY: the arguments are as the header describes.
        let (host, launch, switches) = unsafe {
            let launch = convert::sized(launch);
            (Host::adopt(host), launch, convert::texts(launch.switches, usize::MAX))
        };
        let (step, ports) = (
            (launch.job_id, StepId(launch.step_id)),
            convert::port_range(launch.first_port, launch.last_port),
        );
        let mut current = LAUNCH.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = match current.take().filter(|shared| shared.step == step) {
            Some(shared) => shared,
            None => {
                let launcher = match launch.detached {
                    true => Launcher::detached(&ports, switches),
                    false => Launcher::start(step.0, step.1, &ports, switches, Arc::new(host)),
                };
                Shared {
                    step,
                    launcher: launcher.map_err(|error| format!("cannot prepare the launch: {error}"))?,
                    components: 0,
                }
            }
        };
        environment.assign_text(Bootstrap::VARIABLE, Some(&shared.launcher.bootstrap.to_text()));
        *current = Some(Shared { components: shared.components + 1, ..shared });
        Ok(())
    });
    started.is_some()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_launcher_finish() -> c_int {
    let code = entry(|| {
        let mut current = LAUNCH.lock().unwrap_or_else(PoisonError::into_inner);
        let is_last = |shared: &mut Shared| {
            shared.components -= 1;
            shared.components == 0
        };
        Ok(current.take_if(is_last).and_then(|shared| shared.launcher.finish()))
    });
    code.unwrap_or(Some(1)).map_or(-1, c_int::from)
}
