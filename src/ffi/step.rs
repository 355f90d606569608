//! The entry points that run in slurmstepd. This is where the parts are put together.

use super::{abi, convert::Step, entry, host::Host};
use crate::collective::Shape;
use crate::engine;
use crate::net::{self, Herald, Identity, Slurm, guarded};
use crate::step::{NodeId, Peer, Rank, Secret, StepDescriptor, StepId, hostlist, settings, slots};
use crate::stepd::{
    Directories, Gate, Node, NodeConfig, Programs, Running, Server, UNPRIVILEGED_PORTS, cached_topology,
    server::ServerConfig,
};
use crate::wire::{self, Bootstrap, LauncherRequest, Report, SpawnPlan, handshake::Protocol};
use fenceline_common::channel::LocalStep;
use sha2::{Digest, Sha256};
use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, OsStr},
    mem::MaybeUninit,
    net::SocketAddr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock, PoisonError},
    time::{Duration, Instant},
};

/// All that a forked task needs, made before the fork.
struct Prepared {
    gate: Gate,
    host: Host,
    /// If the step was spawned: what its tasks are to run, and the job's `PATH`.
    spawned: Option<(Arc<SpawnPlan>, String)>,
    environments: BTreeMap<Rank, Vec<(CString, CString)>>,
}

static PREPARED: OnceLock<Prepared> = OnceLock::new();
static SERVING: Mutex<Option<(Running, Directories)>> = Mutex::new(None);

/// However short the job's timeout, the server gets this long to start.
const LEAST_START_TIME: Duration = Duration::from_secs(60);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_step_start(
    host: *const abi::fenceline_host,
    step: *const abi::fenceline_step,
    environment: abi::fenceline_environment,
) -> bool {
    // SAFETY: the argument is as the header describes.
    let host = unsafe { Host::adopt(host) };
    let started = entry(|| {
        // SAFETY: as above.
        let step = unsafe { Step::copy(step) };
        let cannot_start = format!("cannot start on {}", step.node_name);
        let text = settings::lookup(&step.job_environment, Bootstrap::VARIABLE);
        let contact = text
            .and_then(Bootstrap::from_text_of_any_version)
            .ok_or_else(|| format!("{cannot_start}: srun did not use Fenceline"))?;
        let bootstrap = Bootstrap::from_text(text.unwrap_or_default())
            .map_err(|error| format!("srun's Fenceline sent {error}; install one release on all hosts"));
        environment.assign_text(Bootstrap::VARIABLE, None);
        environment.assign_text(net::SPAWNED_VARIABLE, None);
        let (identity, launcher) = introduce(&step, &contact);
        let mut herald = Herald::new(identity, launcher);
        guarded(|| serve(host, step, &bootstrap?, (identity, launcher), &mut herald, environment))
            .flatten()
            .map_err(|cause| {
                let text = format!("{cannot_start}: {cause}");
                herald.call(&LauncherRequest::End { report: Report::once(&text), code: 1 });
                text
            })
    });
    if started.is_none() {
        host.kill_step();
    }
    started.is_some()
}

/// Enough to reach the launcher, so that whatever fails later can be told to the user.
fn introduce(step: &Step, bootstrap: &Bootstrap) -> (Identity, Option<SocketAddr>) {
    let me = Peer { step: step.id, node: step.node.unwrap_or(NodeId(0)) };
    let protocol = Protocol { wire: wire::VERSION, pmix_major: 0, shape: 0 };
    // slurmd writes srun's address into the first variable of just this name. Any other is the job's own.
    let srun = step.job_environment.iter().find(|(name, _)| name == "SLURM_SRUN_COMM_HOST");
    let port = bootstrap
        .launcher_port
        .filter(|port| step.ports.as_ref().unwrap_or(&UNPRIVILEGED_PORTS).contains(port));
    let launcher = srun.and_then(|(_, address)| Some(SocketAddr::new(address.parse().ok()?, port?)));
    (Identity { job: step.job, me, secret: bootstrap.secret, protocol, port: 0 }, launcher)
}

fn serve(
    host: Host,
    step: Step,
    bootstrap: &Bootstrap,
    (mut identity, launcher): (Identity, Option<SocketAddr>),
    herald: &mut Herald,
    environment: abi::fenceline_environment,
) -> Result<(), String> {
    let (mut layout, node) = (step.layout?, step.node.ok_or("the step's node list does not have this node")?);
    let plan = bootstrap.plan.clone().map(Arc::new);
    if let Some(plan) = &plan {
        layout = layout.with_apps(plan.apps()).map_err(|error| error.to_string())?;
    }
    let variable = |name| settings::lookup(&step.job_environment, name).unwrap_or_default();
    let slots = slots::total(variable(slots::VARIABLE)).or(bootstrap.slots).unwrap_or_default();
    let spawned = plan.clone().map(|plan| (plan, variable("PATH").to_owned()));
    let settings::Resolved { settings, complaints, .. } =
        settings::resolve(&step.mpi_conf, &step.job_environment);
    // Components may have environments of their own, so the first node of each speaks for it.
    if layout.apps().iter().any(|app| app.ranks.first().and_then(|rank| layout.node_of(rank)) == Some(node)) {
        for complaint in complaints {
            if herald.call(&LauncherRequest::Report(Report::once(&complaint))).is_none() {
                log::error!("{complaint}");
            }
        }
    }
    // The job's owner can forge these lists, so no more is expanded than a cluster can have.
    let mut room = hostlist::MOST_NAMES;
    let within_room = |names: &Vec<String>| room.checked_sub(names.len()).map(|left| room = left).is_some();
    let switches: Vec<_> =
        bootstrap.switches.iter().map_while(|list| hostlist::expand(list)).take_while(within_room).collect();
    let shape = Shape::new(&settings, &layout, &switches);
    let digest = Sha256::digest(wire::encode(&(shape.width, &shape.switch_of, &shape.ring_turn)));
    identity.protocol.shape = digest.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte));

    let Step { job, id, owner, spool, ports, waits_for_children, .. } = step;
    let namespace = namespace_of(job, id, &bootstrap.secret);
    let descriptor = Arc::new(StepDescriptor {
        id,
        namespace,
        layout,
        secret: bootstrap.secret,
        port: bootstrap.node_port,
    });
    let programs = Arc::new(Programs::new(own_directory()?, owner, host.job_mounts(), &settings.site_env));
    let directories = Directories::create(
        (&spool, &step.tmp_fs),
        &settings,
        (job, id),
        &descriptor.namespace,
        programs.clone(),
    )?;
    let topology = cached_topology(&programs, &spool, settings.libraries.first().map(PathBuf::as_path));
    let local_step = LocalStep {
        job,
        id,
        namespace: descriptor.namespace.clone(),
        layout: descriptor.layout.clone(),
        node,
        universe: slots.max(descriptor.layout.size()),
        parent: plan.as_ref().map(|plan| plan.parent.clone()),
        uid: programs.owner.uid,
        gid: programs.owner.gid,
        working_directory: step.working_directory,
        scratch_base: directories.scratch_base.clone(),
        scratch: directories.scratch.clone(),
    };
    let settings = Arc::new(settings);
    let engine = engine::Config {
        descriptor: descriptor.clone(),
        node,
        settings: settings.clone(),
        members: engine::Config::members(&descriptor, &shape),
        shape: Arc::new(shape),
        fence_errors_reach_all: false,
    };
    let slurm = Arc::new(host);
    let mut config =
        NodeConfig { engine, identity, launcher, programs, waits_for_children, spool, ports, slurm, plan };
    let directory = directories.server.clone();
    let (running, (gate, environments, fence_errors_reach_all)) = Running::start(move |registry| {
        let settings = &config.engine.settings;
        let deadline = Instant::now() + settings.timeout.max(LEAST_START_TIME);
        let server = Server::launch(
            &config.programs,
            ServerConfig { step: local_step, settings, directory, topology },
        );
        let mut server = server.map_err(|error| error.to_string())?;
        let (version, fence_errors_reach_all) = server.wait_until_loaded(deadline)?;
        config.identity.protocol.pmix_major = version.major();
        config.engine.fence_errors_reach_all = fence_errors_reach_all;
        let (mut node, gate) = Node::new(config, server, registry).map_err(|error| error.to_string())?;
        let environments = node.server.wait_until_ready(deadline)?;
        crate::fault::panic_if_asked("start");
        Ok((node, (gate, environments, fence_errors_reach_all)))
    })?;
    *SERVING.lock().unwrap_or_else(PoisonError::into_inner) = Some((running, directories));

    let in_c = |(name, value): (String, String)| CString::new(name).ok().zip(CString::new(value).ok());
    let environments =
        environments.into_iter().map(|variables| variables.into_iter().filter_map(in_c).collect());
    let environments = descriptor.layout.ranks_on(node).iter().copied().zip(environments).collect();
    PREPARED
        .set(Prepared { gate, host, spawned, environments })
        .map_err(|_| "this process has served a step already")?;
    set_step_variables(environment, &step.job_environment, &settings.site_env, &descriptor);
    // MPI_Finalize would fence with the lost ranks, and this libpmix turns that error into the step's end.
    const SKIP_LAST_FENCE: &str = "OMPI_MCA_async_mpi_finalize";
    if settings.recover
        && !fence_errors_reach_all
        && settings::lookup(&step.job_environment, SKIP_LAST_FENCE).is_none()
    {
        environment.assign_text(SKIP_LAST_FENCE, Some("1"));
    }
    Ok(())
}

/// Other users cannot guess the name, which guards the step where the kernel cannot tell who connects. Open MPI
/// hashes it to 16 bits and adds the number after the `@`, which keeps a job's steps apart.
fn namespace_of(job: u32, step: StepId, secret: &Secret) -> String {
    let unguessable = hex::encode(&wire::handshake::sign(secret, "namespace", &[])[..16]);
    format!("slurm.pmix.{job}.{step}.{unguessable}@{}", step.0 % 0x7fff + 1)
}

/// Where this library lies, and the programs with it.
fn own_directory() -> Result<PathBuf, String> {
    let mut about = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills the record when it succeeds, and the name lasts as long as the library.
    let file = unsafe {
        (libc::dladdr((&raw const PREPARED).cast(), about.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(about.assume_init().dli_fname))
    };
    let directory = file.and_then(|file| Path::new(OsStr::from_bytes(file.to_bytes())).parent());
    directory
        .and_then(|directory| std::path::absolute(directory).ok())
        .ok_or("cannot tell where libfenceline.so is".into())
}

fn set_step_variables(
    environment: abi::fenceline_environment,
    job: &settings::Pairs,
    site: &settings::Pairs,
    descriptor: &StepDescriptor,
) {
    const TRANSPORT_KEY: &str = "OMPI_MCA_orte_precondition_transports";
    if settings::lookup(job, TRANSPORT_KEY).is_none() {
        let key = wire::handshake::sign(&descriptor.secret, "transport key", &[]);
        environment.assign_text(
            TRANSPORT_KEY,
            Some(&format!("{}-{}", hex::encode(&key[..8]), hex::encode(&key[8..16]))),
        );
    }
    environment.assign_text(
        "SLURM_PMIX_MAPPING_SERV",
        Some(&descriptor.layout.anl_map()).filter(|map| map.len() < 1 << 16).map(String::as_str),
    );
    environment.assign_text("FENCELINE_VERSION", Some(env!("CARGO_PKG_VERSION")));
    for (name, value) in site {
        environment.assign_text(name, Some(value));
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_task_start(rank: u32, environment: abi::fenceline_environment) -> bool {
    let started = entry(|| {
        let prepared = PREPARED.get().ok_or("a task is starting before its step")?;
        let variables = prepared
            .environments
            .get(&Rank(rank))
            .ok_or_else(|| format!("rank {rank} is not on this node"))?;
        let program =
            prepared.spawned.as_ref().and_then(|(plan, path)| Some((plan.program_of(Rank(rank))?, path)));
        let adopted = program.map_or(Ok(()), |(program, path)| {
            super::program::adopt(program, Rank(rank), path, &prepared.host, environment)
        });
        // These come last: a parent may pass on its own.
        variables.iter().for_each(|(name, value)| environment.assign(name, Some(value)));
        Ok(prepared.gate.pass(Rank(rank), adopted.as_ref().err()) && adopted.is_ok())
    });
    started == Some(true)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_step_finish() {
    entry(|| {
        if let Some((running, directories)) = SERVING.lock().unwrap_or_else(PoisonError::into_inner).take() {
            running.finish();
            // Only now: on a shared file system, other nodes' ranks use the scratch directory too.
            drop(directories);
        }
        Ok(())
    });
}
