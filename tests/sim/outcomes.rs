//! Records what the ranks and the user see for each seed, so that a refactoring can be shown to change nothing.

use crate::simulator::{self, History};
use crate::{generate, seeds};
use fenceline::engine::Reply;
use sha2::{Digest, Sha256};
use std::{env, fs};

/// Times and the engine's own numbers are left out. Each node's calls are in the order in which it made them.
fn outcome(history: &History) -> String {
    let mut calls: Vec<_> = history.calls.iter().collect();
    calls.sort_by_key(|call| call.node);
    let answers = calls.iter().map(|call| match call.answers.first().map(|answer| &answer.1) {
        Some(Ok(Reply::Collective { data, context_id })) => format!("{} bytes {context_id:?}", data.len()),
        Some(Ok(Reply::Names(names))) => {
            format!("{:?}", Vec::from_iter(names.iter().map(|name| &name.owner)))
        }
        other => format!("{other:?}"),
    });
    let answers = hex::encode(&Sha256::digest(answers.collect::<String>())[..8]);
    let mut losses = history.losses.clone();
    losses.sort();
    let History { exit_code, printed, fates, events, .. } = history;
    format!("{answers}\t{exit_code:?}\t{printed:?}\t{fates:?}\t{losses:?}\t{}", events.len())
}

#[test]
#[ignore = "a tool: it writes one line for each of SEEDS to the file OUTCOMES"]
fn record_outcomes() {
    let file = env::var("OUTCOMES").expect("OUTCOMES names the file to write");
    let line = |seed| format!("{seed}\t{}\n", outcome(&simulator::run(&generate::plan(seed))));
    fs::write(file, seeds::chosen_seeds().map(line).collect::<String>()).unwrap();
}
