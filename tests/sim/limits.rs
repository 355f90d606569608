//! What a peer or a rank asks for past a limit is refused, with a line that names the limit.

use crate::simulator::{Plan, first_engine, peer, secs};
use bytes::Bytes;
use fenceline::engine::{Collective, Engine, Input, Output, Request, Ticket};
use fenceline::step::{
    App, Contribution, Failure, Kind, Layout, NodeId, ProcList, ProcSet, Rank, Secret, Signature,
    StepDescriptor, StepId, limits,
};
use fenceline::wire::{Lookup, Message, Program, Range};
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

fn contribution_of(data: Bytes) -> Contribution {
    let child = peer(NodeId(1));
    Contribution {
        collecting: Some(child),
        not_collecting: None,
        wants_context_id: false,
        sizes: vec![data.len() as u64],
        data: data.into(),
        waited: Default::default(),
        last_to_arrive: child,
    }
}

#[test]
fn arrivals_for_an_unknown_step() {
    let (data, child) = (Bytes::from(vec![0; 64 << 20]), peer(NodeId(1)));
    let arrival = |serial| {
        let contribution = contribution_of(data.clone());
        let signature = Signature { kind: Kind::Fence, set: ProcSet::of(StepId(7), (0..1).into()) };
        Input::Message(child, Message::Arrive { signature, serial: u64::from(serial), contribution })
    };
    assert_ends_at(limits::EARLY_BYTES, flood(arrival), data.len());
}

#[test]
fn descriptions_of_other_steps() {
    const EACH: usize = 8 << 20;
    let description = |number| {
        let (id, apps) = (StepId(number + 1), vec![App { ranks: (0..1).into(), command: None }]);
        let layout = Layout::new(vec!["n".repeat(EACH)], vec![NodeId(0)], apps).unwrap();
        let descriptor =
            StepDescriptor { id, namespace: String::new(), layout, secret: Secret([0; 32]), port: 0 };
        Input::Message(peer(NodeId(1)), Message::StepFound(id, Some(Arc::new(descriptor))))
    };
    assert_ends_at(limits::OTHER_STEPS_BYTES, flood(description), EACH);
}

#[test]
fn lookups_that_wait() {
    let key = Bytes::from(vec![b'k'; 1 << 20]);
    let (taken, output) = flood(|number| {
        let lookup = Lookup { keys: vec![key.clone()], range: Range::Step, wait_for: 1, timeout: None };
        Input::Request(Ticket(number.into()), Request::Lookup { rank: Rank(0), lookup })
    });
    assert_eq!(taken, limits::WAITING_NAME_BYTES as usize / key.len() - 1);
    assert!(matches!(output, Output::Answer(_, Err(Failure::TooManyRequests(_)))), "{output:?}");
}

fn first_line(engine: &mut Engine) -> String {
    let line = iter::from_fn(|| engine.poll_output()).find_map(|output| match output {
        Output::Report(report) => Some(report.text),
        _ => None,
    });
    line.expect("nothing was said")
}

fn fence(procs: ProcList) -> Input {
    let (kind, data) = (Kind::Fence, Bytes::new());
    let call = Collective {
        kind,
        procs,
        data: data.into(),
        collect: true,
        wants_context_id: false,
        timeout: None,
        incomplete: false,
        refusal: None,
    };
    Input::Request(Ticket(0), Request::Collective(call))
}

#[test]
fn a_fences_total() {
    let (mut engine, child) = (first_engine(&Plan::new(2, 1)), peer(NodeId(1)));
    let signature = Signature { kind: Kind::Fence, set: ProcSet::of(child.step, (0..2).into()) };
    let contribution =
        Contribution { sizes: vec![limits::COLLECTIVE_BYTES + 1], ..contribution_of(Bytes::new()) };
    engine.handle(
        Instant::now(),
        Input::Message(child, Message::Arrive { signature, serial: 1, contribution }),
    );
    engine.handle(Instant::now(), fence(ProcList::all(child.step)));
    assert!(first_line(&mut engine).ends_with(&format!("past the limit of {}", limits::COLLECTIVE_BYTES)));
}

#[test]
fn a_rank_past_the_steps_last() {
    let mut engine = first_engine(&Plan::new(2, 1));
    let procs = ProcList(vec![(StepId(0), Some(Rank(0))), (StepId(0), Some(Rank(9)))]);
    engine.handle(Instant::now(), fence(procs));
    assert!(first_line(&mut engine).ends_with("failed: there is no rank 9"));
}

#[test]
fn a_spawns_arguments() {
    let mut engine = first_engine(&Plan::new(1, 1));
    let programs =
        vec![Program { argv: vec![vec![b'a'; limits::SPAWN_BYTES]], count: 1, ..Program::default() }];
    engine.handle(
        Instant::now(),
        Input::Request(Ticket(0), Request::Spawn { rank: Rank(0), programs, oversubscribe: false }),
    );
    assert!(first_line(&mut engine).ends_with(&format!("past the limit of {} bytes", limits::SPAWN_BYTES)));
}

#[test]
fn calls_that_wait_for_srun() {
    let mut engine = first_engine(&Plan::new(1, 1));
    let programs = vec![Program { count: 1, ..Program::default() }];
    let spawn = Request::Spawn { rank: Rank(0), programs, oversubscribe: false };
    engine.handle(Instant::now(), Input::Request(Ticket(0), spawn));
    engine.handle(Instant::now(), Input::Served(Ticket(0), Err(Failure::TooManyCalls(peer(NodeId(0))))));
    assert!(first_line(&mut engine).contains(&format!("limit of {} calls", limits::QUEUED_CALLS)));
}

#[test]
fn a_lookup_past_the_jobs_timeout() {
    let mut plan = Plan::new(1, 1);
    plan.set_for_job("SLURM_PMIX_TIMEOUT", 5);
    let (mut engine, start) = (first_engine(&plan), Instant::now());
    let lookup = Lookup { keys: vec!["port".into()], range: Range::Step, wait_for: 1, timeout: None };
    engine.handle(start, Input::Request(Ticket(0), Request::Lookup { rank: Rank(0), lookup }));
    engine.handle(start + secs(5), Input::Tick);
    assert!(first_line(&mut engine).ends_with("5 s for someone to publish \"port\"; the lookup fails"));
}
