//! Spawn. Nothing is run here: the request goes to the job's own srun.

use crate::pmix::info::{self, Directives};
use crate::pmix::{server::with_server, tickets::Callback};
use crate::sys;
use fenceline_common::spawn::{BIND_VARIABLE, LABEL_VARIABLE, PREFIX_VARIABLE, cpu_bind};
use fenceline_common::{Program, Request};
use std::ffi::{CStr, c_void};

const KNOWN: &[&CStr] = &[
    sys::PMIX_HOST,
    sys::PMIX_WDIR,
    sys::PMIX_SET_ENVAR,
    sys::PMIX_PERSONALITY,
    sys::PMIX_FWD_STDOUT,
    sys::PMIX_FWD_STDERR,
    sys::PMIX_EXEC_AGENT,
];
/// Each of these asks for labelled output. Slurm has one form of label, the rank.
const LABEL_KEYS: &[&CStr] = &[sys::PMIX_IOF_TAG_OUTPUT, sys::PMIX_IOF_RANK_OUTPUT, sys::PMIX_TAG_OUTPUT];

pub unsafe extern "C" fn spawn(
    proc: *const sys::pmix_proc_t,
    info: *const sys::pmix_info_t,
    info_count: usize,
    apps: *const sys::pmix_app_t,
    app_count: usize,
    callback: sys::pmix_spawn_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (rank, job, apps) = unsafe {
            (server.own_rank(proc), Directives::new(info, info_count), info::slice(apps, app_count))
        };
        let mut programs = Vec::new();
        let mut oversubscribe = false;
        for app in apps {
            // SAFETY: as above.
            let (own, command, directory, argv, environment) = unsafe {
                (
                    Directives::new(app.info, app.ninfo),
                    info::c_str(app.cmd),
                    info::c_str(app.cwd),
                    info::c_strs(app.argv),
                    info::c_strs(app.env),
                )
            };
            let entry_of = |key| own.get(key).or(job.get(key));
            let text_of = |key| entry_of(key).and_then(|entry| entry.text());
            let policy = text_of(sys::PMIX_MAPBY).unwrap_or_default().to_string_lossy().to_ascii_lowercase();
            oversubscribe |= policy.split(':').any(|word| word == "oversubscribe");
            let mut known = [KNOWN, LABEL_KEYS].concat();
            if policy.trim_start_matches(':') == "oversubscribe" {
                known.push(sys::PMIX_MAPBY);
            }
            let binding = text_of(sys::PMIX_BINDTO);
            if binding.is_some_and(|policy| cpu_bind(&policy.to_string_lossy()).is_some()) {
                known.push(sys::PMIX_BINDTO);
            }
            if job.require_more_than(&known) || own.require_more_than(&known) {
                return sys::PMIX_ERR_NOT_SUPPORTED;
            }
            let bytes = |text: &CStr| text.to_bytes().to_vec();
            let assigned = job
                .iter()
                .chain(own.iter())
                .filter(|entry| entry.key() == sys::PMIX_SET_ENVAR)
                .filter_map(|entry| entry.assignment());
            let mut environment: Vec<_> = environment.into_iter().map(bytes).chain(assigned).collect();
            let label = LABEL_KEYS.iter().filter_map(|key| Some(entry_of(key)?.flag())).max();
            for (name, value) in [
                (PREFIX_VARIABLE, text_of(sys::PMIX_EXEC_AGENT)),
                (BIND_VARIABLE, binding),
                (LABEL_VARIABLE, label.map(|on| if on { c"yes" } else { c"no" })),
            ] {
                environment.extend(value.map(|value| assignment(name, value.to_bytes())));
            }
            let wdir = text_of(sys::PMIX_WDIR).map_or(&[][..], CStr::to_bytes);
            let is_relative =
                !wdir.starts_with(b"/") && !directory.is_empty() && wdir != directory.to_bytes();
            programs.push(Program {
                command: bytes(if command.is_empty() {
                    argv.first().copied().unwrap_or_default()
                } else {
                    command
                }),
                argv: argv.into_iter().map(bytes).collect(),
                environment,
                directory: if is_relative {
                    [directory.to_bytes(), b"/", wdir].concat()
                } else {
                    wdir.into()
                },
                count: app.maxprocs.max(0) as u32,
                hosts: text_of(sys::PMIX_HOST).unwrap_or_default().to_string_lossy().into(),
            });
        }
        for program in &mut programs {
            program.add_prefix(server.spawn_prefix.as_ref());
        }
        programs.retain(|program| program.count > 0);
        let Some(rank) = rank.filter(|_| !programs.is_empty()) else { return sys::PMIX_ERR_BAD_PARAM };
        server.request(Callback::Spawn(callback), context, Request::Spawn { rank, programs, oversubscribe })
    })
}

fn assignment(name: &str, value: &[u8]) -> Vec<u8> {
    [name.as_bytes(), b"=", value].concat()
}
