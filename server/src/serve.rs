//! The server's main thread: it starts libpmix, and then carries out slurmstepd's commands and serves PMI.

use crate::acceptor::{self, Acceptor};
use crate::channel::{self, Commands, send};
use crate::pmi::{self, Pmi};
use crate::pmix::{library, server::Server, setup, workarounds};
use crate::{crash, descriptors, heap, inspect, process_map, rendezvous::Rendezvous, scratch, store::Store};
use fenceline_common::channel::{Command, LocalStep, Notice, Ready, Start};
use fenceline_common::{parts::Parts, step::Rank};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use std::{
    io,
    os::fd::{AsFd, FromRawFd, OwnedFd, RawFd},
    time::Instant,
};

/// Serves one step. The standard input must be the socket to slurmstepd, and this returns only if it is not.
pub fn serve() -> Result<(), String> {
    let socket = io::stdin().as_fd().try_clone_to_owned().and_then(|socket| Commands::open(socket.into()));
    let mut commands = socket.map_err(|error| error.to_string())?;
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        channel::fail(format!("internal error: {}", panic.payload_as_str().unwrap_or("a panic")))
    }));
    let Command::Start { start, listener, socket_owners, pmi_sockets } = commands.receive() else {
        return Err("the step was not described".into());
    };
    let Started { server, acceptor, mut pmi, mut warning, mut rendezvous } =
        start_up(*start, inherited(listener), socket_owners.map(inherited), pmi_sockets.map(inherited))
            .unwrap_or_else(|reason| channel::fail(reason));
    let clients = acceptor.clients();
    let mut unstarted_acceptor = Some(acceptor);
    let mut has_bindings = false;
    let mut parent_request = None;
    let mut parts = Parts::default();
    loop {
        // libpmix gives a rank the step's description only when it connects, so no rank is accepted before the
        // CPU bindings are in it. The acceptor's thread starts with the first connection, which spares a step
        // that does not use PMIx the cost. A spawned rank also waits for its parent's description, because from
        // libpmix 5 on a get of a job-level key fails at once if the server does not know the step.
        let acceptor = unstarted_acceptor.as_ref().filter(|_| has_bindings && parent_request.is_none());
        let sources =
            [acceptor.map(|acceptor| acceptor.listener().as_fd()), pmi.as_ref().map(Pmi::descriptor)];
        let deadlines = [
            pmi.as_ref().and_then(Pmi::next_deadline),
            rendezvous.as_ref().and_then(|file| file.due),
            server.pushed.lock().unwrap().expiry,
        ];
        let (has_command, [has_connection, has_pmi_input]) =
            commands.wait(sources, deadlines.into_iter().flatten().min());
        server.pushed.lock().unwrap().expire(Instant::now());
        if let Some(file) = &mut rendezvous {
            file.write_if_due(has_connection);
        }
        if let Some(pmi) = &mut pmi {
            if has_connection {
                pmi.singletons.stop();
            }
            if has_pmi_input {
                pmi.read_sockets();
            }
            pmi.tick(Instant::now());
        }
        if let Some(acceptor) = unstarted_acceptor.take_if(|_| has_connection) {
            if let Some(text) = warning.take() {
                send(Notice::Warning(text));
            }
            server.define_process_sets();
            if let Err(error) = acceptor.start() {
                channel::fail(format!("it cannot accept ranks: {error}"));
            }
        }
        if !has_command {
            continue;
        }
        let calls = |pmi: &Option<Pmi>| {
            clients.unanswered_calls().into_iter().chain(pmi.iter().flat_map(Pmi::calls)).collect()
        };
        let command = commands.receive();
        if command.outdates_pushes() {
            server.pushed.lock().unwrap().clear();
        }
        match command {
            Command::Start { .. } => channel::fail("it was started twice".into()),
            Command::Bindings(cpus) => {
                server.set_bindings(&cpus);
                has_bindings = true;
                parent_request = server.ask_for_parent();
            }
            Command::Answer(ticket, _) if Some(ticket) == parent_request => parent_request = None,
            Command::Answer(ticket, mut result) => {
                parts.complete(ticket, &mut result);
                match &mut pmi {
                    Some(pmi) if Pmi::owns(ticket) => pmi.answer(ticket, result),
                    _ => server.answer(ticket, result),
                }
            }
            Command::Part(part) => parts.add(part),
            Command::ReadLocal { id, rank, last_chance } => server.read_local(id, rank, last_chance),
            Command::Pushed { rank, life, data } => {
                server.pushed.lock().unwrap().insert(Instant::now() + life, rank, data.joined())
            }
            Command::Describe(other) => server.describe_step(other),
            Command::Forget(step, namespace) => server.forget_step(step, namespace),
            Command::Raise(event) => server.raise(&event),
            Command::Lost(namespace, ranks) => server.announce_losses(&namespace, &ranks),
            Command::Probe { exited } => {
                if let Some(pmi) = &mut pmi {
                    pmi.drain(&exited);
                }
                if let Some(file) = &mut rendezvous {
                    file.restore_soon();
                }
                server.answer_probe(exited);
            }
            Command::FindWaits(tasks) => {
                let has_pmi_call = pmi.iter().flat_map(Pmi::calls).next().is_some();
                send(Notice::Waits(inspect::waits(calls(&pmi), has_pmi_call, &tasks)))
            }
            Command::Inspect { id, tasks, stacks } => inspect::start(id, tasks, stacks, calls(&pmi)),
            Command::Signal(tasks, signal) => inspect::signal(&tasks, signal),
        }
    }
}

struct Started {
    server: &'static Server,
    acceptor: Acceptor,
    pmi: Option<Pmi>,
    /// A line for the user, which matters only if a rank connects.
    warning: Option<String>,
    rendezvous: Option<Rendezvous>,
}

fn start_up(
    start: Start,
    listener: OwnedFd,
    socket_owners: Option<OwnedFd>,
    pmi_sockets: Option<OwnedFd>,
) -> Result<Started, String> {
    let Start {
        mut step,
        settings,
        directory,
        container_mount,
        topology,
        shared_directory,
        program,
        pmi_presets,
    } = start;
    let (share_topology, survives_losses) = (settings.share_topology, !settings.loss_ends_step());
    crash::install_handler();
    heap::use_one_arena();
    descriptors::prepare(&listener, step.local_ranks().len());
    scratch::create_for_server(&directory)?;
    scratch::create(&step.scratch)?;
    let scratch_on_host = step.scratch.clone();
    if let Some(mount) = &container_mount {
        step.scratch = scratch::in_container(&step.scratch, mount);
        step.scratch_base = scratch::in_container(&step.scratch_base, mount);
    }

    let libpmix = library::choose_library(&settings.libraries, settings.library_version.as_deref())?;
    let version = libpmix.version;
    let fence_errors_reach_all = workarounds::fence_errors::reach_all(version);
    send(Notice::Loaded { version: [version.0, version.1, version.2], fence_errors_reach_all });

    let (store, warning) = match Store::choose(libpmix, &step, &settings, &program, shared_directory) {
        Ok(store) => {
            let advice = store.advice(version, &step, &settings).filter(|_| step.node.0 == 0);
            (store, advice)
        }
        Err(refusal) => (Store::PRIVATE, Some(refusal)),
    };
    let has_shared_store = store.shares_description();

    let serial_closes = survives_losses && workarounds::serial_closes::are_needed(version, &step);
    let config = acceptor::Config { step: &step, version, serial_closes, admits_tools: settings.tools };
    let mut acceptor = Acceptor::new(listener.into(), socket_owners, config)
        .map_err(|error| format!("cannot listen for ranks: {error}"))?;
    let (clients, process_map) = (acceptor.clients(), process_map::of(&step.layout));
    let spawn_prefix = settings.spawn_prefix.clone();
    let config = setup::Config {
        step,
        directory,
        store,
        topology,
        share_topology,
        survives_losses,
        spawn_prefix,
        clients,
    };
    let server = Server::start(libpmix, config)?;
    let config = pmi::Config {
        step: &server.step,
        clients: acceptor.clients(),
        spawn_prefix: settings.spawn_prefix,
        presets: pmi_presets,
        process_map: process_map.clone(),
    };
    let pmi = pmi_sockets.map(|sockets| Pmi::new(sockets, config)).transpose();
    let pmi = pmi.map_err(|error| format!("cannot serve PMI: {error}"))?;
    let mut environment_of = |(local_rank, &rank)| {
        let mut variables = server.environment(rank)?;
        variables.extend(pmi.iter().flat_map(|pmi| pmi.variables(rank)));
        if settings.mpirun_variables {
            variables.extend(mpirun_variables(&server.step, rank, local_rank));
        }
        for (name, value) in &mut variables {
            if name.starts_with("PMIX_SERVER_URI") {
                *value = acceptor.redirect_uri(value)?;
            } else if let Some(mount) = container_mount.as_ref().filter(|_| name.ends_with("_TMPDIR")) {
                *value = scratch::in_container(value.as_ref(), mount).to_string_lossy().into();
            }
        }
        Ok::<_, String>(variables)
    };
    let environments = server.step.local_ranks().iter().enumerate().map(&mut environment_of);
    let mut rank_variables = environments.collect::<Result<Vec<_>, _>>()?;
    let common_variables = take_common(&mut rank_variables);
    let uri = common_variables.iter().find(|(name, _)| name.starts_with("PMIX_SERVER_URI"));
    let rendezvous =
        uri.filter(|_| settings.tools).map(|(_, uri)| Rendezvous::new(&scratch_on_host, uri, version));
    let thread = server.thread_id();
    send(Notice::Ready(Ready { common_variables, rank_variables, has_shared_store, process_map, thread }));
    workarounds::timers::warn_of_group_crash(version);
    Ok(Started { server, acceptor, pmi, warning, rendezvous })
}

/// Takes out the variables that all ranks have. slurmstepd keeps the rest for each rank, and forks with them.
fn take_common(environments: &mut [Vec<(String, String)>]) -> Vec<(String, String)> {
    let mut common = environments.first().cloned().unwrap_or_default();
    common.retain(|variable| environments.iter().all(|environment| environment.contains(variable)));
    for environment in environments {
        environment.retain(|variable| !common.contains(variable));
    }
    common
}

/// What scripts expect of Open MPI's launcher.
fn mpirun_variables(step: &LocalStep, rank: Rank, local_rank: usize) -> [(String, String); 4] {
    let (size, local_size) = (step.layout.size() as usize, step.local_ranks().len());
    [("RANK", rank.index()), ("SIZE", size), ("LOCAL_RANK", local_rank), ("LOCAL_SIZE", local_size)]
        .map(|(name, value)| (format!("OMPI_COMM_WORLD_{name}"), value.to_string()))
}

fn inherited(descriptor: RawFd) -> OwnedFd {
    // SAFETY: slurmstepd left it open for this process, and names it once.
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
    fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).expect("the descriptor is open");
    descriptor
}
