//! Reads what the `describe` program prints.

use std::collections::BTreeMap;
use std::fmt::Display;

use fenceline_cluster_tests::Outcome;

/// The job as one rank sees it.
#[derive(Debug)]
pub struct View(BTreeMap<String, String>);

impl View {
    /// Every rank's view, in the order of their ranks.
    #[track_caller]
    pub fn all(outcome: &Outcome, ranks: usize) -> Vec<Self> {
        outcome.assert_ok(ranks);
        let lines = outcome.stdout.lines().filter(|line| line.starts_with("rank="));
        let mut views: Vec<_> = lines.map(Self::parse).collect();
        views.sort_by_key(|view| view.number("rank"));
        assert_eq!(views.len(), ranks, "{outcome}");
        views
    }

    pub fn get(&self, name: &str) -> &str {
        &self.0[name]
    }

    pub fn number(&self, name: &str) -> usize {
        self.get(name).parse().unwrap_or_else(|_| panic!("{name} in {self:#?}"))
    }

    #[track_caller]
    pub fn expect(&self, name: &str, value: impl Display) {
        assert_eq!(self.get(name), value.to_string(), "{name} in {self:#?}");
    }

    fn parse(line: &str) -> Self {
        let pairs = line.split('\t').map(|pair| pair.split_once('=').unwrap());
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }
}
