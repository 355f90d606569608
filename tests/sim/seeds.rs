//! Random plans, each held to every check.

use crate::simulator::{self, Plan};
use crate::{checks, generate};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, ops::Range, panic, thread};

const SEEDS: Range<u64> = 0..5000;
const LISTED_FAILURES: usize = 10;

/// `SEEDS` in the environment is one seed, or a range such as `0..1000000`.
pub fn chosen_seeds() -> Range<u64> {
    let Ok(text) = env::var("SEEDS") else { return SEEDS };
    let number = |part: &str| part.parse().unwrap_or_else(|_| panic!("SEEDS={text}: it takes N or FROM..TO"));
    let seeds = match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "SEEDS={text} holds no seed");
    seeds
}

fn judge(plan: &Plan) -> Result<(), String> {
    panic::catch_unwind(|| checks::all(plan, &simulator::run(plan))).unwrap_or(Err("a panic".into()))
}

#[test]
fn random_steps_pass_every_check() {
    let seeds = chosen_seeds();
    if seeds.end - seeds.start == 1 {
        let plan = generate::plan(seeds.start);
        println!("{}", simulator::transcript(&plan));
    }
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let wanted =
        env::var("FAILURES").map_or(LISTED_FAILURES, |text| text.parse().expect("FAILURES is a number"));
    let found = &AtomicUsize::new(0);
    let failure = |seed| {
        judge(&generate::plan(seed))
            .err()
            .map(|complaint| (seed, complaint))
            .inspect(|_| _ = found.fetch_add(1, Relaxed))
    };
    let mut failures: Vec<_> = thread::scope(|scope| {
        let share = |first| {
            let seeds =
                seeds.clone().skip(first).step_by(threads).take_while(move |_| found.load(Relaxed) < wanted);
            scope.spawn(move || seeds.filter_map(failure).collect::<Vec<_>>())
        };
        let workers: Vec<_> = (0..threads).map(share).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    failures.sort();
    let lines: Vec<_> =
        failures.iter().map(|(seed, complaint)| format!("seed {seed}: {complaint}")).collect();
    if let Some((seed, _)) = failures.first() {
        panic!("{}\nRepeat with: SEEDS={seed} cargo test --test sim random_steps", lines.join("\n"));
    }
}

#[test]
fn an_outdated_stall_report_does_not_show_a_node_waiting_for_itself() {
    assert_eq!(judge(&generate::plan(197180)), Ok(()));
}

#[test]
fn a_rank_whose_call_failed_with_another_steps_end_is_not_blamed_for_leaving() {
    assert_eq!(judge(&generate::plan(240399)), Ok(()));
}

#[test]
fn a_node_behind_a_frozen_one_learns_of_a_death_from_the_node_that_owes_it_data() {
    assert_eq!(judge(&generate::plan(945102)), Ok(()));
}

#[test]
fn large_steps_pass_every_check() {
    for (seed, nodes) in (0..).zip([100, 127, 128, 129, 257, 1000]) {
        let verdict = judge(&generate::plan_with_nodes(seed, nodes));
        assert_eq!(verdict, Ok(()), "seed {seed} with {nodes} nodes");
    }
}

#[test]
fn garbled_messages_cause_no_panic_and_no_second_answer() {
    for seed in chosen_seeds().take(if env::var("SEEDS").is_ok() { usize::MAX } else { 600 }) {
        let mut plan = generate::plan(seed);
        plan.weather.garbles = [0.02, 0.1, 0.3][seed as usize % 3];
        plan.weather.resets = 0.0;
        // A garbled message may rightly leave a rank waiting, so the job bounds every wait.
        plan.set_for_job("SLURM_PMIX_TIMEOUT", 20);
        let history = panic::catch_unwind(|| simulator::run(&plan));
        let history = history.unwrap_or_else(|_| panic!("seed {seed}: a panic"));
        assert!(!history.stormed, "seed {seed}: messages multiplied without end");
        assert!(history.calls.iter().all(|call| call.answers.len() <= 1), "seed {seed}: answered twice");
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..100 {
        let transcript = || simulator::transcript(&generate::plan(seed));
        assert!(transcript() == transcript(), "seed {seed} does not repeat");
    }
}

#[test]
fn a_step_that_is_over_does_not_call_another_silent() {
    assert_eq!(judge(&generate::plan(418803)), Ok(()));
}
