//! Folds ranks that are in one state.

use crate::output::{fold_nodes, table};
use fenceline::{step::RankSet, wire::Awaited};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Debug, PartialEq, Serialize)]
pub struct Group {
    pub state: String,
    pub ranks: String,
    pub nodes: String,
}

pub fn parse_ranks(folded: &str) -> RankSet {
    Vec::from_iter(folded.split(',').filter_map(half_open)).into()
}

pub fn by_state<'a>(entries: impl IntoIterator<Item = &'a Awaited>) -> Vec<Group> {
    let mut states = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for entry in entries {
        let (ranges, nodes) = states.entry(&entry.state).or_default();
        ranges.push(parse_ranks(&entry.ranks));
        nodes.push(entry.node.as_str());
    }
    let group = |(state, (ranges, nodes)): (&String, _)| Group {
        state: state.clone(),
        ranks: RankSet::join(ranges).to_string(),
        nodes: fold_nodes(nodes),
    };
    states.into_iter().map(group).collect()
}

fn half_open(range: &str) -> Option<(u32, u32)> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    Some((first.parse().ok()?, last.parse::<u32>().ok()?.checked_add(1)?))
}

pub fn group_table(heading: &str, groups: &[Group]) -> String {
    let rows = groups.iter().map(|group| [&group.ranks, &group.nodes, &group.state].map(String::clone));
    table([heading, "NODES", "STATE"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_in_one_state_are_folded_across_nodes() {
        let entries = [("n10", "1,3", "connected"), ("n9", "0,2,6-7", "connected"), ("n9", "4", "exited")]
            .map(|(node, ranks, state)| Awaited {
                node: node.into(),
                ranks: ranks.into(),
                state: state.into(),
            });
        let group = |state: &str, ranks: &str, nodes: &str| Group {
            state: state.into(),
            ranks: ranks.into(),
            nodes: nodes.into(),
        };
        assert_eq!(
            by_state(&entries),
            [group("connected", "0-3,6-7", "n[9-10]"), group("exited", "4", "n9")]
        );
    }
}
