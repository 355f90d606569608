//! What a proved peer can make a node keep is bounded in bytes.

use crate::simulator::{Plan, first_engine, peer};
use bytes::Bytes;
use fenceline::engine::{Engine, Input, Output, Request, Ticket};
use fenceline::step::{
    App, Failure, Key, Kind, Layout, NodeId, ProcSet, Rank, Secret, StepCard, StepId, Tally, limits,
};
use fenceline::wire::{Lookup, Message, Range};
use std::{iter, sync::Arc, time::Instant};

/// Gives numbered inputs until the engine ends the step or answers. Returns how many it took, and that output.
fn flood(input: impl Fn(u32) -> Input) -> (usize, Output) {
    let mut engine = first_engine(&Plan::new(2, 1));
    let refusal = |engine: &mut Engine| {
        iter::from_fn(|| engine.poll_output())
            .find(|out| matches!(out, Output::End { .. } | Output::Answer(..)))
    };
    let outcome = (0..1000).find_map(|number| {
        engine.handle(Instant::now(), input(number));
        Some((number as usize, refusal(&mut engine)?))
    });
    outcome.expect("nothing was refused")
}

#[track_caller]
fn assert_ends_at(limit: u64, (taken, output): (usize, Output), each: usize) {
    assert_eq!(taken, limit as usize / each - 1);
    let names_limit =
        matches!(&output, Output::End { report, .. } if report.text.contains(&limit.to_string()));
    assert!(names_limit, "{output:?}");
}

#[test]
fn arrivals_for_an_unknown_step() {
    let (data, child) = (Bytes::from(vec![0; 64 << 20]), peer(NodeId(1)));
    let arrival = |serial| {
        let tally = Tally {
            collecting: Some(child),
            not_collecting: None,
            wants_context_id: false,
            sizes: vec![data.len() as u64],
            data: data.clone().into(),
            waited: Default::default(),
            last_to_arrive: child,
        };
        let key = Key { kind: Kind::Fence, set: ProcSet::of(StepId(7), (0..1).into()) };
        Input::Message(child, Message::Arrive { key, serial: u64::from(serial), tally })
    };
    assert_ends_at(limits::EARLY_BYTES, flood(arrival), data.len());
}

#[test]
fn descriptions_of_other_steps() {
    const EACH: usize = 8 << 20;
    let description = |number| {
        let (id, apps) = (StepId(number + 1), vec![App { ranks: (0..1).into(), command: None }]);
        let layout = Layout::new(vec!["n".repeat(EACH)], vec![NodeId(0)], apps).unwrap();
        let card = StepCard { id, namespace: String::new(), layout, secret: Secret([0; 32]), port: 0 };
        Input::Message(peer(NodeId(1)), Message::StepIs(id, Some(Arc::new(card))))
    };
    assert_ends_at(limits::OTHER_STEPS_BYTES as u64, flood(description), EACH);
}

#[test]
fn lookups_that_wait() {
    let key = Bytes::from(vec![b'k'; 1 << 20]);
    let (taken, output) = flood(|number| {
        let lookup = Lookup { keys: vec![key.clone()], range: Range::Step, wait_for: 1, timeout: None };
        Input::Request(Ticket(number.into()), Request::Lookup { rank: Rank(0), lookup })
    });
    assert_eq!(taken, limits::WAITING_NAME_BYTES / key.len() - 1);
    assert!(matches!(output, Output::Answer(_, Err(Failure::TooManyRequests(_)))), "{output:?}");
}
