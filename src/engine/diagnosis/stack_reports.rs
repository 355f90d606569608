//! `PMIxStacks`: the head prints the ranks' stacks when a wait has lasted too long, and before the job's time limit.

use super::surveys::{Asker, Surveys};
use crate::durations::{STACKS_BEFORE_LIMIT, STACKS_TIME, STACKS_WAIT, TIME_LIMIT_CHECK_INTERVAL};
use crate::engine::{context::Context, event::Event, io::Output, timer::Timer};
use crate::step::{Peer, limits};
use crate::wire::stacks::{self, Stacks};
use crate::wire::{Optional, Report, Stream, SurveySubject};
use std::{mem, time::Duration, time::Instant};

/// A job's output gets no more of the tree than this. `fenceline status --stacks` gives all of it.
const MOST_ROWS: usize = 400;

#[derive(Default)]
pub struct StackReports {
    /// The line with which the step is to end, once the stacks are out.
    held_end: Option<String>,
    /// Until then the head is taken to be working on a request that this node has passed on.
    wanted_until: Option<Instant>,
    has_shown_long_wait: bool,
    /// At the head: why stacks are being sampled.
    occasion: Option<String>,
}

impl StackReports {
    pub fn timed_out(&mut self, cx: &mut Context, surveys: &mut Surveys, line: String) {
        if !cx.settings.stacks {
            cx.emit(Event::Fault(line));
        } else if self.held_end.is_none() {
            self.held_end = Some(line);
            cx.timers.set(Timer::HeldEnd, cx.now + STACKS_WAIT);
            self.wanted(cx, surveys);
        }
    }

    /// A wait has been reported that ends nothing, but may well last for ever.
    pub fn long_wait(&mut self, cx: &mut Context, surveys: &mut Surveys) {
        if cx.settings.stacks && !mem::replace(&mut self.has_shown_long_wait, true) {
            self.wanted(cx, surveys);
        }
    }

    pub fn wanted(&mut self, cx: &mut Context, surveys: &mut Surveys) {
        if cx.is_head() {
            self.sample(cx, surveys, "after a long wait".into());
        } else if self.wanted_until.is_none_or(|until| until <= cx.now) {
            self.wanted_until = Some(cx.now + STACKS_WAIT);
            cx.send_up(Optional::StacksWanted);
        }
    }

    fn sample(&mut self, cx: &mut Context, surveys: &mut Surveys, occasion: String) {
        if self.occasion.is_none() {
            self.occasion = Some(occasion);
            surveys.start(cx, Asker::Itself, SurveySubject::StepStacks, STACKS_TIME);
        }
    }

    pub fn sampled(&mut self, cx: &mut Context, stacks: &Stacks) {
        let Some(occasion) = self.occasion.take() else { return };
        let rows = stacks::rows(stacks, |ranks| cx.words().nodes_of(ranks));
        let mut text = format!("fenceline: the ranks' stacks, {occasion}:\n");
        let (shown, rest) = rows.split_at(rows.len().min(MOST_ROWS));
        text += &stacks::draw(shown);
        if !rest.is_empty() {
            text += &format!("and {} more rows\n", rest.len());
        }
        text.truncate(text.floor_char_boundary(limits::EVENT_BYTES));
        cx.output(Output::PrintStacks(Report { stream: Stream::Stderr, topic: None, text }));
    }

    pub fn shown(&mut self, cx: &mut Context, from: Peer) {
        cx.spread(from, &Optional::StacksShown);
        self.wanted_until = None;
        self.release_end(cx);
    }

    pub fn release_end(&mut self, cx: &mut Context) {
        cx.timers.cancel(&Timer::HeldEnd);
        if let Some(line) = self.held_end.take() {
            cx.emit(Event::Fault(line));
        }
    }

    /// The limit can change while the job runs, so the controller is asked again before anything is printed.
    pub fn time_left(&mut self, cx: &mut Context, surveys: &mut Surveys, left: Option<Duration>) {
        let next_check = match left {
            Some(left) if left <= STACKS_BEFORE_LIMIT => {
                self.sample(cx, surveys, format!("{} s before the job's time limit", left.as_secs()));
                TIME_LIMIT_CHECK_INTERVAL
            }
            Some(left) => (left - STACKS_BEFORE_LIMIT).min(TIME_LIMIT_CHECK_INTERVAL),
            None => STACKS_BEFORE_LIMIT,
        };
        cx.timers.set(Timer::TimeLimit, cx.now + next_check);
    }
}
