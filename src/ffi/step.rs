//! The entry points that run in slurmstepd. This is where the parts are put together.

use super::host::{Host, entry};
use super::{abi, convert::Step, program, variables};
use crate::collective::Shape;
use crate::engine;
use crate::launcher::SPAWNED_VARIABLE;
use crate::slurm::Slurm;
use crate::step::{
    Layout, NodeId, Peer, Rank, Secret, Settings, StepDescriptor, StepId, hostlist, settings, slots,
};
use crate::stepd::directories::{Directories, Places};
use crate::stepd::node::{NodeConfig, TaskSetup};
use crate::stepd::srun_client::{SrunClient, UNPRIVILEGED_PORTS};
use crate::stepd::{event_loop::EventLoop, pmi_sockets::PmiSockets, programs::Programs};
use crate::stepd::{step_log::StepLog, tasks::Gate, topology::cached_topology, trace};
use crate::threads::{guarded, lock};
use crate::transport::{connection::Identity, socket_name};
use crate::wire::{self, Bootstrap, LauncherRequest, Report, SpawnPlan};
use fenceline_common::channel::{LocalStep, Start, TaskProgram};
use nix::sys::resource::{Resource, getrlimit};
use sha2::{Digest, Sha256};
use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, OsStr},
    io,
    mem::MaybeUninit,
    net::SocketAddr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
    time::{Instant, SystemTime},
};

/// All that a forked task needs, made before the fork.
struct Prepared {
    gate: Gate,
    server_pid: u32,
    pmi_sockets: Option<PmiSockets>,
    host: Host,
    /// If the step was spawned: what its tasks are to run, and the job's `PATH`.
    spawned: Option<(Arc<SpawnPlan>, String)>,
    common_variables: Vec<(CString, CString)>,
    rank_variables: BTreeMap<Rank, Vec<(CString, CString)>>,
    /// The directory of the shared store, if the server uses one.
    shared_store: Option<CString>,
}

static PREPARED: OnceLock<Prepared> = OnceLock::new();
static SERVING: Mutex<Option<(EventLoop, Directories)>> = Mutex::new(None);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_step_start(
    host: *const abi::fenceline_host,
    step: *const abi::fenceline_step,
    environment: abi::fenceline_environment,
) -> bool {
    let started_at = Instant::now();
    // SAFETY: the argument is as the header describes.
    let host = unsafe { Host::adopt(host) };
    let mut is_to_kill_step = true;
    let started = entry(|| {
        // SAFETY: as above.
        let step = unsafe { Step::copy(step) };
        let cannot_start = format!("cannot start on {}", step.node_name);
        let text =
            settings::lookup(&step.job_environment, Bootstrap::VARIABLE).unwrap_or_default().to_owned();
        let Some(bootstrap) = Bootstrap::from_text_of_any_version(&text) else {
            return Err(io::Error::other(format!("{cannot_start}: srun did not use Fenceline")));
        };
        environment.assign_text(Bootstrap::VARIABLE, None);
        environment.assign_text(Bootstrap::OPTIONS_VARIABLE, None);
        environment.assign_text(SPAWNED_VARIABLE, None);
        // With these two, whatever fails from here on can be told to the user.
        let me = Peer { step: step.id, node: step.node.unwrap_or(NodeId(0)) };
        let identity = Identity::new(step.job, me, bootstrap.secret);
        let srun_address = srun_address(&step, &bootstrap);
        let step_log = step_log_of(&step);
        let first_node = Some(step.node_name.clone()).filter(|_| me.node == NodeId(0));
        let outcome = guarded(|| {
            let bootstrap = Bootstrap::from_text(&text).map_err(|error| {
                io::Error::other(format!("srun's Fenceline sent {error}; install one release on all hosts"))
            })?;
            serve(host, step, &bootstrap, (identity, srun_address), started_at, step_log.clone(), environment)
        });
        let Err(cause) = outcome else { return Ok(()) };
        let text = format!("{cannot_start}: {cause}");
        let mut srun = SrunClient::new(identity, srun_address);
        srun.call(&LauncherRequest::End { report: Report::once(&text), code: 1 });
        is_to_kill_step = srun.is_to_kill_step();
        if let Some((mut log, node)) = step_log.zip(first_node) {
            log.blame_node(&node, &text);
            log.write();
        }
        Err(io::Error::other(text))
    });
    if started.is_none() {
        trace::finish();
        if is_to_kill_step {
            host.kill_step();
        }
    }
    started.is_some()
}

/// The job's environment has no say in it.
fn step_log_of(step: &Step) -> Option<StepLog> {
    let target = settings::resolve(&step.mpi_conf, &[]).settings.step_log?;
    Some(StepLog::new(target, step.job, step.id, step.owner.uid, step.layout.as_ref().ok()?))
}

fn srun_address(step: &Step, bootstrap: &Bootstrap) -> Option<SocketAddr> {
    // slurmd writes srun's address into the first variable of exactly this name. Any other is the job's own.
    let (_, address) = step.job_environment.iter().find(|(name, _)| name == "SLURM_SRUN_COMM_HOST")?;
    let allowed_ports = step.ports.as_ref().unwrap_or(&UNPRIVILEGED_PORTS);
    let port = bootstrap.launcher_port.filter(|port| allowed_ports.contains(port))?;
    Some(SocketAddr::new(address.parse().ok()?, port))
}

/// Starts the PMIx server and the event loop, and prepares what the tasks need.
fn serve(
    host: Host,
    step: Step,
    bootstrap: &Bootstrap,
    (mut identity, srun_address): (Identity, Option<SocketAddr>),
    started_at: Instant,
    step_log: Option<StepLog>,
    environment: abi::fenceline_environment,
) -> io::Result<()> {
    let Step { job, id, spool, job_environment, .. } = step;
    let mut layout = step.layout.map_err(io::Error::other)?;
    let node = step.node.ok_or_else(|| io::Error::other("the step's node list does not have this node"))?;
    check_descriptors(layout.ranks_on(node).len(), step.task_descriptors)?;
    let plan = bootstrap.plan.clone().map(Arc::new);
    if let Some(plan) = &plan {
        layout = layout.with_apps(plan.apps()).map_err(io::Error::other)?;
    }
    let settings::Resolved { mut settings, complaints, in_force } =
        settings::resolve(&step.mpi_conf, &with_sruns_options(&job_environment));
    settings.is_interactive = step.has_terminal && layout.size() == 1;
    let settings = Arc::new(settings);
    let srun = || SrunClient::new(identity, srun_address);
    trace::start(
        format!("{job}.{id} {}", step.node_name),
        started_at,
        step.slurm_logs_debug,
        settings.trace.then(srun),
    );
    log::debug!(
        "the step starts at {:.6} in Unix time, with {} of its {} ranks here",
        SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .saturating_sub(started_at.elapsed())
            .as_secs_f64(),
        layout.ranks_on(node).len(),
        layout.size()
    );
    // The components of a heterogeneous step may have different settings, so the first node of each reports.
    if layout.apps().iter().any(|app| app.ranks.first().and_then(|rank| layout.node_of(rank)) == Some(node)) {
        report_complaints(srun(), &complaints);
    }
    let shape = shape_of(&settings, &layout, bootstrap);
    let digest = Sha256::digest(wire::encode(&(shape.width, &shape.switch_of, &shape.ring_turn)));
    identity.protocol.shape = digest.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte));

    let namespace = namespace_of(job, id, &bootstrap.secret);
    let programs =
        Arc::new(Programs::new(own_directory()?, step.owner, host.job_mounts(), &settings.site_env));
    let container = step.container_mount.as_ref().map(|mount| mount.source.as_path());
    // Any user can make a name in /dev/shm, so this one cannot be guessed. Several nodes may share a host.
    let unguessable = wire::handshake::sign(&bootstrap.secret, &format!("store {}", node.0), &[]);
    let shared = PathBuf::from(format!("/dev/shm/pmix.{job}.{id}.{}", hex::encode(&unguessable[..8])));
    let places = Places { spool: &spool, tmp_fs: &step.tmp_fs, container, shared: &shared };
    let directories = Directories::create(places, &settings, (job, id), &namespace, programs.clone())?;
    log::debug!("the step's directories are made");
    let variable = |name| settings::lookup(&job_environment, name).unwrap_or_default();
    let slots = match bootstrap.slots {
        Some(0) => 0,
        from_srun => slots::total(variable(slots::VARIABLE)).or(from_srun).unwrap_or_default(),
    };
    let server = Start {
        step: LocalStep {
            job,
            id,
            namespace: namespace.clone(),
            layout: layout.clone(),
            node,
            universe: slots.max(layout.size()),
            parent: plan.as_ref().map(|plan| plan.parent.clone()),
            uid: programs.owner.uid,
            gid: programs.owner.gid,
            working_directory: step.working_directory,
            scratch_base: directories.scratch_base.clone(),
            scratch: directories.scratch.clone(),
        },
        settings: (*settings).clone(),
        directory: directories.server.clone(),
        container_mount: step.container_mount,
        topology: cached_topology(&programs, &spool, settings.libraries.first().map(PathBuf::as_path)),
        shared_directory: shared.clone(),
        program: TaskProgram {
            name: step.program,
            variables: job_environment.iter().filter(|(name, _)| TaskProgram::needs(name)).cloned().collect(),
        },
        pmi_presets: plan.as_ref().map(|plan| plan.pmi_presets()).unwrap_or_default(),
    };
    let descriptor = Arc::new(StepDescriptor {
        id,
        namespace,
        layout,
        secret: bootstrap.secret,
        port: bootstrap.node_port,
    });
    let engine = engine::Config {
        descriptor: descriptor.clone(),
        node,
        settings: settings.clone(),
        members: engine::Config::members(&descriptor, &shape),
        shape: Arc::new(shape),
        // The node sets this when it knows which libpmix the server has loaded.
        fence_errors_reach_all: false,
    };
    let (event_loop, TaskSetup { gate, ready, server_pid, pmi_sockets, fence_errors_reach_all }) =
        EventLoop::start(NodeConfig {
            engine,
            server,
            identity,
            srun_address,
            programs,
            waits_for_children: step.waits_for_children,
            relay_socket: spool.join(socket_name(job, id)),
            ports: step.ports,
            slurm: Arc::new(host),
            plan: plan.clone(),
            step_log,
        })?;
    *lock(&SERVING) = Some((event_loop, directories));

    let in_c = |(name, value): (String, String)| CString::new(name).ok().zip(CString::new(value).ok());
    let all_in_c = |variables: Vec<_>| variables.into_iter().filter_map(in_c).collect();
    let common_variables = all_in_c(ready.common_variables);
    let rank_variables = ready.rank_variables.into_iter().map(all_in_c);
    let rank_variables = descriptor.layout.ranks_on(node).iter().copied().zip(rank_variables).collect();
    let spawned = plan.map(|plan| (plan, variable("PATH").to_owned()));
    let shared_store = CString::new(shared.as_os_str().as_bytes()).ok().filter(|_| ready.has_shared_store);
    PREPARED
        .set(Prepared {
            gate,
            server_pid,
            pmi_sockets,
            host,
            spawned,
            common_variables,
            rank_variables,
            shared_store,
        })
        .map_err(|_| io::Error::other("this process has served a step already"))?;
    variables::set_for_open_mpi(
        environment,
        &job_environment,
        &settings,
        &descriptor.secret,
        fence_errors_reach_all,
    );
    variables::set_for_pmi(environment, &job_environment, settings.pmi);
    variables::show_settings(environment, &job_environment, &in_force);
    variables::set_general(environment, &settings.site_env, &ready.process_map);
    Ok(())
}

/// A slurmstepd that runs out of descriptors cannot tell the controller so. It hangs, and its node is drained.
fn check_descriptors(tasks: usize, for_tasks: u64) -> io::Result<()> {
    /// Slurm's and Fenceline's, without the links to other nodes.
    const OTHERS: u64 = 32;
    let (needed, (limit, _)) = (for_tasks + OTHERS, getrlimit(Resource::RLIMIT_NOFILE)?);
    if limit >= needed {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "{tasks} tasks need {needed} open files, and slurmd's limit is {limit}; raise its LimitNOFILE"
    )))
}

/// The last value of a name counts, so the job's own variables win.
fn with_sruns_options(job_environment: &settings::Pairs) -> Vec<(String, String)> {
    let options = settings::lookup(job_environment, Bootstrap::OPTIONS_VARIABLE).unwrap_or_default();
    let pairs = options.split(';').filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).chain(job_environment.iter().cloned()).collect()
}

/// Tells the user of settings whose values were not understood.
fn report_complaints(mut srun: SrunClient, complaints: &[String]) {
    for complaint in complaints {
        if srun.call(&LauncherRequest::Report(Report::once(complaint))).is_none() {
            log::error!("{complaint}");
        }
    }
}

fn shape_of(settings: &Settings, layout: &Layout, bootstrap: &Bootstrap) -> Shape {
    // The job's owner can forge the switches' host lists, so no more names are expanded than a cluster can have.
    let mut switches = Vec::new();
    let mut name_count = 0;
    for names in bootstrap.switches.iter().map_while(|list| hostlist::expand(list)) {
        name_count += names.len();
        if name_count > hostlist::MOST_NAMES {
            break;
        }
        switches.push(names);
    }
    Shape::new(settings, layout, &switches)
}

/// The name of the step's PMIx namespace. Other users cannot guess it, which keeps them out where the kernel
/// cannot tell who connects. Open MPI hashes it to 16 bits and adds the number after the `@`, which keeps a
/// job's steps apart.
fn namespace_of(job: u32, step: StepId, secret: &Secret) -> String {
    let unguessable = hex::encode(&wire::handshake::sign(secret, "namespace", &[])[..16]);
    format!("slurm.pmix.{job}.{step}.{unguessable}@{}", step.0 % 0x7fff + 1)
}

/// Where this library lies, and the programs with it.
fn own_directory() -> io::Result<PathBuf> {
    let unknown = || io::Error::other("cannot tell where libfenceline.so is");
    let mut about = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills the record when it succeeds, and the name lasts as long as the library.
    let file = unsafe {
        if libc::dladdr((&raw const PREPARED).cast(), about.as_mut_ptr()) == 0 {
            return Err(unknown());
        }
        CStr::from_ptr(about.assume_init().dli_fname)
    };
    let directory = Path::new(OsStr::from_bytes(file.to_bytes())).parent();
    directory.and_then(|directory| std::path::absolute(directory).ok()).ok_or_else(unknown)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_task_start(rank: u32, environment: abi::fenceline_environment) -> bool {
    let started = entry(|| {
        let rank = Rank(rank);
        let prepared =
            PREPARED.get().ok_or_else(|| io::Error::other("a task is starting before its step"))?;
        let Some(variables) = prepared.rank_variables.get(&rank) else {
            return Err(io::Error::other(format!("rank {rank} is not on this node")));
        };
        let mut error = None;
        if let Some((plan, path)) = &prepared.spawned
            && let Some(program) = plan.program_of(rank)
        {
            error = program::prepare(program, rank, path, &prepared.host, environment).err();
        }
        // These come last, because a spawning rank may have passed on its own values of them.
        for (name, value) in prepared.common_variables.iter().chain(variables) {
            environment.assign(name, Some(value));
        }
        if let Some(sockets) = &prepared.pmi_sockets {
            // Most tasks never use the socket, so none fails for want of it. An MPI library reports the bad number.
            environment.assign_text("PMI_FD", Some(&sockets.connect_task(rank).unwrap_or(-1).to_string()));
        }
        // Under Yama this lets the server sample the task's stack. Without Yama the call fails, and is not needed.
        // SAFETY: the call takes only numbers.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(prepared.server_pid), 0, 0, 0) };
        // A SPANK plugin may have given the task a /dev/shm of its own by now.
        if prepared.shared_store.as_deref().is_some_and(|path| nix::sys::stat::stat(path).is_err()) {
            environment.assign(c"PMIX_GDS_MODULE", Some(c"hash"));
        }
        // A task that lacks its program runs the placeholder, which fails. Refusing it would have Slurm blame the plugin.
        Ok(prepared.gate.wait_for_release(rank, error.as_ref()))
    });
    started == Some(true)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fenceline_step_finish() {
    entry(|| {
        if let Some((event_loop, directories)) = lock(&SERVING).take() {
            event_loop.finish();
            log::debug!("no other node needs this one any more");
            // This waits for the other nodes, whose ranks use the scratch directory too on a shared file system.
            drop(directories);
            log::debug!("the step's directories are removed, and the node ends");
            trace::finish();
        }
        Ok(())
    });
}
