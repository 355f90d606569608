use super::PubSub;
use crate::engine::testing::{context, peer, proc};
use crate::engine::{context::Context, event::Event};
use crate::step::{Failure, Rank};
use crate::wire::{Client, Lookup, Message, Name, NameId, NameRequest, Persistence, Range, Routed};
use fenceline_common::Ticket;

fn client() -> Client {
    Client { proc: proc(2), namespace: String::new(), node: "n1".into() }
}

fn publish(number: u64, range: Range) -> NameRequest {
    let (id, key, value) = (NameId(peer(1), number), "port".into(), "value".into());
    NameRequest::Publish(vec![Name {
        id,
        key,
        value,
        owner: client(),
        range,
        persistence: Persistence::Step,
    }])
}

/// Each request's number, and how many names it got.
fn replies(cx: &mut Context) -> Vec<(u64, Result<usize, Failure>)> {
    let reply = |(_, message)| match message {
        Message::Routed { message: Routed::NameReply { id, result }, .. } => {
            (id, result.map(|names| names.len()))
        }
        other => panic!("{other:?}"),
    };
    cx.take_sent().into_iter().map(reply).collect()
}

#[test]
fn a_lookup_waits_for_its_name() {
    let (mut head, mut cx) = (PubSub::default().head, context(0, &[]));
    let lookup = Lookup { keys: vec!["port".into()], range: Range::Step, wait_for: 1, timeout: None };
    head.serve(&mut cx, (peer(1), 1), NameRequest::Lookup(client(), lookup));
    assert_eq!(replies(&mut cx), []);
    head.serve(&mut cx, (peer(1), 2), publish(1, Range::Step));
    assert_eq!(replies(&mut cx), [(2, Ok(0)), (1, Ok(1))]);
    assert!(head.is_idle());
}

#[test]
fn a_repeated_request_is_no_duplicate_but_a_second_name_is() {
    let (mut head, mut cx) = (PubSub::default().head, context(0, &[]));
    for number in [1, 1, 2] {
        head.serve(&mut cx, (peer(1), number), publish(number, Range::Step));
    }
    assert_eq!(replies(&mut cx), [(1, Ok(0)), (1, Ok(0)), (2, Err(Failure::DuplicateName))]);
}

#[test]
fn a_name_for_the_whole_job_waits_for_the_search_for_other_steps() {
    let (mut head, mut cx) = (PubSub::default().head, context(0, &[]));
    head.serve(&mut cx, (peer(1), 1), publish(1, Range::Job));
    assert!(matches!(cx.take_events()[..], [Event::SearchNeeded]) && replies(&mut cx).is_empty());
    head.search_ended(&mut cx);
    assert_eq!(replies(&mut cx), [(1, Ok(0))]);
}

#[test]
fn a_node_publishes_its_names_again_for_a_new_head() {
    let (mut client, mut cx) = (PubSub::default().client, context(2, &[]));
    let pairs = vec![("port".into(), "value".into())];
    client.publish(&mut cx, Ticket(1), Rank(4), pairs, Range::Step, Persistence::Step);
    let [(1, Message::Routed { message: Routed::Name { id, request }, .. })] = &cx.take_sent()[..] else {
        panic!()
    };
    client.reply(&mut cx, *id, Ok(Vec::new()));
    client.node_lost(&mut cx, false);
    assert_eq!(cx.take_sent(), []);
    client.node_lost(&mut cx, true);
    let [(1, Message::Routed { message: Routed::Name { request: again, .. }, .. })] = &cx.take_sent()[..]
    else {
        panic!()
    };
    assert_eq!(again, request);
}
