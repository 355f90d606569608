//! Starts libpmix's server, and tells it about the step.

use super::info::{self, Infos, MallocText, Value};
use super::server::{SERVER, Server};
use super::{describe, environment, library::Libpmix, namespace, tickets::Tickets, upcalls, workarounds};
use crate::{channel::send, clients::Clients, store::Store, sys, topology};
use fenceline_common::channel::{Affinity, LocalStep, Notice, OtherStep};
use fenceline_common::step::{Rank, settings::SpawnPrefix};
use fenceline_common::{Request, Ticket};
use std::{
    collections::HashMap,
    path::PathBuf,
    ptr,
    sync::{Arc, Mutex, mpsc},
};

pub struct Config {
    pub step: LocalStep,
    pub directory: PathBuf,
    pub store: Store,
    pub topology: Option<String>,
    pub share_topology: bool,
    pub survives_losses: bool,
    pub spawn_prefix: Option<SpawnPrefix>,
    pub clients: Arc<Clients>,
}

impl Server {
    pub fn start(libpmix: &'static Libpmix, config: Config) -> Result<&'static Self, String> {
        let Config {
            step,
            directory,
            store,
            topology,
            share_topology,
            survives_losses,
            spawn_prefix,
            clients,
        } = config;
        environment::configure(&store, &directory);
        let server = SERVER.get_or_init(|| Self {
            libpmix,
            step,
            survives_losses,
            spawn_prefix,
            clients,
            tickets: Tickets::new(),
            saves: Mutex::default(),
            pushed: Mutex::default(),
            other_steps: Mutex::default(),
            forgotten_steps: Mutex::default(),
        });
        let (loaded, xml) = topology::load(libpmix, topology)?;
        let path = || Value::Text(directory.to_string_lossy().into());
        let mut infos = Infos::default()
            .with(sys::PMIX_SERVER_NSPACE, Value::Text(namespace::of_servers(&server.step)))
            .with(sys::PMIX_SERVER_RANK, Value::Rank(server.step.node.0))
            .with(sys::PMIX_SERVER_TMPDIR, path())
            .with(sys::PMIX_SYSTEM_TMPDIR, path())
            .with(sys::PMIX_HOSTNAME, Value::Text(server.step.node_name().into()))
            .with(sys::PMIX_HOSTNAME_KEEP_FQDN, Value::Bool(true))
            .with(sys::PMIX_NODEID, Value::U32(server.step.node.0))
            .with(sys::PMIX_TOPOLOGY2, Value::Topology(loaded));
        if let Some(shared) = &store.directory {
            infos.add(sys::PMIX_DSTPATH, Value::Text(shared.to_string_lossy().into()));
        }
        let (info, count) = infos.raw();
        let mut table = upcalls::table();
        // SAFETY: libpmix copies the table, whose padding covers any later size, and what it needs of the array.
        libpmix.check("start its server", unsafe {
            libpmix.PMIx_server_init(ptr::from_mut(&mut table).cast(), info, count)
        })?;

        server.watch_connections()?;
        let describe::Description { infos: mut description, later } = describe::own_step(&server.step);
        if let Some(xml) = xml.filter(|_| share_topology) {
            // A rank whose hwloc cannot map the file falls back to the XML.
            description.add(sys::PMIX_HWLOC_XML_V2, Value::Text(xml));
            if let Some(file) = store.directory.map(|shared| shared.join("topology"))
                && let Some((address, length)) = topology::share(libpmix, &loaded, &file)
            {
                description.add(sys::PMIX_HWLOC_SHMEM_FILE, Value::Text(file.to_string_lossy().into()));
                description.add(sys::PMIX_HWLOC_SHMEM_ADDR, Value::Size(address));
                description.add(sys::PMIX_HWLOC_SHMEM_SIZE, Value::Size(length));
            }
        }
        if workarounds::absent_rank::is_needed(libpmix.version, &server.step) {
            workarounds::absent_rank::register(server, description)?;
        } else {
            server.register(description)?;
        }
        for (rank, about) in later {
            server.store(rank.0, about)?;
        }
        // Registration files the session's id where a rank's `PMIx_Get` does not look for it.
        let session = Infos::default().with(sys::PMIX_SESSION_ID, Value::U32(server.step.job));
        server.store(sys::RANK_WILDCARD, session)?;
        Ok(server)
    }

    fn watch_connections(&self) -> Result<(), String> {
        let mut code = sys::PMIX_ERR_LOST_CONNECTION;
        // SAFETY: without a callback the call blocks, and keeps no argument but the handler.
        let id = unsafe {
            self.libpmix.PMIx_Register_event_handler(
                &mut code,
                1,
                ptr::null_mut(),
                0,
                Some(upcalls::clients::lost_connection),
                None,
                ptr::null_mut(),
            )
        };
        self.libpmix.check("register a handler", id.min(sys::PMIX_SUCCESS))
    }

    /// The variables by which a local rank finds the server.
    pub fn environment(&self, rank: Rank) -> Result<Vec<(String, String)>, String> {
        let proc = namespace::proc(&self.step.namespace, rank.0);
        let mut list = ptr::null_mut();
        // SAFETY: libpmix allocates the list and each string in it, and leaves them to us.
        let (status, assignments) = unsafe {
            let status = self.libpmix.PMIx_server_setup_fork(&proc, &mut list);
            let texts: Vec<_> = info::c_strs(list)
                .iter()
                .filter_map(|text| MallocText::own(text.as_ptr().cast_mut()))
                .collect();
            libc::free(list.cast());
            (status, texts)
        };
        self.libpmix.check("prepare a rank's environment", status)?;
        let split = |assignment: &MallocText| {
            let assignment = assignment.as_c_str().to_string_lossy();
            assignment.split_once('=').map(|(name, value)| (name.into(), value.into()))
        };
        Ok(assignments.iter().filter_map(split).collect())
    }

    /// The kernel's id for libpmix's thread.
    pub fn thread_id(&self) -> i32 {
        let (sender, id) = mpsc::channel();
        self.on_progress_thread(move |_| _ = sender.send(nix::unistd::gettid()));
        id.recv().expect("libpmix calls back").as_raw()
    }

    /// Answers slurmstepd from libpmix's thread, which shows that the thread is not stuck. The answer lists those
    /// of the `exited` ranks whose last messages libpmix has yet to read.
    pub fn answer_probe(&self, mut exited: Vec<Rank>) {
        self.clients.activity.rearm();
        self.on_progress_thread(move |server| {
            exited.retain(|&rank| server.clients.has_unread_bytes(rank));
            // libpmix queues a message that it has read, and may queue it once more before the upcall. Two
            // more trips through its queue put this answer behind those upcalls.
            server.on_progress_thread(|server| {
                server.on_progress_thread(|_| send(Notice::Alive { unread: exited }))
            });
        });
    }

    pub fn describe_step(&self, other: OtherStep) {
        self.register_other(&other.namespace, describe::other_step(&self.step, &other, self.libpmix.version));
        // An upcall that finds the step here relies on libpmix having it, so this goes behind the registration.
        self.on_progress_thread(move |server| _ = server.other_steps.lock().unwrap().insert(other.id, other));
    }

    /// Asks slurmstepd to describe the step that spawned this one, if one did. Returns the request's ticket.
    pub fn ask_for_parent(&self) -> Option<Ticket> {
        let (name, _) = self.step.parent.as_ref()?;
        let parent = namespace::step_of(self.step.job, &info::c_string(name.as_str()))?;
        let ticket = self.tickets.issue();
        send(Notice::Request(ticket, Request::FindStep(parent)));
        Some(ticket)
    }

    /// MPICH learns of process sets only from the event that libpmix raises here, and keeps for ranks that ask later.
    /// The event lists the members, at 260 bytes each for every rank that listens. So it is left out where the set
    /// is the whole step or has no member on this node, and in large steps.
    pub fn define_process_sets(&self) {
        let (step, apps) = (&self.step, self.step.layout.apps());
        if apps.len() == 1 || step.layout.size() > describe::LARGE_STEP {
            return;
        }
        for (number, app) in apps.iter().enumerate() {
            if !step.local_ranks().iter().any(|&rank| app.ranks.contains(rank)) {
                continue;
            }
            let members =
                Vec::from_iter(app.ranks.iter().map(|rank| namespace::proc(&step.namespace, rank.0)));
            let name = info::c_string(describe::pset_name(number));
            // libpmix returns a status that it has never set.
            // SAFETY: the call blocks, and copies its arguments.
            unsafe {
                self.libpmix.PMIx_server_define_process_set(
                    members.as_ptr(),
                    members.len(),
                    name.as_ptr().cast_mut(),
                )
            };
        }
    }

    /// Adds each rank's CPU binding to the step's description, which libpmix hands to a rank when it connects.
    pub fn set_bindings(&self, affinities: &[(Rank, Affinity)]) {
        let store = |rank, infos| {
            if let Err(error) = self.store(rank, infos) {
                eprintln!("{error}");
            }
        };
        let mut ranks_in_package = HashMap::<String, u16>::new();
        for (rank, affinity) in affinities {
            let Some(binding) = topology::binding(self.libpmix, &affinity.cpus) else { continue };
            let mut infos = Infos::default();
            if affinity.is_bound || !binding.spans_packages() {
                let package_rank = ranks_in_package.entry(binding.packages).or_default();
                infos.add(sys::PMIX_PACKAGE_RANK, Value::U16(*package_rank));
                *package_rank += 1;
            }
            // With a locality, unbound ranks would seem to share every core and cache with each other.
            if affinity.is_bound {
                infos.add(sys::PMIX_CPUSET, Value::Text(binding.cpuset));
                infos.add(sys::PMIX_LOCALITY_STRING, Value::Text(binding.locality));
            }
            store(rank.0, infos);
        }
        // Open MPI takes the mere presence of this key for true.
        if topology::count_cpus(affinities.iter().map(|(_, affinity)| &*affinity.cpus)) < affinities.len() {
            let node = Infos::default()
                .with(sys::PMIX_HOSTNAME, Value::Text(self.step.node_name().into()))
                .with(sys::PMIX_NODE_OVERSUBSCRIBED, Value::Bool(true));
            store(sys::RANK_WILDCARD, Infos::default().with(sys::PMIX_NODE_INFO_ARRAY, Value::Infos(node)));
        }
    }
}
