//! Ranks often die on many nodes at once. One node asks the controller whether the step was cancelled, and the
//! others get its answer from srun.

use crate::durations::CANCEL_CHECK_TIMEOUT;
use crate::wire::LauncherReply;
use mio::Token;
use std::{mem, time::Instant};

#[derive(Default)]
pub enum CancelCheck {
    #[default]
    NotMade,
    /// After `deadline` the node that is asking counts as gone.
    UnderWay {
        waiting: Vec<Token>,
        deadline: Instant,
    },
    Made {
        is_cancelled: bool,
    },
}

impl CancelCheck {
    /// `None` if the reply has to wait for [`Self::finish`].
    pub fn ask(&mut self, from: Token, now: Instant) -> Option<LauncherReply> {
        match self {
            Self::NotMade => {
                *self = Self::UnderWay { waiting: Vec::new(), deadline: now + 2 * CANCEL_CHECK_TIMEOUT };
                Some(LauncherReply::CallController)
            }
            Self::UnderWay { waiting, .. } => {
                waiting.push(from);
                None
            }
            Self::Made { is_cancelled } => Some(LauncherReply::Cancelled(*is_cancelled)),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::UnderWay { deadline, .. } = self { Some(*deadline) } else { None }
    }

    /// Returns the connections that wait for this answer.
    pub fn finish(&mut self, is_cancelled: bool) -> Vec<Token> {
        match mem::replace(self, Self::Made { is_cancelled }) {
            Self::UnderWay { waiting, .. } => waiting,
            Self::NotMade | Self::Made { .. } => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_node_asks_the_controller() {
        let (mut check, now) = (CancelCheck::default(), Instant::now());
        assert_eq!(check.ask(Token(0), now), Some(LauncherReply::CallController));
        assert_eq!(check.ask(Token(1), now), None);
        assert_eq!(check.finish(true), [Token(1)]);
        assert_eq!(check.ask(Token(2), now), Some(LauncherReply::Cancelled(true)));
        assert_eq!(check.deadline(), None);
    }
}
