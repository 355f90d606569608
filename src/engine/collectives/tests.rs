use super::*;
use crate::engine::testing::{context, peer};
use crate::step::ProcList;
use fenceline_common::Reply;

fn enter(collectives: &mut Collectives, cx: &mut Context, timeout: Option<Duration>) {
    enter_any(collectives, cx, Kind::Fence, timeout);
}

fn enter_any(collectives: &mut Collectives, cx: &mut Context, kind: Kind, timeout: Option<Duration>) {
    let call = Collective {
        kind,
        procs: ProcList::all(cx.me.step),
        data: bytes::Bytes::from("own").into(),
        collect: true,
        wants_context_id: false,
        timeout,
        incomplete: false,
        refusal: None,
    };
    cx.unanswered.insert(Ticket(1));
    collectives.enter(cx, Ticket(1), call);
}

fn arrive(collectives: &mut Collectives, cx: &mut Context, child: u32, data: &'static str) {
    let contribution = Contribution {
        collecting: Some(peer(child)),
        not_collecting: None,
        wants_context_id: false,
        sizes: vec![data.len() as u64],
        data: bytes::Bytes::from(data).into(),
        waited: Duration::ZERO,
        last_to_arrive: peer(child),
    };
    collectives.arrive(cx, peer(child), cx.fence_of_all(), child.into(), contribution);
}

#[test]
fn a_subtree_arrives_once_it_is_whole_and_the_release_passes_down() {
    let (mut collectives, mut cx) = (Collectives::default(), context(1, &[]));
    arrive(&mut collectives, &mut cx, 3, "three");
    enter(&mut collectives, &mut cx, None);
    assert_eq!(cx.take_sent(), []);
    arrive(&mut collectives, &mut cx, 2, "two");
    let [(0, Message::Arrive { serial, contribution, .. })] = &cx.take_sent()[..] else { panic!() };
    assert_eq!(contribution.data.joined(), "owntwothree");

    let release = Release::Result { context_id: None, data: Default::default() };
    collectives.release(&mut cx, peer(0), *serial, release);
    assert!(matches!(
        cx.take_sent()[..],
        [(2, Message::Release { serial: 2, .. }), (3, Message::Release { serial: 3, .. })]
    ));
    assert!(matches!(cx.take_events()[..], [.., Event::Answered(Ticket(1), Ok(Reply::Collective { .. }))]));
    assert!(collectives.is_idle() && cx.timers.next().is_none());
}

#[test]
fn a_call_whose_arrival_has_gone_up_times_out_only_with_the_parents_leave() {
    let (mut collectives, mut cx) = (Collectives::default(), context(2, &[]));
    enter(&mut collectives, &mut cx, Some(Duration::from_secs(1)));
    cx.pass_seconds(1);
    let signature = cx.fence_of_all();
    collectives.check_round(&mut cx, signature);
    let [_, (1, Message::Withdraw { serial, .. })] = cx.take_sent()[..] else { panic!() };
    assert!(cx.take_events().is_empty());
    collectives.withdrawn(&mut cx, peer(1), serial);
    assert!(matches!(cx.take_events()[..], [Event::CallFailed { failure: Failure::Timeout, .. }]));
}

#[test]
fn a_lost_node_is_judged_before_its_round_fails() {
    let (mut collectives, mut cx) = (Collectives::default(), context(1, &[]));
    enter(&mut collectives, &mut cx, None);
    collectives.node_lost(&mut cx, peer(6));
    assert!(matches!(cx.take_events()[..], [Event::Loss { needed_by: Some(_), .. }, Event::RoundBroken(..)]));
}

#[test]
fn an_exchange_that_a_member_gives_up_for_another_steps_end_fails_everywhere() {
    let (mut collectives, mut cx) = (Collectives::default(), context(2, &[]));
    enter(&mut collectives, &mut cx, None);
    let [(1, Message::Arrive { serial, .. })] = cx.take_sent()[..] else { panic!() };
    let (round, offsets) = (RoundId { root: peer(0), number: 1 }, (0..8).map(|node| 3 * node).collect());
    let release = Release::Exchange { context_id: None, round, algorithm: Algorithm::Ring, offsets };
    collectives.release(&mut cx, peer(1), serial, release);
    cx.take_events();
    let signature = cx.fence_of_all();
    collectives.hear_refusal(&mut cx, &signature, &Failure::StepGone(StepId(1)));
    assert!(matches!(cx.take_events()[..], [Event::RoundRefused(..), Event::CallFailed { .. }]));
    assert!(collectives.is_idle());
}

#[test]
fn suspended_time_counts_against_a_connects_own_timeout_and_not_a_fences() {
    for (kind, is_due) in [(Kind::Connect, true), (Kind::Fence, false)] {
        let (mut collectives, mut cx) = (Collectives::default(), context(2, &[]));
        enter_any(&mut collectives, &mut cx, kind, Some(Duration::from_secs(5)));
        collectives.count_suspended_time(&mut cx, Duration::from_secs(5));
        assert_eq!(cx.timers.pop_due(cx.now).is_some(), is_due);
    }
}
