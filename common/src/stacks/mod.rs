//! Ranks' call stacks. Each different one is held once, with the ranks that have it.

mod tree;

pub use tree::{Row, draw, rows};

use crate::step::{RankSet, limits, text::one_line};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The note of ranks whose node was not reached.
pub const NO_ANSWER: &str = "no answer came from the node";

const LONGEST_TEXT: usize = 200;
/// What a frame or a stack costs beyond its text.
const OVERHEAD: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    /// Or the file's name in brackets, where it has no symbol for the address.
    pub function: String,
    /// `file:line` in that function.
    pub source: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stack {
    /// The outermost first. There are none if the rank could not be sampled.
    pub frames: Vec<Frame>,
    /// Why it could not, or an unusual state in the kernel.
    pub note: Option<String>,
}

impl Stack {
    pub fn not_sampled(reason: impl Into<String>) -> Self {
        Self { frames: Vec::new(), note: Some(reason.into()) }
    }

    /// Cuts the stack to the limits, and returns its size.
    fn limit(&mut self) -> usize {
        self.frames.truncate(limits::STACK_FRAMES);
        let of_frames =
            self.frames.iter_mut().flat_map(|frame| frame.source.iter_mut().chain([&mut frame.function]));
        let mut bytes = OVERHEAD;
        for text in of_frames.chain(&mut self.note) {
            *text = one_line(text, LONGEST_TEXT);
            bytes += text.len() + OVERHEAD;
        }
        bytes
    }
}

/// However it is made, it is within the limits, and its texts are fit to print.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<(Stack, RankSet)>")]
pub struct Stacks(Vec<(Stack, RankSet)>);

impl From<Vec<(Stack, RankSet)>> for Stacks {
    fn from(entries: Vec<(Stack, RankSet)>) -> Self {
        let (mut merged, mut bytes) = (BTreeMap::<_, Vec<_>>::new(), 0);
        for (mut stack, ranks) in entries.into_iter().filter(|(_, ranks)| !ranks.is_empty()) {
            let size = stack.limit();
            if !merged.contains_key(&stack) {
                bytes += size as u64;
                if bytes > limits::STACKS_BYTES {
                    stack = Stack::not_sampled("there are too many different stacks");
                }
            }
            merged.entry(stack).or_default().push(ranks);
        }
        let mut all = Vec::from_iter(merged.into_iter().map(|(stack, sets)| (stack, RankSet::join(sets))));
        all.sort_by_key(|(_, ranks)| (ranks.len(), ranks.first()));
        Self(all)
    }
}

impl Stacks {
    /// The rarest first.
    pub fn entries(&self) -> &[(Stack, RankSet)] {
        &self.0
    }

    pub fn ranks(&self) -> RankSet {
        RankSet::join(self.0.iter().map(|(_, ranks)| ranks.clone()))
    }

    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
        *self = std::mem::take(&mut self.0).into();
    }

    /// The ranks that are listed with [`NO_ANSWER`].
    pub fn unanswered(&self) -> RankSet {
        let unanswered = Stack::not_sampled(NO_ANSWER);
        self.0
            .iter()
            .find(|(stack, _)| *stack == unanswered)
            .map(|(_, ranks)| ranks.clone())
            .unwrap_or_default()
    }

    /// Merges in answers for ranks that had none. The others keep their first one.
    pub fn fill_in(&mut self, answers: impl IntoIterator<Item = Self>) {
        let unanswered = self.unanswered();
        let known = self.ranks().without(&unanswered);
        let answers = answers.into_iter().flat_map(|answer| answer.0);
        let answers =
            Self::from(Vec::from_iter(answers.map(|(stack, ranks)| (stack, ranks.without(&known)))));
        let still_unanswered = unanswered.without(&answers.ranks());
        self.0.retain(|(stack, _)| stack.note.as_deref() != Some(NO_ANSWER));
        self.merge(answers);
        self.add_not_sampled(still_unanswered, NO_ANSWER);
    }

    pub fn add_not_sampled(&mut self, ranks: RankSet, reason: &str) {
        self.merge(Self(vec![(Stack::not_sampled(reason), ranks)]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `path` is like `main:3 solve`, where the number is a line of `a.c`.
    fn stack(path: &str, note: Option<&str>) -> Stack {
        let frame = |word: &str| {
            let (function, line) =
                word.split_once(':').map_or((word, None), |(name, line)| (name, Some(line)));
            Frame { function: function.into(), source: line.map(|line| format!("a.c:{line}")) }
        };
        Stack { frames: path.split(' ').map(frame).collect(), note: note.map(String::from) }
    }

    #[test]
    fn the_tree_folds_ranks_and_has_the_odd_ones_first() {
        let mut stacks = Stacks::from(vec![(stack("main:7 MPI_Recv", None), (0..2).into())]);
        stacks.merge(
            vec![
                (stack("main:7 MPI_Recv", None), (3..511).into()),
                (stack("main:5 write_output:20", Some("in disk wait")), (2..3).into()),
            ]
            .into(),
        );
        stacks.add_not_sampled((511..512).into(), "exited");
        assert_eq!(stacks.entries().len(), 3);
        let expected = "\
(not sampled)               511 on n0 (exited)
main
├─ write_output from a.c:5
│  └─ at a.c:20             2 on n0 (in disk wait)
└─ MPI_Recv from a.c:7      0-1,3-510
";
        assert_eq!(draw(&rows(&stacks, |_| "n0".into())), expected);
    }

    #[test]
    fn a_rank_that_is_sampled_twice_is_listed_once() {
        let mut stacks = Stacks::from(vec![(stack("main first", None), (0..1).into())]);
        stacks.add_not_sampled((1..3).into(), NO_ANSWER);
        stacks.fill_in([vec![(stack("main second", None), (0..2).into())].into()]);
        let expected = [
            (stack("main first", None), (0..1).into()),
            (stack("main second", None), (1..2).into()),
            (Stack::not_sampled(NO_ANSWER), (2..3).into()),
        ];
        assert_eq!(stacks.entries(), expected);
    }

    #[test]
    fn stacks_past_the_limit_keep_their_ranks_and_a_name_stays_on_its_line() {
        let each = |rank: u32| (stack(&format!("main f\n{rank}"), None), (rank..rank + 1).into());
        let stacks = Stacks::from(Vec::from_iter((0..20_000).map(each)));
        assert_eq!(stacks.ranks(), (0..20_000).into());
        assert_eq!(stacks.entries()[0].0.frames[1].function, "f\\n0");
        let (rest, ranks) = stacks.entries().last().unwrap();
        assert!(rest.frames.is_empty() && ranks.len() > 1000);
    }
}
