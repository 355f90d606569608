use super::{NodeId, Rank, RankSet, limits};
use serde::{Deserialize, Serialize};

/// One program of a step: a heterogeneous component, or a `--multi-prog` line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct App {
    pub ranks: RankSet,
    /// The command line, where this node knows it.
    pub command: Option<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error("the step has {0} ranks; it takes 1 to {max}", max = limits::RANKS)]
    Size(usize),
    #[error("rank {0} is on no node of the step")]
    Unplaced(Rank),
    #[error("node {0} has no rank")]
    IdleNode(String),
    #[error("the step's applications do not cover each rank once")]
    Apps,
}

/// Which rank runs where, and as part of which application.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(Vec<String>, Vec<NodeId>, Vec<App>)")]
pub struct Layout {
    names: Vec<String>,
    node_of: Vec<NodeId>,
    apps: Vec<App>,
    #[serde(skip)]
    ranks_on: Vec<Vec<Rank>>,
}

impl TryFrom<(Vec<String>, Vec<NodeId>, Vec<App>)> for Layout {
    type Error = LayoutError;

    fn try_from(parts: (Vec<String>, Vec<NodeId>, Vec<App>)) -> Result<Self, LayoutError> {
        Self::new(parts.0, parts.1, parts.2)
    }
}

impl Layout {
    /// `node_of` is indexed by rank, and points into `names`.
    pub fn new(names: Vec<String>, node_of: Vec<NodeId>, apps: Vec<App>) -> Result<Self, LayoutError> {
        let size = node_of.len();
        if size == 0 || size > limits::RANKS as usize {
            return Err(LayoutError::Size(size));
        }
        let mut ranks_on = vec![Vec::new(); names.len()];
        for (rank, node) in (0..).map(Rank).zip(&node_of) {
            ranks_on.get_mut(node.index()).ok_or(LayoutError::Unplaced(rank))?.push(rank);
        }
        if let Some(idle) = ranks_on.iter().position(Vec::is_empty) {
            return Err(LayoutError::IdleNode(names[idle].clone()));
        }
        let covered = RankSet::join(apps.iter().map(|app| app.ranks.clone()));
        let counted: usize = apps.iter().map(|app| app.ranks.len()).sum();
        let any_empty = apps.iter().any(|app| app.ranks.is_empty());
        if covered != RankSet::from(0..size as u32) || counted != size || any_empty {
            return Err(LayoutError::Apps);
        }
        Ok(Self { names, node_of, apps, ranks_on })
    }

    pub fn with_apps(self, apps: Vec<App>) -> Result<Self, LayoutError> {
        Self::new(self.names, self.node_of, apps)
    }

    pub fn size(&self) -> u32 {
        self.node_of.len() as u32
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = NodeId> + use<> {
        (0..self.names.len() as u32).map(NodeId)
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn name(&self, node: NodeId) -> Option<&str> {
        self.names.get(node.index()).map(String::as_str)
    }

    pub fn node_of(&self, rank: Rank) -> Option<NodeId> {
        self.node_of.get(rank.index()).copied()
    }

    /// In rising order, so a rank's position is its local rank.
    pub fn ranks_on(&self, node: NodeId) -> &[Rank] {
        self.ranks_on.get(node.index()).map_or(&[], Vec::as_slice)
    }

    pub fn apps(&self) -> &[App] {
        &self.apps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(nodes: &[u32]) -> Result<Layout, LayoutError> {
        let app = App { ranks: (0..nodes.len() as u32).into(), command: None };
        Layout::new(vec!["a".into(), "b".into()], nodes.iter().copied().map(NodeId).collect(), vec![app])
    }

    #[test]
    fn impossible_placements_are_refused() {
        assert_eq!(layout(&[0, 1, 2]), Err(LayoutError::Unplaced(Rank(2))));
        assert_eq!(layout(&[0, 0]), Err(LayoutError::IdleNode("b".into())));
        assert_eq!(layout(&[]), Err(LayoutError::Size(0)));
    }
}
