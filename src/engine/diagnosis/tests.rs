use super::*;
use crate::engine::testing::{context, peer, proc};
use crate::engine::{event::Event, io::Output};
use crate::step::{Exit, Failure, Loss, limits};
use crate::wire::RankState;
use crate::wire::{Message, MissingNode, Optional, Report, SurveySubject};
use std::time::Duration;

/// What the root does when its probe finds rank 6 in this state, after a wait of so many seconds.
fn judge(state: RankState, seconds: u64) -> Vec<Event> {
    let (mut stalls, mut cx, registry) = (stalls::Stalls::default(), context(0, &[]), Registry::default());
    let signature = cx.fence_of_all();
    stalls.notice(&mut cx, signature.clone(), false);
    stalls.check(&mut cx, &registry, signature.clone());
    let [(1, Message::StallProbe { probe, .. }), (4, _)] = cx.take_sent()[..] else { panic!() };
    cx.take_events();
    let missing = vec![MissingNode { peer: peer(3), ranks: (6..7).into(), state, waits_in: Vec::new() }];
    let stall = StallReport { waited: Some(Duration::from_secs(seconds)), missing, unlisted: 0 };
    stalls.reply(&mut cx, peer(1), signature.clone(), probe, stall);
    stalls.reply(&mut cx, peer(4), signature, probe, StallReport::default());
    cx.take_events()
}

#[test]
fn a_stall_is_reported_at_the_stall_time_with_the_gravest_ranks_first() {
    assert!(judge(RankState::NotStarted, 29).is_empty());
    let [Event::Report(report)] = &judge(RankState::NotStarted, 30)[..] else { panic!() };
    let start = "a fence over all 14 ranks has waited 30 s for rank 6 on n3 (not started), ranks 0-1 on n0";
    assert!(report.text.starts_with(start), "{}", report.text);
}

#[test]
fn a_missing_rank_that_has_exited_is_a_loss_at_once() {
    let loss = Loss::Finished(Exit::Code(0));
    let [Event::Loss { failure, needed_by: Some(_) }] = &judge(RankState::Exited(loss), 1)[..] else {
        panic!()
    };
    assert_eq!(*failure, Failure::RankLost(proc(6), loss));
}

#[test]
fn a_node_that_is_silent_for_the_whole_timeout_is_named_to_the_failure_detector() {
    let events = judge(RankState::Silent(Duration::from_secs(300)), 300);
    assert!(matches!(events[..], [Event::TimedOut { silent: Some(silent), .. }] if silent == peer(3)));
}

#[test]
fn a_request_for_stacks_leaves_each_hop_time_for_a_slow_way_back() {
    for (given, passed_on) in [(30_000, 27_000), (1_000, 600)] {
        let (mut surveys, mut cx) = (surveys::Surveys::default(), context(1, &[]));
        let asker = surveys::Asker::Peer(peer(0), 1);
        surveys.start(&mut cx, asker, SurveySubject::StepStacks, Duration::from_millis(given));
        let budgets = cx.take_sent().into_iter().map(|(node, message)| match message.optional() {
            Some(Optional::SampleStacks { budget, .. }) => (node, budget.as_millis()),
            other => panic!("{other:?}"),
        });
        assert_eq!(Vec::from_iter(budgets), [(2, passed_on), (3, passed_on)]);
    }
}

#[test]
fn a_node_with_too_many_requests_for_stacks_says_so_for_its_own_ranks() {
    let (mut surveys, mut cx) = (surveys::Surveys::default(), context(1, &[]));
    for id in 0..=limits::SURVEYS as u64 {
        let asker = surveys::Asker::Peer(peer(0), id);
        surveys.start(&mut cx, asker, SurveySubject::StepStacks, Duration::from_secs(30));
    }
    let Some((0, answer)) = cx.take_sent().pop() else { panic!() };
    let Some(Optional::Stacks { stacks, .. }) = answer.optional() else { panic!() };
    let [(stack, ranks)] = stacks.entries() else { panic!("{stacks:?}") };
    assert_eq!(stack.note.as_deref(), Some("too many requests for stacks are under way"));
    assert_eq!(*ranks, (2..4).into());
}

#[test]
fn each_topic_is_reported_once() {
    let (mut reports, mut cx) = (reports::Reports::default(), context(0, &[]));
    for (topic, text) in [("a", "first"), ("a", "second"), ("b", "third")] {
        reports.send(&mut cx, Report::on(topic, text));
    }
    let [Output::Report(one), Output::Report(other)] = &cx.take_outputs()[..] else { panic!() };
    assert_eq!([&one.text, &other.text], ["first", "third"]);
}
