//! Chooses the step's cause of end among those that the nodes report.

use crate::durations::ABORT_DELAY;
use crate::wire::{ABORT_TOPIC, DEATH_TOPIC, Report};
use mio::Token;
use std::{mem, time::Instant};

/// The first report wins, except that a death by a signal outranks an abort that has come just before it.
#[derive(Default)]
pub struct Cause {
    /// With srun's exit code, and the time at which the choice is final.
    best: Option<(Report, u8, Instant)>,
    /// The connections whose reports are unanswered. A node kills the step when it has the answer.
    waiting: Vec<Token>,
    is_chosen: bool,
}

impl Cause {
    pub fn offer(&mut self, from: Token, report: Report, code: u8, now: Instant) {
        let is_abort = report.topic.as_deref() == Some(ABORT_TOPIC);
        self.waiting.push(from);
        match &self.best {
            None if is_abort && !self.is_chosen => self.best = Some((report, code, now + ABORT_DELAY)),
            Some((_, _, due)) if *due <= now || report.topic.as_deref() != Some(DEATH_TOPIC) => {}
            _ => self.best = Some((report, code, now)),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.best.as_ref().map(|best| best.2)
    }

    /// The report to act on and its code, with the connections to answer afterwards.
    pub fn take_due(&mut self, now: Instant) -> Option<(Report, u8, Vec<Token>)> {
        let (report, code, _) = self.best.take_if(|best| best.2 <= now)?;
        self.is_chosen = true;
        Some((report, code, mem::take(&mut self.waiting)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The code that is chosen from reports that come together, and whether the choice was made at once.
    fn choice(reports: &[(&str, u8)]) -> (u8, bool) {
        let (mut cause, now) = (Cause::default(), Instant::now());
        for &(topic, code) in reports {
            cause.offer(Token(0), Report::on(topic, "text"), code, now);
        }
        let due = cause.deadline().unwrap();
        let (_, code, waiting) = cause.take_due(due).unwrap();
        assert_eq!(waiting.len(), reports.len());
        (code, due == now)
    }

    #[test]
    fn only_a_death_outranks_an_abort() {
        assert_eq!(choice(&[(ABORT_TOPIC, 14), (DEATH_TOPIC, 139), (DEATH_TOPIC, 134)]), (139, true));
        assert_eq!(choice(&[(ABORT_TOPIC, 14), ("an exit", 255), (ABORT_TOPIC, 139)]), (14, false));
        assert_eq!(choice(&[("an exit", 3), (DEATH_TOPIC, 139)]), (3, true));
    }
}
