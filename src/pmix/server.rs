//! Starts libpmix's server, and speaks to it from the loop. Once tasks run, the loop may be on libpmix's
//! own thread, so no call may block.

use super::dictionary;
use super::info::{self, Infos, MallocText, Value, c_string};
use super::libevent::Libevent;
use super::single_file::SingleFile;
use super::store::Store;
use super::upcalls::{self, HOST, Host};
use super::{
    Description, Libpmix, Loan, environment, front_door::FrontDoor, loan, namespace, sys, tickets::Tickets,
    topology,
};
use crate::engine::{Input, Reply, Ticket};
use crate::step::{Failure, Rank, RankSet, Settings, StepCard};
use crate::wire::EventBody;
use std::{collections::HashMap, ffi::CString, net::SocketAddr, os::fd::OwnedFd, path::Path, ptr};

pub struct ServerConfig<'a> {
    pub step: Description,
    pub settings: &'a Settings,
    /// Only root can write to these two.
    pub directory: &'a Path,
    pub spool: &'a Path,
    pub tell: Box<dyn Fn(Input) + Send + Sync>,
}

/// The server runs until the process ends. Finalizing it would only delay that.
pub struct Server {
    host: &'static Host,
    libevent: Option<&'static Libevent>,
}

impl Server {
    pub fn start(libpmix: &'static Libpmix, config: ServerConfig<'_>) -> Result<Self, String> {
        let ServerConfig { step, settings, directory, spool, tell } = config;
        let libevent = Libevent::open(libpmix);
        let is_at_risk = step.local_ranks().len() > 1 && libpmix.version.needs_single_file();
        // SAFETY: the server has not started.
        let single_file =
            libevent.filter(|_| is_at_risk).and_then(|libevent| unsafe { SingleFile::arrange(libevent) });
        let host = HOST.get_or_init(|| Host {
            single_file,
            libpmix,
            step,
            tickets: Tickets::new(),
            departed: Default::default(),
            front_door: Default::default(),
            repeats: Default::default(),
            store: Default::default(),
            heap: Default::default(),
            sockets: Default::default(),
            tell,
        });
        let store_makes_files =
            environment::configure(settings, libpmix.version, host.step.card.layout.size(), directory);
        let topology = topology::load(libpmix, spool)?;
        let path = || Value::Text(directory.to_string_lossy().into());
        let mut infos = Infos::default()
            .with(sys::PMIX_SERVER_TMPDIR, path())
            .with(sys::PMIX_SYSTEM_TMPDIR, path())
            .with(sys::PMIX_HOSTNAME, Value::Text(host.step.node_name().into()))
            .with(sys::PMIX_HOSTNAME_KEEP_FQDN, Value::Bool(true))
            .with(sys::PMIX_NODEID, Value::U32(host.step.node.0))
            .with(sys::PMIX_TOPOLOGY2, Value::Topology(topology.loaded));
        let ((info, count), mut table) = (infos.raw(), upcalls::table());
        // SAFETY: libpmix copies the table, whose padding covers any later size, and what it needs of the array.
        libpmix.check("start its server", unsafe {
            libpmix.PMIx_server_init(ptr::from_mut(&mut table).cast(), info, count)
        })?;

        if libpmix.version.dictionary_is_known() {
            dictionary::start_remembering();
        }
        // SAFETY: the server has started, and any other store makes files.
        match (settings.direct_store && !store_makes_files).then(|| unsafe { Store::open(libpmix) }).flatten()
        {
            Some(store) => _ = host.store.set(store),
            None => log::debug!("libpmix stores the fences' data"),
        }
        let server = Self { host, libevent };
        server.watch_connections()?;
        let mut description = host.step.infos(store_makes_files);
        if let Some(xml) = topology.xml.filter(|_| settings.share_topology) {
            description.add(sys::PMIX_HWLOC_XML_V2, Value::Text(xml));
        }
        let size = host.step.card.layout.size();
        let is_alone = host.step.local_ranks().len() == size as usize;
        if is_alone && size > 1 && !store_makes_files && libpmix.version.must_not_see_whole_step() {
            server.register_with_absent_rank(description, size)?;
        } else {
            server.register(description)?;
        }
        dictionary::log_effect();
        Ok(server)
    }

    fn watch_connections(&self) -> Result<(), String> {
        let (mut code, handler) = (sys::PMIX_ERR_LOST_CONNECTION, upcalls::clients::lost_connection);
        // SAFETY: without a callback the call blocks, and keeps no argument but the handler.
        let id = unsafe {
            self.host.libpmix.PMIx_Register_event_handler(
                &mut code,
                1,
                ptr::null_mut(),
                0,
                Some(handler),
                None,
                ptr::null_mut(),
            )
        };
        self.host.libpmix.check("register a handler", id.min(sys::PMIX_SUCCESS))
    }

    /// Every client must be registered before the first fence, or libpmix packs data in another format.
    fn register(&self, mut infos: Infos) -> Result<(), String> {
        let Host { libpmix, step, .. } = self.host;
        let local = step.local_ranks();
        let (job, (info, count)) = (namespace::proc(&step.card.namespace, sys::RANK_WILDCARD), infos.raw());
        // SAFETY: without a callback the call blocks, and copies what it keeps.
        let status = unsafe {
            libpmix.PMIx_server_register_nspace(
                job.nspace.as_ptr(),
                local.len() as i32,
                info,
                count,
                None,
                ptr::null_mut(),
            )
        };
        libpmix.check("register the step", status)?;
        local.iter().try_for_each(|rank| {
            let proc = namespace::proc(&step.card.namespace, rank.0);
            // SAFETY: without a callback the call blocks, and copies what it keeps.
            let status = unsafe {
                libpmix.PMIx_server_register_client(
                    &proc,
                    step.uid,
                    step.gid,
                    ptr::null_mut(),
                    None,
                    ptr::null_mut(),
                )
            };
            libpmix.check("register a rank", status)
        })
    }

    /// With one more rank that is elsewhere, libpmix leaves the step's collectives to its host. It counts
    /// by the last size that is registered, and ranks read the one that is stored.
    fn register_with_absent_rank(&self, infos: Infos, size: u32) -> Result<(), String> {
        self.register(infos.with(sys::PMIX_JOB_SIZE, Value::U32(size + 1)))?;
        // No rank can connect while the last has no data.
        self.store(size, Infos::default().with(c"fenceline.absent", Value::Bool(true)))?;
        self.store(sys::RANK_WILDCARD, Infos::default().with(sys::PMIX_JOB_SIZE, Value::U32(size)))
    }

    /// The variables by which a rank finds the server.
    pub fn environment(&self, rank: Rank) -> Result<Vec<(CString, CString)>, String> {
        let (proc, mut list) = (namespace::proc(&self.host.step.card.namespace, rank.0), ptr::null_mut());
        // SAFETY: libpmix allocates the list and each string in it, and leaves them to us.
        let (status, assignments) = unsafe {
            let status = self.host.libpmix.PMIx_server_setup_fork(&proc, &mut list);
            let texts: Vec<_> = info::c_strs(list)
                .iter()
                .filter_map(|text| MallocText::own(text.as_ptr().cast_mut()))
                .collect();
            libc::free(list.cast());
            (status, texts)
        };
        self.host.libpmix.check("prepare a rank's environment", status)?;
        let mut variables = Vec::new();
        for assignment in assignments.iter().map(|assignment| assignment.as_c_str().to_string_lossy()) {
            let Some((name, value)) = assignment.split_once('=') else { continue };
            let value = if name.starts_with("PMIX_SERVER_URI") {
                self.through_front_door(value)?
            } else {
                value.into()
            };
            variables.push((c_string(name), c_string(value)));
        }
        Ok(variables)
    }

    /// `uri` ends with `tcp4://127.0.0.1:PORT`, unless the site has moved the server.
    fn through_front_door(&self, uri: &str) -> Result<String, String> {
        let Host { libpmix, step, front_door, .. } = self.host;
        let parts = uri
            .rsplit_once("tcp4://")
            .and_then(|(name, address)| Some((name, address.parse::<SocketAddr>().ok()?)));
        let Some((name, server)) =
            parts.filter(|(_, server)| server.ip().is_loopback() && libpmix.version.greeting_is_known())
        else {
            return Ok(uri.into());
        };
        if front_door.get().is_none() {
            let door = FrontDoor::open(server, &step.card.namespace, step.uid, step.gid, libpmix.version);
            let _ = front_door.set(door.map_err(|error| format!("cannot listen for ranks: {error}"))?);
        }
        Ok(format!("{name}tcp4://127.0.0.1:{}", front_door.wait().port))
    }

    pub fn lend_thread(&self, watched: OwnedFd, work: loan::Work) -> Option<&'static Loan> {
        Loan::take(self.libevent?, watched, work)
    }

    pub fn answer(&self, ticket: Ticket, result: Result<Reply, Failure>) {
        self.host.answer(ticket, result);
    }

    pub fn describe(&self, card: &StepCard) {
        let infos = self.host.step.infos_of_other(card, self.host.libpmix.version);
        self.host.register_other(&card.namespace, infos);
    }

    pub fn undescribe(&self, card: &StepCard) {
        self.host.forget_step(card.id, card.namespace.clone());
    }

    pub fn raise(&self, event: &EventBody) {
        self.host.raise(event);
    }

    pub fn announce_losses(&self, card: &StepCard, ranks: &RankSet) {
        self.host.announce_losses(card, ranks);
    }

    pub fn read_local(&self, id: u64, rank: Rank, last_chance: bool) {
        self.host.read_local(id, rank, last_chance);
    }

    /// libpmix hands these to a rank with the rest of the job's description, when it connects.
    pub fn set_bindings(&self, cpus: &[(Rank, String)]) {
        let libpmix = self.host.libpmix;
        let mut ranks_in_package = HashMap::<String, u16>::new();
        for (rank, cpus) in cpus {
            let Some(binding) = topology::binding(libpmix, cpus) else { continue };
            let package_rank = ranks_in_package.entry(binding.packages).or_default();
            let infos = Infos::default()
                .with(sys::PMIX_CPUSET, Value::Text(binding.cpuset))
                .with(sys::PMIX_LOCALITY_STRING, Value::Text(binding.locality))
                .with(sys::PMIX_PACKAGE_RANK, Value::U16(*package_rank));
            *package_rank += 1;
            self.store(rank.0, infos).unwrap_or_else(|error| log::info!("{error}"));
        }
    }

    /// Adds to the step's description.
    fn store(&self, rank: u32, mut infos: Infos) -> Result<(), String> {
        let Host { libpmix, step, .. } = self.host;
        let proc = namespace::proc(&step.card.namespace, rank);
        infos.entries().iter_mut().try_for_each(|entry| {
            // SAFETY: the call blocks, and copies the value.
            let status = unsafe { libpmix.PMIx_Store_internal(&proc, entry.key.as_ptr(), &mut entry.value) };
            libpmix.check("add to the step's description", status)
        })
    }
}
