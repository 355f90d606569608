use super::Rank;
use serde::{Deserialize, Serialize};
use std::{fmt, ops::Range};

/// A set of ranks, held as sorted ranges that do not touch, so equal sets compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<(u32, u32)>")]
pub struct RankSet(Vec<(u32, u32)>);

impl From<Vec<(u32, u32)>> for RankSet {
    /// Takes half-open ranges in any order.
    fn from(mut ranges: Vec<(u32, u32)>) -> Self {
        ranges.retain(|(start, end)| start < end);
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        ranges.shrink_to_fit();
        Self(ranges)
    }
}

impl From<Range<u32>> for RankSet {
    fn from(range: Range<u32>) -> Self {
        vec![(range.start, range.end)].into()
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        let single = |rank: Rank| (rank.0, rank.0.saturating_add(1));
        ranks.into_iter().map(single).collect::<Vec<_>>().into()
    }
}

impl RankSet {
    pub fn len(&self) -> usize {
        self.0.iter().map(|(start, end)| (end - start) as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self) -> Option<Rank> {
        self.0.first().map(|range| Rank(range.0))
    }

    pub fn last(&self) -> Option<Rank> {
        self.0.last().map(|range| Rank(range.1 - 1))
    }

    pub fn contains(&self, rank: Rank) -> bool {
        let after = self.0.partition_point(|range| range.0 <= rank.0);
        after > 0 && rank.0 < self.0[after - 1].1
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.0.iter().flat_map(|&(start, end)| (start..end).map(Rank))
    }

    pub fn without(&self, others: &Self) -> Self {
        let mut left = Vec::new();
        for &(mut start, end) in &self.0 {
            let first = others.0.partition_point(|gap| gap.1 <= start);
            for gap in others.0[first..].iter().take_while(|gap| gap.0 < end) {
                left.push((start, gap.0));
                start = gap.1;
            }
            left.push((start, end));
        }
        left.into()
    }

    pub fn join(sets: impl IntoIterator<Item = Self>) -> Self {
        sets.into_iter().flat_map(|set| set.0).collect::<Vec<_>>().into()
    }
}

/// Folded as Slurm folds task ids: `0-3,7`.
impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, &(start, end)) in self.0.iter().enumerate() {
            let comma = if position == 0 { "" } else { "," };
            write!(f, "{comma}{start}")?;
            if end - start > 1 {
                write!(f, "-{}", end - 1)?;
            }
        }
        Ok(())
    }
}
