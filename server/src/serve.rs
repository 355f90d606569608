//! The server's main thread: it starts libpmix, and then carries out slurmstepd's commands.

use crate::acceptor::{self, Acceptor};
use crate::channel::{self, Commands, send};
use crate::pmix::{library, server::Server, setup, workarounds};
use crate::{crash, descriptors, process_map, scratch, store::Store};
use fenceline_common::channel::{Command, Notice, Ready, Start};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use std::{
    io,
    os::fd::{AsFd, FromRawFd, OwnedFd, RawFd},
};

/// Serves one step. The standard input must be the socket to slurmstepd, and this returns only if it is not.
pub fn serve() -> Result<(), String> {
    let socket = io::stdin().as_fd().try_clone_to_owned().and_then(|socket| Commands::open(socket.into()));
    let mut commands = socket.map_err(|error| error.to_string())?;
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        channel::fail(format!("internal error: {}", panic.payload_as_str().unwrap_or("a panic")))
    }));
    let Command::Start { start, listener, socket_owners } = commands.receive() else {
        return Err("the step was not described".into());
    };
    let (server, acceptor, mut warning) = start_up(*start, inherited(listener), socket_owners.map(inherited))
        .unwrap_or_else(|reason| channel::fail(reason));
    let mut unstarted_acceptor = Some(acceptor);
    let mut has_bindings = false;
    let mut parent_request = None;
    loop {
        // libpmix gives a rank the step's description only when it connects, so no rank is accepted before the
        // CPU bindings are in it. The acceptor's thread starts with the first connection, which spares a step
        // that does not use PMIx the cost. A spawned rank also waits for its parent's description, because from
        // libpmix 5 on a get of a job-level key fails at once if the server does not know the step.
        if has_bindings
            && parent_request.is_none()
            && let Some(acceptor) =
                unstarted_acceptor.take_if(|acceptor| commands.wait_unless_readable(acceptor.listener()))
        {
            if let Some(text) = warning.take() {
                send(Notice::Warning(text));
            }
            server.define_process_sets();
            if let Err(error) = acceptor.start() {
                channel::fail(format!("it cannot accept ranks: {error}"));
            }
        }
        match commands.receive() {
            Command::Start { .. } => channel::fail("it was started twice".into()),
            Command::Bindings(cpus) => {
                server.set_bindings(&cpus);
                has_bindings = true;
                parent_request = server.ask_for_parent();
            }
            Command::Answer(ticket, _) if Some(ticket) == parent_request => parent_request = None,
            Command::Answer(ticket, result) => server.answer(ticket, result),
            Command::ReadLocal { id, rank, last_chance } => server.read_local(id, rank, last_chance),
            Command::Describe(other) => server.describe_step(other),
            Command::Forget(step, namespace) => server.forget_step(step, namespace),
            Command::Raise(event) => server.raise(&event),
            Command::Lost(namespace, ranks) => server.announce_losses(&namespace, &ranks),
            Command::Probe { exited } => server.answer_probe(exited),
        }
    }
}

/// Also returns a line for the user, which matters only if a rank connects.
fn start_up(
    start: Start,
    listener: OwnedFd,
    socket_owners: Option<OwnedFd>,
) -> Result<(&'static Server, Acceptor, Option<String>), String> {
    let Start { mut step, settings, directory, container_mount, topology, shared_directory, program } = start;
    let (share_topology, survives_losses) = (settings.share_topology, !settings.loss_ends_step());
    crash::install_handler();
    // With one arena, libpmix's thread reuses the megabytes that this thread frees once the step is described.
    // SAFETY: no other thread has started.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    descriptors::prepare(&listener, step.local_ranks().len());
    scratch::create_for_server(&directory)?;
    scratch::create(&step.scratch)?;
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
    let config = acceptor::Config { step: &step, version, serial_closes };
    let mut acceptor = Acceptor::new(listener.into(), socket_owners, config)
        .map_err(|error| format!("cannot listen for ranks: {error}"))?;
    let (clients, process_map) = (acceptor.clients(), process_map::of(&step.layout));
    let spawn_prefix = settings.spawn_prefix;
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
    let mut environments = server.environments()?;
    for (name, value) in environments.iter_mut().flatten() {
        if name.starts_with("PMIX_SERVER_URI") {
            *value = acceptor.redirect_uri(value)?;
        } else if let Some(mount) = container_mount.as_ref().filter(|_| name.ends_with("_TMPDIR")) {
            *value = scratch::in_container(value.as_ref(), mount).to_string_lossy().into();
        }
    }
    send(Notice::Ready(Ready { environments, has_shared_store, process_map, thread: server.thread_id() }));
    workarounds::timers::warn_of_group_crash(version);
    Ok((server, acceptor, warning))
}

fn inherited(descriptor: RawFd) -> OwnedFd {
    // SAFETY: slurmstepd left it open for this process, and names it once.
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
    fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).expect("the descriptor is open");
    descriptor
}
