//! Groups, names, aborts and jobs of several steps, one case at a time.

use crate::checks;
use crate::simulator::{Fault, Fence, History, Op, Plan, descriptor, first_engine, ms, peer, run, secs};
use crate::stories::{assert_lines, successes};
use bytes::Bytes;
use fenceline::engine::{Collective, Input, Output, Reply, Request, Ticket};
use fenceline::step::{Failure, Kind, NodeId, ProcList, Rank, RankSet, StepId};
use fenceline::wire::{Broadcast, HeadMessage, Introduction, Lookup, Message, Persistence, Range, Spawned};
use std::{sync::Arc, time::Instant};

const AWAIT_NAME: Op = Op::Lookup { key: 1, wait: true, timeout: None };
const TRY_NAME: Op = Op::Lookup { key: 1, wait: false, timeout: None };

fn publish(persistence: Persistence) -> Op {
    Op::Publish { key: 1, range: Range::Job, persistence }
}

fn failures(history: &History) -> Vec<Failure> {
    history.calls.iter().filter_map(|call| call.failure().cloned()).collect()
}

fn construct(name: &str, ranks: impl Into<RankSet>) -> Fence {
    Fence::of(Kind::Construct(name.into()), ranks)
}

fn destruct(name: &str, ranks: impl Into<RankSet>) -> Fence {
    Fence::of(Kind::Destruct(name.into()), ranks)
}

/// Nodes 0 and 1 are step 0, and nodes 2 and 3 are step 1.
fn two_steps() -> Plan {
    Plan { step_of: [0, 0, 1, 1].map(StepId).into(), ..Plan::new(4, 1) }
}

#[test]
fn context_ids_run_out_and_return_at_destruct() {
    let mut plan = Plan::new(2, 1);
    plan.set_for_job("SLURM_PMIX_MAX_GROUPS", 2);
    for fence in [
        construct("a", 0..2),
        construct("b", 0..2),
        construct("c", 0..2),
        destruct("a", 0..2),
        construct("d", 0..2),
    ] {
        plan.fence(fence);
    }
    let history = run(&plan);
    assert_lines(&history, &[&["group \"c\"", "n0 has run out of context ids"]]);
    assert_eq!(
        (failures(&history), successes(&history)),
        (vec![Failure::OutOfContextIds(peer(NodeId(0))); 2], 8)
    );
}

#[test]
#[ignore = "slow without optimisation; make simulate runs it"]
fn a_million_groups_share_one_context_id_slot() {
    let mut plan = Plan::new(1, 1);
    plan.set_for_job("SLURM_PMIX_MAX_GROUPS", 1);
    let (mut engine, now) = (first_engine(&plan), Instant::now());
    for ticket in 0..2_000_000 {
        let constructs = ticket % 2 == 0;
        let collective = Collective {
            kind: if constructs { Kind::Construct("g".into()) } else { Kind::Destruct("g".into()) },
            procs: ProcList::all(StepId(0)),
            data: Default::default(),
            collect: false,
            wants_context_id: constructs,
            timeout: None,
            incomplete: false,
            refusal: None,
        };
        engine.handle(now, Input::Request(Ticket(ticket), Request::Collective(collective)));
        if ticket == 0 {
            assert!(matches!(engine.poll_output(), Some(Output::AllStarted)));
        }
        match engine.poll_output() {
            Some(Output::Answer(_, Ok(Reply::Collective { context_id, .. }))) => {
                assert_eq!(context_id.is_some(), constructs)
            }
            other => panic!("call {ticket} got {other:?}"),
        }
    }
    assert!(engine.is_idle() && engine.leads_no_group());
}

#[test]
fn a_group_that_libpmix_made_alone_is_destructed() {
    let mut plan = Plan::new(3, 1);
    plan.fence(destruct("invited", 0..3));
    let history = run(&plan);
    assert_lines(&history, &[]);
    assert_eq!(failures(&history), []);
}

#[test]
fn members_who_disagree_about_a_group_are_all_told() {
    for mut plan in [Plan::new(4, 1), two_steps()] {
        plan.fence(construct("a", 0..4));
        plan.programs[2][1] = Op::Fence(construct("a", RankSet::from_iter([Rank(0), Rank(2)])));
        plan.programs.iter_mut().for_each(|program| program.push(Op::Pause(secs(20))));
        let history = run(&plan);
        assert_lines(&history, &[&["disagree about its members"]]);
        let failures = failures(&history);
        assert!(matches!(failures[..], [Failure::MembershipMismatch(..), _, _, _]), "{failures:?}");
        assert!(failures.iter().all(|failure| *failure == failures[0]), "{failures:?}");
    }
}

#[test]
fn names_outlive_a_head_that_finishes_or_dies() {
    for faults in [vec![], vec![(secs(1), Fault::Crash(NodeId(0)))]] {
        let mut plan = Plan { faults, ..Plan::new(3, 1) };
        plan.set_for_job("SLURM_PMIX_RECOVER", 1);
        plan.programs[1].push(publish(Persistence::Step));
        plan.programs[2].extend([Op::Pause(secs(10)), TRY_NAME, publish(Persistence::Step)]);
        let history = run(&plan);
        assert_eq!((successes(&history), failures(&history)), (2, vec![Failure::DuplicateName]));
    }
}

#[test]
fn a_name_ends_with_its_process_or_its_first_read() {
    for (persistence, reads) in
        [(Persistence::Process, 0), (Persistence::FirstRead, 1), (Persistence::Step, 2)]
    {
        let mut plan = Plan::new(3, 1);
        plan.programs[1].push(publish(persistence));
        plan.programs[2].extend([Op::Pause(secs(1)), TRY_NAME, TRY_NAME]);
        assert_eq!(failures(&run(&plan)), vec![Failure::NotFound; 2 - reads], "{persistence:?}");
    }
}

#[test]
fn a_lookup_cannot_multiply_a_large_name() {
    let (mut engine, now) = (first_engine(&Plan::new(1, 1)), Instant::now());
    let (rank, key, range) = (Rank(0), Bytes::from("k"), Range::Step);
    let pairs = vec![(key.clone(), vec![0; 1 << 20].into())];
    let lookup = Lookup { keys: vec![key; 10_000], range, wait_for: 0, timeout: None };
    let publish = Request::Publish { rank, pairs, range, persistence: Persistence::Step };
    engine.handle(now, Input::Request(Ticket(0), publish));
    engine.handle(now, Input::Request(Ticket(1), Request::Lookup { rank, lookup }));
    let last = std::iter::from_fn(|| engine.poll_output()).last();
    assert!(matches!(last, Some(Output::Answer(Ticket(1), Err(Failure::TooManyNames)))));
}

#[test]
fn an_abort_gives_srun_its_code() {
    let mut plan = Plan::new(3, 1);
    plan.programs[1].push(Op::Abort(7));
    plan.fence(Fence::over(0..3));
    let history = run(&plan);
    assert_lines(&history, &[&["rank 1 on n1 aborted with code 7: giving up"]]);
    assert_eq!((history.exit_code, failures(&history)), (Some(7), vec![Failure::Ending; 3]));
}

#[test]
fn a_lookup_waits_for_a_step_that_starts_later() {
    let mut plan = two_steps();
    plan.starts[2..].fill(secs(5));
    plan.programs[1].push(AWAIT_NAME);
    plan.programs[3].push(publish(Persistence::Step));
    plan.fence(Fence::of(Kind::Connect, RankSet::from_iter([Rank(1), Rank(3)])));
    let history = run(&plan);
    assert_eq!((checks::all(&plan, &history), successes(&history)), (Ok(()), 4));
}

#[test]
fn an_abort_ends_another_step_only_while_they_are_connected() {
    for (kinds, killed) in
        [(&[Kind::Connect][..], 2), (&[Kind::Connect, Kind::Disconnect], 1), (&[Kind::Fence], 1)]
    {
        let mut plan = two_steps();
        kinds.iter().for_each(|kind| plan.fence(Fence::of(kind.clone(), 0..4)));
        plan.programs[3].extend([Op::Pause(secs(1)), Op::Abort(3)]);
        plan.programs[1].push(Op::Pause(secs(100)));
        assert_eq!(run(&plan).kills.len(), killed, "{kinds:?}");
    }
}

#[test]
fn a_step_that_ends_fails_those_who_wait_for_it() {
    let mut plan = two_steps();
    plan.programs[3].push(Op::Pause(ms(100)));
    plan.programs[..2].iter_mut().for_each(|program| program.push(Op::Fence(Fence::over(0..4))));
    let history = run(&plan);
    assert_lines(&history, &[&["step 1 has ended"]]);
    assert_eq!(failures(&history), vec![Failure::StepGone(StepId(1)); 2]);
}

#[test]
fn a_spawned_step_connects_to_its_parent() {
    for seed in 0..50 {
        let mut plan = Plan { seed, ..two_steps() };
        plan.programs[1].push(Op::Spawn(StepId(1)));
        [Kind::Connect, Kind::Disconnect].into_iter().for_each(|kind| plan.fence(Fence::of(kind, 1..4)));
        let history = run(&plan);
        assert_eq!((checks::all(&plan, &history), successes(&history)), (Ok(()), 7), "seed {seed}");
    }
}

#[test]
fn a_childs_abort_ends_its_parent() {
    let mut plan = two_steps();
    plan.programs[1].extend([Op::Spawn(StepId(1)), Op::Pause(secs(100))]);
    plan.programs[3].extend([Op::Pause(secs(1)), Op::Abort(3)]);
    assert!(run(&plan).kills[&StepId(0)] < secs(4));
}

#[test]
fn a_spawn_that_fails_says_why() {
    let mut plan = Plan::new(2, 1);
    plan.programs[1].push(Op::Spawn(StepId(1)));
    let history = run(&plan);
    assert_lines(&history, &[&["rank 1 on n1 cannot spawn: there is no room"]]);
    assert_eq!(failures(&history), [Failure::SpawnFailed]);
}

#[test]
fn a_child_that_slurm_no_longer_lists_has_time_to_say_how_it_ended() {
    for (farewell, ends_parent) in [(Some(true), false), (Some(false), true), (None, true)] {
        let mut plan = Plan::new(2, 1);
        plan.step_of[1] = StepId(1);
        let (mut engine, start) = (first_engine(&plan), Instant::now());
        let (head, descriptor) = (plan.peer(NodeId(1)), Arc::new(descriptor(&plan, StepId(1))));
        let child = Spawned { step: descriptor.id, namespace: descriptor.namespace.clone() };
        engine.handle(start, Input::Request(Ticket(0), Request::Adopt(child)));
        engine.handle(start, Input::IntroductionsSent(Vec::new()));
        if let Some(clean) = farewell {
            engine.handle(start, Input::Introduced(Introduction { job: 1, head, descriptor }));
            engine.handle(start, Input::Message(head, Message::HeadMessage(HeadMessage::StepExit { clean })));
        }
        engine.handle(start + secs(60), Input::Tick);
        let outputs: Vec<_> = std::iter::from_fn(|| engine.poll_output()).collect();
        assert!(outputs.iter().any(|output| matches!(output, Output::Answer(_, Ok(_)))), "{outputs:?}");
        assert_eq!(
            outputs.iter().any(|output| matches!(output, Output::End { .. })),
            ends_parent,
            "{farewell:?}"
        );
    }
}

#[test]
fn a_child_whose_parent_died_during_the_spawn_ends() {
    let (mut engine, start) = (first_engine(&Plan::new(1, 1)), Instant::now());
    for input in
        [Input::SpawnedBy { parent: StepId(9), it_waits: true }, Input::IntroductionsSent(Vec::new())]
    {
        engine.handle(start, input);
    }
    engine.handle(start + secs(6), Input::Tick);
    let last = std::iter::from_fn(|| engine.poll_output()).last();
    assert!(
        matches!(&last, Some(Output::End { report, .. }) if report.text.starts_with("step 9")),
        "{last:?}"
    );
}

#[test]
fn a_step_that_ends_without_reading_an_introduction_holds_up_no_lookup() {
    let (mut engine, start) = (first_engine(&Plan::new(1, 1)), Instant::now());
    let lookup = Lookup { keys: vec!["k".into()], range: Range::Job, wait_for: 0, timeout: None };
    engine.handle(start, Input::Request(Ticket(0), Request::Lookup { rank: Rank(0), lookup }));
    engine.handle(start, Input::IntroductionsSent(vec![StepId(1)]));
    engine.handle(start + secs(1), Input::Tick);
    engine.handle(start + secs(1), Input::IntroductionsSent(Vec::new()));
    let outputs: Vec<_> = std::iter::from_fn(|| engine.poll_output()).collect();
    let is_prompt = matches!(
        outputs[..],
        [Output::Introduce { .. }, Output::Introduce { .. }, Output::Answer(_, Err(Failure::NotFound))]
    );
    assert!(is_prompt, "{outputs:?}");
}

#[test]
fn an_event_reaches_a_later_step_that_only_listens() {
    let mut plan = two_steps();
    plan.starts[2..].fill(secs(5));
    let notify = Op::Notify { whole_job: true };
    plan.programs[1].extend([notify.clone(), Op::Pause(secs(10)), notify]);
    plan.programs[3].push(Op::Pause(secs(20)));
    assert!(run(&plan).events.contains(&(NodeId(3), 1)));
}

#[test]
fn a_step_whose_head_is_lost_is_turned_away_and_not_left_waiting() {
    let mut plan = Plan::new(3, 1);
    plan.step_of[1..].fill(StepId(1));
    plan.set_for_job("SLURM_PMIX_RECOVER", 1);
    let (head, heir, descriptor) =
        (plan.peer(NodeId(1)), plan.peer(NodeId(2)), Arc::new(descriptor(&plan, StepId(1))));
    let news = [
        Input::Message(heir, Message::Broadcast(Broadcast::NodeLost { peer: head, had_finished: false })),
        Input::Introduced(Introduction { job: 1, head: heir, descriptor: descriptor.clone() }),
    ];
    for news in news {
        let (mut engine, start) = (first_engine(&plan), Instant::now());
        let met = Input::Introduced(Introduction { job: 1, head, descriptor: descriptor.clone() });
        for input in [met, news, Input::Tick, Input::Message(heir, Message::Ping)] {
            engine.handle(start, input);
        }
        let last = std::iter::from_fn(|| engine.poll_output()).last();
        let farewell = Message::HeadMessage(HeadMessage::StepExit { clean: false });
        assert!(
            matches!(&last, Some(Output::Send(to, message)) if (*to, message) == (heir, &farewell)),
            "{last:?}"
        );
    }
}
