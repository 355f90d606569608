//! Asks the server for the ranks' details or stacks. A request for stacks spreads over the step's tree from the node
//! that got it, and the answers merge on their way back.

use crate::durations::{LONGEST_SURVEY, SURVEY_HOP_TIME};
use crate::engine::{context::Context, event::Event, io::Output, timer::Timer};
use crate::step::{Peer, RankSet, limits};
use crate::wire::{
    Optional, RankState, StatusRequest, SurveySubject, inspection::Inspection, stacks::NO_ANSWER,
};
use fenceline_common::channel::Command;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub enum Asker {
    /// A neighbour, with its number for the request.
    Peer(Peer, u64),
    Command(StatusRequest),
    /// This node, for the job's output.
    Itself,
}

struct Survey {
    asker: Asker,
    subject: SurveySubject,
    /// The neighbours that have yet to answer, and this node if its server has.
    awaited: BTreeSet<Peer>,
    found: Inspection,
}

#[derive(Default)]
pub struct Surveys(BTreeMap<u64, Survey>);

impl Surveys {
    /// The asker is answered within `time`, with whatever has been found.
    pub fn start(&mut self, cx: &mut Context, asker: Asker, subject: SurveySubject, time: Duration) {
        let mut survey = Survey { asker, subject, awaited: BTreeSet::new(), found: Inspection::default() };
        if self.0.len() >= limits::SURVEYS {
            survey.give_up_own_ranks(cx, "too many requests for stacks are under way");
            return survey.finish(cx);
        }
        let (id, budget) = (cx.next_number(), time.min(LONGEST_SURVEY));
        let time_left = budget.saturating_sub(SURVEY_HOP_TIME.max(budget / 10));
        if survey.is_for_stacks() {
            let exited = cx.ranks.in_state(|state| matches!(state, RankState::Exited(_)));
            survey.found.stacks.add_not_sampled(exited, "exited");
        }
        if subject == SurveySubject::StepStacks {
            for neighbour in cx.tree.neighbours() {
                if !matches!(survey.asker, Asker::Peer(from, _) if from == neighbour) && !time_left.is_zero()
                {
                    cx.send(neighbour, Optional::SampleStacks { id, budget: time_left }.into());
                    survey.awaited.insert(neighbour);
                }
            }
        }
        if cx.ranks.any_running() {
            cx.command(Command::Inspect {
                id,
                tasks: cx.ranks.running_tasks(),
                stacks: survey.is_for_stacks().then_some(time_left),
            });
            survey.awaited.insert(cx.me);
        }
        cx.timers.set(Timer::Survey(id), if survey.awaited.is_empty() { cx.now } else { cx.now + budget });
        self.0.insert(id, survey);
    }

    /// `from` is this node for its server's answer.
    pub fn take_answer(&mut self, cx: &mut Context, from: Peer, id: u64, answer: Inspection) {
        let Some(survey) = self.0.get_mut(&id) else { return };
        if survey.awaited.remove(&from) {
            survey.found.ranks.extend(answer.ranks);
            survey.found.stacks.merge(answer.stacks);
        }
        if survey.awaited.is_empty() {
            self.close(cx, id);
        }
    }

    /// The server has gone with the node's last task, and its answers will not come.
    pub fn server_ended(&mut self, cx: &mut Context) {
        for id in Vec::from_iter(self.0.keys().copied()) {
            self.take_answer(cx, cx.me, id, Inspection::default());
        }
    }

    pub fn close(&mut self, cx: &mut Context, id: u64) {
        cx.timers.cancel(&Timer::Survey(id));
        if let Some(mut survey) = self.0.remove(&id) {
            if survey.awaited.contains(&cx.me) {
                survey.give_up_own_ranks(cx, "the node's server is stopped or busy");
            }
            survey.finish(cx);
        }
    }
}

impl Survey {
    fn is_for_stacks(&self) -> bool {
        self.subject != SurveySubject::Ranks
    }

    fn give_up_own_ranks(&mut self, cx: &Context, reason: &str) {
        if self.is_for_stacks() {
            let own = cx.ranks.in_state(|_| true);
            self.found.stacks.add_not_sampled(own.without(&self.found.stacks.ranks()), reason);
        }
    }

    fn finish(mut self, cx: &mut Context) {
        if self.subject == SurveySubject::StepStacks && !matches!(self.asker, Asker::Peer(..)) {
            let all = RankSet::from(0..cx.steps.own().layout.size());
            self.found.stacks.add_not_sampled(all.without(&self.found.stacks.ranks()), NO_ANSWER);
        }
        match self.asker {
            Asker::Peer(peer, id) => cx.send(peer, Optional::Stacks { id, stacks: self.found.stacks }.into()),
            Asker::Command(request) => cx.output(Output::Inspected(request, self.found)),
            Asker::Itself => cx.emit(Event::StacksSampled(self.found.stacks)),
        }
    }
}
