//! Tells libpmix about a step.

use super::info::{Infos, Value};
use super::{environment, namespace};
use crate::sys;
use crate::version::Version;
use fenceline_common::channel::{LocalStep, OtherStep};
use fenceline_common::step::{App, Layout, NodeId, Rank, StepId};
use std::fs;

/// Describing a rank in full costs libpmix about 14 µs and 7 kB. In larger steps a rank of another node has only
/// what libpmix derives from the maps: its host, its node's id, and its place on the node.
pub(super) const LARGE_STEP: u32 = 4096;

fn path(path: &std::path::Path) -> Value {
    Value::Text(path.to_string_lossy().into())
}

/// Each application is a process set.
pub(super) fn pset_name(app: usize) -> String {
    format!("slurm://app/{app}")
}

fn joined(ranks: &[Rank]) -> String {
    ranks.iter().map(Rank::to_string).collect::<Vec<_>>().join(",")
}

/// Another step of the job. None of its ranks is this server's, even on this node.
///
/// It gets no `PMIX_NODE_MAP` or `PMIX_PROC_MAP`, because their node ids would clash with this step's. Nor are its
/// other nodes described: a client before libpmix 5.0.7 that has read one node's peers takes them for its own node's.
pub(super) fn other_step(own: &LocalStep, other: &OtherStep, version: Version) -> Infos {
    let layout = &other.layout;
    let mut infos = job_infos(own, other.id, &other.namespace, layout)
        .with(sys::PMIX_NODE_LIST, Value::Text(layout.names().join(",")));
    // Open MPI hangs when ranks disagree on who shares their node. libpmix 4 and 5 would give the other step's
    // local peers only to the rank that spawned it, so with those versions no rank is given them.
    let here = layout.nodes().find(|&node| layout.name(node) == Some(own.node_name()));
    if let Some(here) = here.filter(|_| version.major() >= 6) {
        infos.add(sys::PMIX_NODE_INFO_ARRAY, Value::Infos(node_infos(own, own.node, layout.ranks_on(here))));
    }
    // A client of libpmix 7 refuses another step's whole description if it has more than one application.
    if layout.apps().len() == 1 || version.major() <= 6 {
        for (app, number) in layout.apps().iter().zip(0..) {
            infos.add(sys::PMIX_APP_INFO_ARRAY, Value::Infos(app_infos(app, number)));
        }
    }
    for (_, node, about) in rank_infos(layout, |_| layout.size() <= LARGE_STEP) {
        let host = Value::Text(layout.name(node).unwrap_or_default().into());
        infos.add(sys::PMIX_PROC_DATA, Value::Infos(about.with(sys::PMIX_HOSTNAME, host)));
    }
    infos
}

/// A node of this step, with the ranks that it or another step has there.
fn node_infos(own: &LocalStep, node: NodeId, ranks: &[Rank]) -> Infos {
    Infos::default()
        .with(sys::PMIX_NODEID, Value::U32(node.0))
        .with(sys::PMIX_HOSTNAME, Value::Text(own.layout.name(node).unwrap_or_default().into()))
        .with(sys::PMIX_LOCAL_SIZE, Value::U32(ranks.len() as u32))
        .with(sys::PMIX_LOCALLDR, Value::Rank(ranks[0].0))
        .with(sys::PMIX_LOCAL_PEERS, Value::Text(joined(ranks)))
}

/// This node's name in Slurm, and its host name if that is another. Several nodes can share a host, whose name
/// then stands only for the node that has it.
fn aliases(step: &LocalStep) -> String {
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    match host.trim() {
        host if host.is_empty() || step.layout.names().iter().any(|name| name == host) => {
            step.node_name().into()
        }
        host => format!("{},{host}", step.node_name()),
    }
}

pub(super) struct Description {
    pub infos: Infos,
    /// The local ranks of a large step, to be stored once it is registered. If the registration describes even one
    /// rank, libpmix derives no node ids from the maps, and Open MPI needs them all to reorder ranks.
    pub later: Vec<(Rank, Infos)>,
}

pub(super) fn own_step(step: &LocalStep) -> Description {
    let (layout, local) = (&step.layout, step.local_ranks());
    let by_node: Vec<_> = layout.nodes().map(|node| joined(layout.ranks_on(node))).collect();
    // The maps are in the plain form, which a client reads without a compression plugin.
    let mut infos = job_infos(step, step.id, &step.namespace, layout)
        .with(sys::PMIX_NODE_MAP, Value::Text(format!("raw:{}", layout.names().join(","))))
        .with(sys::PMIX_PROC_MAP, Value::Text(format!("raw:{}", by_node.join(";"))))
        .with(sys::PMIX_SERVER_NSPACE, Value::Text(namespace::of_servers(step)))
        .with(sys::PMIX_SERVER_RANK, Value::Rank(step.node.0))
        .with(sys::PMIX_USERID, Value::U32(step.uid))
        .with(sys::PMIX_GRPID, Value::U32(step.gid))
        .with(sys::PMIX_SPAWNED, Value::Bool(step.parent.is_some()))
        .with(sys::PMIX_TDIR_RMCLEAN, Value::Bool(true));
    infos.add(sys::PMIX_TMPDIR, path(&step.scratch_base));
    // What is given in this array reaches ranks as any job-level key does, but libpmix does not act on it.
    let mut only_for_ranks = Infos::default();
    // libpmix 5 and 6 would put their store in this directory, which may be on a network file system.
    let holder = if environment::store_is_hash() { &mut infos } else { &mut only_for_ranks };
    holder.add(sys::PMIX_NSDIR, path(&step.scratch));
    let add_parent = |infos: &mut Infos| {
        if let Some((namespace, rank)) = &step.parent {
            infos.add(sys::PMIX_PARENT_ID, Value::Proc(namespace::proc(namespace, *rank).into()));
        }
    };
    add_parent(&mut infos);
    let procs = local.iter().map(|rank| namespace::proc(&step.namespace, rank.0)).collect();
    let about_node = |node: NodeId| {
        let ranks = layout.ranks_on(node);
        node_infos(step, node, ranks).with(sys::PMIX_NODE_SIZE, Value::U32(ranks.len() as u32))
    };
    let mut here = about_node(step.node).with(sys::PMIX_HOSTNAME_ALIASES, Value::Text(aliases(step)));
    // With `ds21` libpmix copies each node's keys for every client, and this one takes 260 bytes for each rank.
    let holder = if environment::store_is_ds21() { &mut only_for_ranks } else { &mut here };
    holder.add(sys::PMIX_LOCAL_PROCS, Value::Procs(procs));
    infos.add(sys::PMIX_NODE_INFO_ARRAY, Value::Infos(here));
    if !only_for_ranks.entries().is_empty() {
        infos.add(sys::PMIX_JOB_INFO_ARRAY, Value::Infos(only_for_ranks));
    }
    if layout.size() <= LARGE_STEP {
        for node in layout.nodes().filter(|&node| node != step.node) {
            infos.add(sys::PMIX_NODE_INFO_ARRAY, Value::Infos(about_node(node)));
        }
    }
    for (app, number) in layout.apps().iter().zip(0..) {
        let about = app_infos(app, number).with(sys::PMIX_WDIR, Value::Text(step.working_directory.clone()));
        infos.add(sys::PMIX_APP_INFO_ARRAY, Value::Infos(about));
    }
    // Ranks get no `PMIX_PROCDIR`. Without it Open MPI 5 makes its own directories, also where a container hides ours.
    let is_large = layout.size() > LARGE_STEP;
    let mut later = Vec::new();
    for (rank, node, mut about) in rank_infos(layout, |node| !is_large || node == step.node) {
        about.add(sys::PMIX_SPAWNED, Value::Bool(step.parent.is_some()));
        // Slurm never restarts a task: a requeued job has new steps.
        about.add(sys::PMIX_REINCARNATION, Value::U32(0));
        if node == step.node {
            add_parent(&mut about);
        }
        if is_large {
            later.push((rank, about));
        } else {
            infos.add(sys::PMIX_PROC_DATA, Value::Infos(about));
        }
    }
    Description { infos, later }
}

fn job_infos(own: &LocalStep, step: StepId, namespace: &str, layout: &Layout) -> Infos {
    // PMIx's session is Slurm's job. Its id comes first, because libpmix files later keys under it.
    Infos::default()
        .with(sys::PMIX_SESSION_ID, Value::U32(own.job))
        .with(sys::PMIX_NSPACE, Value::Text(namespace.into()))
        .with(sys::PMIX_JOBID, Value::Text(format!("{}.{step}", own.job)))
        .with(sys::PMIX_JOB_SIZE, Value::U32(layout.size()))
        .with(sys::PMIX_UNIV_SIZE, Value::U32(own.universe))
        .with(sys::PMIX_MAX_PROCS, Value::U32(layout.size()))
        .with(sys::PMIX_NUM_NODES, Value::U32(layout.nodes().len() as u32))
        .with(sys::PMIX_JOB_NUM_APPS, Value::U32(layout.apps().len() as u32))
        .with(sys::PMIX_NPROC_OFFSET, Value::Rank(0))
        .with(sys::PMIX_ANL_MAP, Value::Text(crate::process_map::of(layout)))
}

fn app_infos(app: &App, number: u32) -> Infos {
    let mut about = Infos::default()
        .with(sys::PMIX_APPNUM, Value::U32(number))
        .with(sys::PMIX_APP_SIZE, Value::U32(app.ranks.len() as u32))
        .with(sys::PMIX_MAX_PROCS, Value::U32(app.ranks.len() as u32))
        .with(sys::PMIX_APPLDR, Value::Rank(app.ranks.first().map_or(0, |rank| rank.0)));
    if let Some(command) = &app.command {
        about.add(sys::PMIX_APP_ARGV, Value::Text(command.clone()));
    }
    about
}

/// The ranks of the wanted nodes, each with its node and its entries. The host is left to the maps.
fn rank_infos(layout: &Layout, is_wanted: impl Fn(NodeId) -> bool) -> Vec<(Rank, NodeId, Infos)> {
    let mut all = Vec::new();
    for (app, number) in layout.apps().iter().zip(0..) {
        for (rank, app_rank) in app.ranks.iter().zip(0..) {
            let Some(node) = layout.node_of(rank).filter(|&node| is_wanted(node)) else { continue };
            let local_rank = layout.ranks_on(node).partition_point(|&other| other < rank) as u16;
            // libpmix wants the rank first. There is no `PMIX_PSET_NAME`: if Open MPI 5 finds one, it takes the name's
            // length for a count of members, and writes past the end of its group.
            let about = Infos::default()
                .with(sys::PMIX_RANK, Value::Rank(rank.0))
                .with(sys::PMIX_GLOBAL_RANK, Value::Rank(rank.0))
                .with(sys::PMIX_APPNUM, Value::U32(number))
                .with(sys::PMIX_APP_RANK, Value::Rank(app_rank))
                .with(sys::PMIX_LOCAL_RANK, Value::U16(local_rank))
                .with(sys::PMIX_NODE_RANK, Value::U16(local_rank))
                .with(sys::PMIX_NODEID, Value::U32(node.0));
            all.push((rank, node, about));
        }
    }
    all
}
