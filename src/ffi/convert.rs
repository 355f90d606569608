//! Copies the caller's C data into plain values.

use super::abi;
use crate::slurm::Owner;
use crate::step::{App, Layout, LayoutError, NodeId, Rank, StepId, multi_prog};
use crate::transport::tcp::PortRange;
use fenceline_common::channel::Mount;
use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char},
    path::PathBuf,
    ptr,
};

/// Copies a struct that starts with its size. Fields that the caller's version lacks are zero.
///
/// # Safety
/// `source` is null or points to as many bytes as it says, and all zeros is a valid `T`.
pub unsafe fn sized<T: Default>(source: *const T) -> T {
    let mut copy = T::default();
    if !source.is_null() {
        // SAFETY: by the caller's promise.
        unsafe {
            ptr::copy_nonoverlapping(
                source.cast::<u8>(),
                ptr::from_mut(&mut copy).cast(),
                size_of::<T>().min(*source.cast()),
            )
        };
    }
    copy
}

/// # Safety
/// `text` is null or terminated.
pub unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: by the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// # Safety
/// `list` is null, or holds terminated strings up to a null or up to `most`.
pub unsafe fn texts(list: *const *const c_char, most: usize) -> Vec<String> {
    // SAFETY: by the caller's promise.
    (0..if list.is_null() { 0 } else { most }).map_while(|index| unsafe { text(*list.add(index)) }).collect()
}

/// # Safety
/// `start` is null or points to `count` numbers.
pub unsafe fn numbers<T: Copy>(start: *const T, count: u32) -> Vec<T> {
    if start.is_null() {
        return Vec::new();
    }
    // SAFETY: by the caller's promise.
    unsafe { std::slice::from_raw_parts(start, count as usize) }.to_vec()
}

pub fn port_range(first: u16, last: u16) -> PortRange {
    (first != 0 && first <= last).then_some(first..=last)
}

impl abi::fenceline_environment {
    /// Sets the variable, or with `None` removes it.
    pub(super) fn assign(&self, name: &CStr, value: Option<&CStr>) {
        if let Some(set) = self.set {
            // SAFETY: the header gives the function's type, and it only borrows the strings.
            unsafe { set(self.context, name.as_ptr(), value.map_or(ptr::null(), CStr::as_ptr)) };
        }
    }

    /// The same for text, which must hold no NUL.
    pub(super) fn assign_text(&self, name: &str, value: Option<&str>) {
        let c_string = |text: &str| std::ffi::CString::new(text).unwrap_or_default();
        self.assign(&c_string(name), value.map(c_string).as_deref());
    }
}

/// `fenceline_step`, as plain values.
pub struct Step {
    pub job: u32,
    pub id: StepId,
    pub owner: Owner,
    pub node_name: String,
    /// `None` if the step's list does not have this node.
    pub node: Option<NodeId>,
    /// `None` under `--multi-prog`, and where a container may be started around it.
    pub program: Option<String>,
    pub job_environment: Vec<(String, String)>,
    pub mpi_conf: Vec<(String, String)>,
    pub working_directory: String,
    pub spool: PathBuf,
    pub tmp_fs: PathBuf,
    pub container_mount: Option<Mount>,
    pub ports: PortRange,
    pub waits_for_children: bool,
    pub slurm_logs_debug: bool,
    pub has_terminal: bool,
    pub task_descriptors: u64,
    pub layout: Result<Layout, LayoutError>,
}

impl Step {
    /// # Safety
    /// `step` is as the header describes.
    pub unsafe fn copy(step: *const abi::fenceline_step) -> Self {
        let pairs = |list: Vec<String>| {
            list.iter()
                .filter_map(|pair| pair.split_once('='))
                .map(|(name, value)| (name.into(), value.into()))
                .collect()
        };
        // SAFETY: by the caller's promise.
        unsafe {
            let step = sized(step);
            let has = |flag| step.flags & u64::from(flag) != 0;
            let (names, node_name) =
                (texts(step.node_names, step.node_count as usize), text(step.this_node).unwrap_or_default());
            let node = names.iter().position(|name| *name == node_name).map(|node| NodeId(node as u32));
            let node_of: Vec<_> =
                numbers(step.node_of_rank, step.rank_count).into_iter().map(NodeId).collect();
            let own_rank = node_of.iter().position(|&of| Some(of) == node).map(|rank| Rank(rank as u32));
            let mut apps = match text(step.multi_prog)
                .and_then(|config| multi_prog::apps(&config, node_of.len() as u32))
            {
                Some(apps) => apps,
                None => components(&numbers(step.component_of_rank, step.rank_count), node_of.len() as u32),
            };
            if let Some(own) =
                apps.iter_mut().find(|app| own_rank.is_some_and(|rank| app.ranks.contains(rank)))
            {
                own.command.get_or_insert_with(|| texts(step.argv, usize::MAX).join(" "));
            }
            Self {
                job: step.job_id,
                id: StepId(step.step_id),
                owner: Owner { uid: step.uid, gid: step.gid, groups: numbers(step.groups, step.group_count) },
                program: texts(step.argv, 1)
                    .pop()
                    .filter(|_| step.multi_prog.is_null() && has(abi::FENCELINE_STEP_RUNS_ON_HOST)),
                job_environment: pairs(texts(step.job_environment, usize::MAX)),
                mpi_conf: pairs(texts(step.mpi_conf, usize::MAX)),
                working_directory: text(step.working_directory).unwrap_or_default(),
                spool: text(step.spool_directory).unwrap_or_default().into(),
                tmp_fs: text(step.tmp_fs).unwrap_or_else(|| "/tmp".into()).into(),
                container_mount: text(step.container_source).zip(text(step.container_destination)).map(
                    |(source, destination)| Mount { source: source.into(), destination: destination.into() },
                ),
                ports: port_range(step.first_port, step.last_port),
                waits_for_children: has(abi::FENCELINE_STEP_WAITS_FOR_CHILDREN),
                slurm_logs_debug: has(abi::FENCELINE_STEP_LOGS_DEBUG),
                has_terminal: has(abi::FENCELINE_STEP_HAS_TERMINAL),
                task_descriptors: step.task_descriptors,
                layout: Layout::new(names, node_of, apps),
                node_name,
                node,
            }
        }
    }
}

/// One application for each component of a heterogeneous step. Any other step has an empty list, and is one
/// application.
fn components(component_of_rank: &[u32], size: u32) -> Vec<App> {
    if component_of_rank.is_empty() {
        return vec![App { ranks: (0..size).into(), command: None }];
    }
    let mut ranks = BTreeMap::<u32, Vec<Rank>>::new();
    for (&component, rank) in component_of_rank.iter().zip(0..) {
        ranks.entry(component).or_default().push(Rank(rank));
    }
    ranks.into_values().map(|ranks| App { ranks: ranks.into_iter().collect(), command: None }).collect()
}
