use super::*;
use crate::engine::io::Output;
use crate::engine::testing::{context, peer, proc};
use crate::wire::Optional;

fn request(key: &'static str, epoch: u64) -> GetRequest {
    GetRequest { proc: proc(13), packed_key: Some(key.into()), epoch, fresh: false }
}

fn snapshot() -> Result<Snapshot, Failure> {
    Ok(Snapshot { epoch: 0, data: Bytes::from("colour=red").into() })
}

#[test]
fn like_requests_go_on_as_one_and_all_get_its_answer() {
    let (mut dmodex, mut cx) = (Dmodex::default(), context(1, &[]));
    dmodex.fetch(&mut cx, peer(2), 20, request("colour", 0));
    dmodex.fetch(&mut cx, peer(3), 30, request("colour", 0));
    let [(0, Message::Fetch { id, .. })] = cx.take_sent()[..] else { panic!() };
    dmodex.fetched(&mut cx, id, snapshot());
    let answer = |id| Message::Fetched { id, result: snapshot() };
    assert_eq!(cx.take_sent(), [(2, answer(20)), (3, answer(30))]);
    assert!(dmodex.is_idle());
}

#[test]
fn a_kept_answer_serves_only_for_its_own_keys_and_until_the_next_fence() {
    for (key, epoch, is_served) in [("colour", 0, true), ("size", 0, false), ("colour", 1, false)] {
        let (mut dmodex, mut cx) = (Dmodex::default(), context(1, &[]));
        dmodex.fetch(&mut cx, peer(2), 20, request("colour", 0));
        dmodex.fetched(&mut cx, 1, snapshot());
        cx.take_sent();
        dmodex.fetch(&mut cx, peer(3), 30, request(key, epoch));
        assert_eq!(matches!(cx.take_sent()[..], [(3, Message::Fetched { .. })]), is_served, "{key} {epoch}");
    }
}

#[test]
fn a_slow_get_has_its_next_hop_watched() {
    let (mut dmodex, mut cx) = (Dmodex::default(), context(2, &[]));
    dmodex.get(&mut cx, Ticket(1), proc(13), None, false, None);
    cx.pass_seconds(10);
    dmodex.check_get(&mut cx, Ticket(1));
    assert!(matches!(cx.take_events()[..], [Event::Awaiting(hop, Reason::Get(_))] if hop == peer(1)));
}

/// n1, which has been pushed these ranks' data of that size.
fn holding(ranks: &[u32], bytes: usize) -> (Dmodex, Context) {
    let (mut dmodex, mut cx) = (Dmodex::default(), context(1, &[]));
    for &rank in ranks {
        let data = Bytes::from(format!("colour={}", " ".repeat(bytes))).into();
        dmodex.snapshots.keep_pushed(&mut cx, Rank(rank), Snapshot { epoch: 0, data }, SNAPSHOT_LIFE);
    }
    (dmodex, cx)
}

/// Each with the node that it goes to, which is n1 for the server.
fn take_pushed(cx: &mut Context) -> Vec<(u32, u32)> {
    let pushed = |output| match output {
        Output::Command(Command::Pushed { rank, .. }) => Some((1, rank.0)),
        Output::Send(to, message) => match message.optional()? {
            Optional::Pushed { rank, .. } => Some((to.node.0, rank.0)),
            _ => None,
        },
        _ => None,
    };
    cx.take_outputs().into_iter().filter_map(pushed).collect()
}

#[test]
fn an_answer_brings_the_rest_of_its_block_once_but_not_the_askers_own_ranks() {
    let (mut dmodex, mut cx) = holding(&[4, 10, 12, 13], 1);
    dmodex.fetch(&mut cx, peer(2), 20, request("colour", 0));
    assert_eq!(take_pushed(&mut cx), [(2, 10), (2, 12)]);
    dmodex.fetch(&mut cx, peer(2), 21, request("colour", 0));
    assert_eq!(take_pushed(&mut cx), []);
    dmodex.get(&mut cx, Ticket(1), proc(13), Some("colour".into()), false, None);
    assert_eq!(take_pushed(&mut cx), [(1, 4), (1, 10), (1, 12)]);
}

#[test]
fn a_pushed_copy_ends_with_its_original() {
    let (mut dmodex, mut cx) = holding(&[12, 13], 1);
    cx.now += SNAPSHOT_LIFE * 3 / 4;
    dmodex.fetch(&mut cx, peer(2), 20, request("colour", 0));
    let Some(Optional::Pushed { rank, life, .. }) = cx.take_sent()[0].1.optional() else { panic!() };
    let (mut dmodex, mut cx) = (Dmodex::default(), context(2, &[]));
    dmodex.snapshots.keep_pushed(&mut cx, rank, snapshot().unwrap(), life);
    assert_eq!(cx.timers.next(), Some(cx.now + SNAPSHOT_LIFE / 4));
}

#[test]
fn large_data_is_pushed_only_up_to_a_limit() {
    let (mut dmodex, mut cx) = holding(&[10, 11, 12, 13], 30 << 10);
    dmodex.fetch(&mut cx, peer(2), 20, request("colour", 0));
    assert_eq!(take_pushed(&mut cx), [(2, 10), (2, 11)]);
}

#[test]
fn a_get_that_outlasts_a_collective_brings_the_server_no_older_data() {
    for kind in [Kind::Fence, Kind::Connect] {
        let (mut dmodex, mut cx) = holding(&[12], 1);
        dmodex.get(&mut cx, Ticket(1), proc(13), Some("colour".into()), false, None);
        dmodex.collective_done(&cx, &Signature { kind, ..cx.fence_of_all() }, cx.now);
        dmodex.fetched(&mut cx, 1, snapshot());
        assert_eq!(take_pushed(&mut cx), []);
    }
}
