//! Where spawned tasks go. A job has one slot for each CPU.

use crate::step::{hostlist, text::counted, text::one_line};
use std::collections::{HashMap, HashSet};

/// Slurm is given a node's name for each task. The time that srun and the controller take to sort out such a list
/// grows with the square of its length, and the controller serves nobody else meanwhile.
const MOST_TASKS: u64 = 65_536;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unplaced {
    #[error("the host \"{}\" is not in the job's allocation", one_line(.0, 200))]
    UnknownHost(String),
    #[error("it asks for {}, and {free} of the {slots} slots on {nodes} are free", counted(*.wanted as usize, "task"))]
    NoRoom { wanted: u32, free: u32, slots: u32, nodes: String },
    #[error("it asks for {0} tasks, and one spawn may have at most {MOST_TASKS}")]
    TooMany(u64),
}

/// Takes each program's number of tasks.
pub fn check_size(counts: impl Iterator<Item = u32>) -> Result<(), Unplaced> {
    let total = counts.map(u64::from).sum();
    if total > MOST_TASKS { Err(Unplaced::TooMany(total)) } else { Ok(()) }
}

/// Each task's node, for programs of (tasks, host hint) that have passed [`check_size`], filling nodes in order.
pub fn place<'a>(
    allocation: &[(String, u32)],
    mut busy: HashMap<String, u32>,
    programs: impl IntoIterator<Item = (u32, &'a str)>,
    oversubscribe: bool,
) -> Result<Vec<String>, Unplaced> {
    let mut placement = Vec::<String>::new();
    for (wanted, hint) in programs {
        let candidates = candidates(allocation, hint)?;
        let start = placement.len();
        for &(node, slots, most) in &candidates {
            let used = busy.entry(node.into()).or_default();
            let taken = slots.saturating_sub(*used).min(most).min(wanted - (placement.len() - start) as u32);
            *used += taken;
            placement.extend(std::iter::repeat_n(node.to_owned(), taken as usize));
        }
        let free = (placement.len() - start) as u32;
        if free < wanted && !oversubscribe {
            let (slots, nodes) = (
                candidates.iter().map(|host| host.1).sum(),
                hostlist::fold(candidates.iter().map(|host| host.0)),
            );
            // The caller knows of one request, so its earlier programs count too.
            let names: HashSet<_> = candidates.iter().map(|host| host.0).collect();
            let earlier =
                placement[..start].iter().filter(|node| names.contains(node.as_str())).count() as u32;
            let (wanted, free) = (wanted.saturating_add(earlier), free + earlier);
            return Err(Unplaced::NoRoom { wanted, free, slots, nodes });
        }
        placement
            .extend(candidates.iter().cycle().take((wanted - free) as usize).map(|host| host.0.to_owned()));
    }
    Ok(placement)
}

/// The nodes that a hint such as `n1,n2:4` names, each with its slots and the most tasks that it is to take.
fn candidates<'a>(allocation: &'a [(String, u32)], hint: &str) -> Result<Vec<(&'a str, u32, u32)>, Unplaced> {
    let names = hostlist::expand(hint).ok_or_else(|| Unplaced::UnknownHost(hint.into()))?;
    if names.is_empty() {
        return Ok(allocation.iter().map(|(node, slots)| (node.as_str(), *slots, u32::MAX)).collect());
    }
    let by_name: HashMap<_, _> = allocation.iter().map(|entry| (entry.0.as_str(), entry)).collect();
    let candidate = |item: String| {
        let (host, most) = item
            .rsplit_once(':')
            .and_then(|(host, most)| Some((host, most.parse().ok()?)))
            .unwrap_or((&item, u32::MAX));
        // MPI_Get_processor_name may give the domain too.
        let named = |host: &str| by_name.get(host).copied();
        let found = named(host).or_else(|| named(host.split('.').next()?));
        found.map(|(node, slots)| (node.as_str(), *slots, most)).ok_or(Unplaced::UnknownHost(host.into()))
    };
    names.into_iter().map(candidate).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(programs: &[(u32, &str)], oversubscribe: bool) -> Result<String, String> {
        let nodes = [("n0".into(), 2), ("n1".into(), 2), ("n2".into(), 1)];
        let placement = place(&nodes, [("n0".into(), 1)].into(), programs.iter().copied(), oversubscribe);
        placement.map(|nodes| nodes.join(" ")).map_err(|error| error.to_string())
    }

    #[test]
    fn tasks_fill_free_slots_in_order() {
        assert_eq!(placed(&[(2, ""), (2, "")], false).unwrap(), "n0 n1 n1 n2");
        assert_eq!(placed(&[(2, "n1:1,n2.cluster")], false).unwrap(), "n1 n2");
        assert_eq!(placed(&[(3, "n2")], true).unwrap(), "n2 n2 n2");
    }

    #[test]
    fn the_limit_is_on_all_programs_together() {
        assert_eq!(check_size([65_535, 1].into_iter()), Ok(()));
        assert_eq!(check_size([65_535, 2].into_iter()), Err(Unplaced::TooMany(65_537)));
        assert_eq!(check_size([u32::MAX, 1].into_iter()), Err(Unplaced::TooMany(1 << 32)));
    }

    #[test]
    fn refusals_name_their_cause() {
        assert_eq!(
            placed(&[(5, "")], false).unwrap_err(),
            "it asks for 5 tasks, and 4 of the 5 slots on n[0-2] are free"
        );
        assert_eq!(placed(&[(1, "m")], false).unwrap_err(), "the host \"m\" is not in the job's allocation");
    }
}
