use super::*;
use crate::engine::testing::{context, peer, proc};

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
