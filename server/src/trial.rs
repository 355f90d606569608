//! Tries a library for `fenceline doctor`, by starting its server for a step of one rank.

use crate::pmix::{library::Libpmix, server::Server, setup::Config};
use crate::{acceptor::owner, clients::Clients, store::Store};
use fenceline_common::channel::LocalStep;
use fenceline_common::step::{App, Layout, NodeId, Rank, StepId};
use std::{env, path::Path, sync::Arc};

/// Prints one line of four fields: the library's version; `seen` if Fenceline knows that release, or else
/// `unseen`; `owners` if the kernel can tell who owns a connection, or else `none`; and the library's path.
/// libpmix may write to the working directory.
pub fn try_library(path: Option<&Path>) -> Result<(), String> {
    let libpmix = Libpmix::open(path)?;
    let directory = env::current_dir().map_err(|error| error.to_string())?;
    let app = App { ranks: (0..1).into(), command: None };
    let step = LocalStep {
        job: 0,
        id: StepId(0),
        namespace: "fenceline.trial".into(),
        layout: Layout::new(vec!["localhost".into()], vec![NodeId(0)], vec![app])
            .expect("one rank has a place"),
        node: NodeId(0),
        universe: 1,
        parent: None,
        uid: nix::unistd::getuid().as_raw(),
        gid: nix::unistd::getgid().as_raw(),
        working_directory: "/".into(),
        scratch_base: directory.clone(),
        scratch: directory.clone(),
    };
    let clients = Arc::new(Clients::new(false).map_err(|error| error.to_string())?);
    let config = Config {
        step,
        directory,
        store: Store::PRIVATE,
        topology: None,
        share_topology: false,
        survives_losses: false,
        spawn_prefix: None,
        clients,
    };
    Server::start(libpmix, config)?.environment(Rank(0))?;
    let seen = if libpmix.version.is_seen() { "seen" } else { "unseen" };
    let owners = if owner::is_supported() { "owners" } else { "none" };
    println!("{} {seen} {owners} {}", libpmix.version, libpmix.path.display());
    crate::channel::exit(0)
}
