use super::*;
use crate::engine::testing::{OTHER_HEAD, context, descriptor};

const OTHER: StepId = OTHER_HEAD.step;

fn hold(steps: &mut Steps, cx: &mut Context) {
    steps.hold(cx, OTHER, Held::Request(Ticket(1), Request::Namespaces));
}

#[test]
fn a_node_asks_its_parent_once_and_resumes_all_that_it_held() {
    let (mut steps, mut cx) = (Steps::default(), context(2, &[]));
    hold(&mut steps, &mut cx);
    hold(&mut steps, &mut cx);
    assert_eq!(cx.take_sent(), [(1, Message::FindStep(OTHER))]);
    steps.found(&mut cx, OTHER, Some(descriptor(OTHER)));
    assert!(matches!(cx.take_events()[..], [Event::Resumed(_), Event::Resumed(_)]));
    assert!(steps.is_idle() && cx.steps.descriptor(OTHER).is_some());
}

#[test]
fn a_connected_step_is_described_down_the_tree_and_no_other_is() {
    let found = Message::StepFound(OTHER, Some(descriptor(OTHER)));
    let (mut steps, mut cx) = (Steps::default(), context(0, &[]));
    steps.introduced(&mut cx, Introduction { job: 1, head: OTHER_HEAD, descriptor: descriptor(OTHER) });
    assert_eq!(cx.take_sent(), []);
    steps.set_connected(&mut cx, OTHER, true);
    assert_eq!(cx.take_sent(), [(1, found.clone()), (4, found.clone())]);

    let (mut steps, mut cx) = (Steps::default(), context(1, &[]));
    steps.found(&mut cx, OTHER, Some(descriptor(OTHER)));
    steps.found(&mut cx, OTHER, Some(descriptor(OTHER)));
    assert_eq!(cx.take_sent(), [(2, found.clone()), (3, found)]);
}

#[test]
fn a_step_that_a_search_misses_is_gone_until_it_introduces_itself() {
    let (mut steps, mut cx) = (Steps::default(), context(0, &[]));
    hold(&mut steps, &mut cx);
    assert!(matches!(cx.take_outputs()[..], [Output::Introduce { .. }]));
    steps.introductions_sent(&mut cx, Vec::new());
    assert!(
        matches!(cx.take_events()[..], [Event::Resumed(_), Event::SearchEnded]) && cx.steps.is_gone(OTHER)
    );
    steps.introduced(&mut cx, Introduction { job: 1, head: OTHER_HEAD, descriptor: descriptor(OTHER) });
    assert!(!cx.steps.is_gone(OTHER));
}

#[test]
fn another_steps_end_is_a_loss_only_if_it_failed_and_was_connected() {
    for (connected, clean) in [(true, false), (true, true), (false, false)] {
        let (mut steps, mut cx) = (Steps::default(), context(0, &[]));
        steps.welcomed(&mut cx, OTHER_HEAD, descriptor(OTHER), Vec::new());
        steps.set_connected(&mut cx, OTHER, connected);
        steps.declare_ended(&mut cx, OTHER, clean);
        let is_loss = cx.take_events().iter().any(|event| matches!(event, Event::Loss { .. }));
        assert_eq!(is_loss, connected && !clean);
    }
}

#[test]
fn a_welcome_that_comes_after_a_clean_exit_does_not_turn_it_into_a_failure() {
    let (mut steps, mut cx) = (Steps::default(), context(0, &[]));
    steps.head_left(&mut cx, OTHER, true);
    steps.welcomed(&mut cx, OTHER_HEAD, descriptor(OTHER), Vec::new());
    steps.peer_gone(&mut cx, OTHER_HEAD);
    assert!(!cx.timers.is_set(&Timer::StepExit { step: OTHER, clean: false }));
}
