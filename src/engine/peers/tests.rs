use super::*;
use crate::engine::testing::{context, peer};

/// The events of watching n0 from n1, after it has been silent for so many seconds.
fn after_silence(seconds: u64, recover: &str, reason: fn(&Context) -> Reason) -> Vec<Event> {
    let mut cx = context(1, &[("PMIxRecover", recover)]);
    let mut peers = Peers::new(&mut cx);
    peers.heard_from(&mut cx, peer(0));
    for seconds in [0, seconds] {
        cx.take_events();
        cx.pass_seconds(seconds);
        let reason = reason(&cx);
        peers.watch(&mut cx, peer(0), reason);
    }
    assert_eq!(cx.take_sent(), [(0, Message::Ping)]);
    cx.take_events()
}

#[test]
fn a_silent_peer_is_reported_and_then_ends_the_step_or_is_lost() {
    let reasons: [fn(&Context) -> Reason; 2] =
        [|cx| Reason::Collective(cx.fence_of_all()), |_| Reason::Name(Duration::ZERO)];
    for reason in reasons {
        assert!(after_silence(29, "no", reason).is_empty());
        assert!(matches!(after_silence(30, "no", reason)[..], [Event::Report(_)]));
        assert!(
            matches!(&after_silence(300, "no", reason)[..], [Event::Blamed(_), Event::EndsByTimeout(line)] if line.contains("n0"))
        );
        assert!(matches!(
            after_silence(300, "yes", reason)[..],
            [Event::Broadcast(Broadcast::NodeLost { .. })]
        ));
    }
}

#[test]
fn a_finished_node_does_not_end_the_step_over_a_silent_neighbour() {
    let events = after_silence(300, "no", |_| Reason::Completion);
    assert!(matches!(events[..], [Event::Broadcast(Broadcast::NodeLost { .. })]));
}

#[test]
fn the_first_live_node_becomes_the_head_and_tells_its_new_neighbour() {
    let mut cx = context(1, &[]);
    let mut peers = Peers::new(&mut cx);
    assert_eq!([(); 2].map(|()| peers.hear_node_lost(&mut cx, peer(0), false)), [true, false]);
    assert!(matches!(cx.take_events()[..], [Event::NodeLost { head_changed: true, .. }]));
    assert_eq!((cx.tree.head(), cx.tree.next_hop(peer(6))), (peer(1), peer(4)));
    assert_eq!(cx.take_sent(), [(4, Message::Broadcast(cx.tree.broadcast_of_death(peer(0))))]);
}

#[test]
fn the_parent_hears_when_the_whole_subtree_is_done() {
    let mut cx = context(1, &[]);
    let mut peers = Peers::new(&mut cx);
    peers.child_done(&mut cx, peer(2));
    peers.tasks_ended(&mut cx);
    assert_eq!(cx.take_sent(), []);
    peers.child_done(&mut cx, peer(3));
    assert_eq!(cx.take_sent(), [(0, Message::Done)]);
}
