//! The part that runs in srun: it makes the step's secret, prints what nodes report, starts what ranks
//! spawn, and keeps the exit code.
#![forbid(unsafe_code)]

mod cancel_check;
mod cause;
mod placement;
mod printer;
mod spawn_options;
mod spawner;
mod srun_server;
mod summary;

pub use spawner::SPAWNED_VARIABLE;

use crate::slurm::Slurm;
use crate::step::{Peer, Secret, StepId, slots};
use crate::threads::Mailbox;
use crate::transport::connection::{Identity, random_bytes};
use crate::transport::tcp::{self, DEFAULT_NODE_PORTS, PortRange};
use crate::wire::{Bootstrap, handshake::LAUNCHER};
use mio::Poll;
use spawner::ParentChannel;
use srun_server::{SrunCommand, SrunServer};
use std::{
    env, io,
    ops::RangeInclusive,
    sync::Arc,
    thread::{self, JoinHandle},
};

const PORTS_TRIED: usize = 16;

pub struct Launcher {
    pub bootstrap: Bootstrap,
    /// The thread of the [`SrunServer`], which returns the exit code.
    server: Option<(Mailbox<SrunCommand>, JoinHandle<Option<u8>>)>,
}

impl Launcher {
    /// For a step that no srun waits for.
    pub fn detached(ports: &PortRange, switches: Vec<String>) -> io::Result<Self> {
        let bootstrap = Bootstrap {
            secret: Secret(random_bytes()?),
            node_port: pick_port(ports.clone().unwrap_or(DEFAULT_NODE_PORTS))?,
            launcher_port: None,
            switches,
            slots: None,
            plan: None,
        };
        Ok(Self { bootstrap, server: None })
    }

    pub fn start(
        job: u32,
        step: StepId,
        ports: &PortRange,
        switches: Vec<String>,
        fills_allocation: bool,
        slurm: Arc<dyn Slurm>,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        let (listener, port) = tcp::listen(poll.registry(), ports.clone().map_or(Ok(0), pick_port)?, ports)?;
        let (parent, plan) = ParentChannel::open()?.unzip();
        let bootstrap = Bootstrap {
            launcher_port: Some(port),
            plan,
            slots: if fills_allocation { Some(0) } else { count_slots(job, &*slurm) },
            ..Self::detached(ports, switches)?.bootstrap
        };
        let identity = Identity::new(job, Peer { step, node: LAUNCHER }, bootstrap.secret);
        let server = SrunServer::new(poll, listener, identity, slurm, parent)?;
        let mailbox = server.mailbox.clone();
        let thread = thread::Builder::new().name("fenceline".into()).spawn(move || server.run())?;
        Ok(Self { bootstrap, server: Some((mailbox, thread)) })
    }

    /// Waits for spawned steps. Returns srun's exit code, if a node ended the step or a child failed.
    pub fn finish(self) -> Option<u8> {
        let (mailbox, thread) = self.server?;
        mailbox.post(SrunCommand::Stop);
        thread.join().ok()?
    }
}

/// Prefers a port that is free on this host, which may be one of the nodes.
fn pick_port(range: RangeInclusive<u16>) -> io::Result<u16> {
    let mut port = 0;
    for _ in 0..PORTS_TRIED {
        port = range.start() + (u32::from_le_bytes(random_bytes()?) as usize % range.len()) as u16;
        if tcp::bind(port).is_ok() {
            break;
        }
    }
    Ok(port)
}

/// The job's CPUs, from the environment or else from the controller.
fn count_slots(job: u32, slurm: &dyn Slurm) -> Option<u32> {
    // Slurm 22.05 sets only the second variable under `srun --jobid`.
    let names = [slots::VARIABLE.into(), format!("{}_PACK_GROUP_0", slots::VARIABLE)];
    let stated = names.iter().find_map(|name| slots::total(&env::var(name).ok()?));
    stated.or_else(|| Some(slurm.allocation(job)?.iter().map(|node| node.1).sum()))
}
