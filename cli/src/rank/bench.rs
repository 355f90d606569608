//! `fenceline bench`: times fences over the whole step, and rank 0 prints the figures.

use crate::check::{START_TIME, plugin};
use crate::client::{Client, Fence, Reach, Value, WILDCARD};
use anyhow::{Context, Result, bail, ensure};
use fenceline::step::text::counted;
use fenceline_cli::arguments::Bench;
use fenceline_cli::output::{self, Exit};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};
use std::{collections::BTreeSet, env, fmt};

/// libpmix 4 and 5 leak one copy of each fence's result. The rounds are limited so that this much leaks at most.
const MOST_GROWTH: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Line {
    bytes: u32,
    /// The slowest rank's time in each round, in rising order. Empty if one round would be too large.
    milliseconds: Vec<f64>,
}

#[derive(Serialize)]
struct Report {
    plugin: String,
    ranks: u32,
    fences: Vec<Line>,
}

pub fn run(options: &Bench, json: bool) -> Result<Exit> {
    ensure!(
        env::var_os("PMIX_NAMESPACE").is_some(),
        "no PMIx plugin serves this process; run srun --mpi=pmix -N4 fenceline bench"
    );
    let timeout = Duration::from_secs(options.timeout);
    let client = Client::connect(START_TIME.max(timeout))?;
    Ok(measure(&client, options, timeout, json).map_or_else(output::fault, |()| Exit::Success))
}

fn measure(client: &Client, options: &Bench, timeout: Duration, json: bool) -> Result<()> {
    client.within(START_TIME.max(timeout), barrier)?;

    // libpmix resends every key at every fence, so each size carries the smaller ones along.
    let mut fences = Vec::new();
    let mut carried = 0;
    for bytes in options.sizes.iter().copied().collect::<BTreeSet<_>>() {
        carried += u64::from(bytes);
        let reply = carried.saturating_mul(client.size.into());
        let rounds = u64::from(options.rounds).min(MOST_GROWTH / reply.max(1)) as u32;
        let milliseconds = client
            .within(timeout, move |client| time_fences(client, bytes, rounds))
            .with_context(|| format!("rank {}, in the fences of {bytes} bytes", client.rank()))?;
        fences.push(Line { bytes, milliseconds });
    }
    let fences = client.within(timeout, |client| slowest(client, fences))?;
    if client.rank() == 0 {
        output::print(&Report { plugin: plugin(), ranks: client.size, fences }, json)?;
    }
    // A node may stop serving once its ranks are gone.
    client.within(timeout, |client| barrier(client).and_then(|()| client.finalize()))
}

fn barrier(client: &Client) -> Result<()> {
    client.fence(&[WILDCARD], Fence::Barrier)
}

/// The rounds overwrite one key, so that they are all of one size.
fn time_fences(client: &Client, bytes: u32, rounds: u32) -> Result<Vec<f64>> {
    let key = &format!("fenceline.bench.{bytes}");
    let mut times = Vec::new();
    for round in 0..rounds {
        if bytes > 0 {
            client.publish(key, &noise(client.rank(), round, bytes))?;
        }
        barrier(client)?;
        let began = Instant::now();
        client.fence(&[WILDCARD], if bytes > 0 { Fence::Collect } else { Fence::Barrier })?;
        times.push(began.elapsed().as_secs_f64() * 1e3);

        // A client keeps the first value that it reads, so no peer is read twice.
        if bytes > 0 && round + 1 < client.size {
            let peer = (client.rank() + 1 + round) % client.size;
            let found = client.get(peer, key, Reach::ThisNode)?;
            ensure!(found == Value::Bytes(noise(peer, round, bytes)), "rank {peer}'s data is wrong");
        }
        // A peer on this node must not put its next value while this one is still being read.
        barrier(client)?;
    }
    Ok(times)
}

/// Gives rank 0 each round's longest time.
fn slowest(client: &Client, mut lines: Vec<Line>) -> Result<Vec<Line>> {
    const KEY: &str = "fenceline.bench.times";
    client.publish(KEY, &serde_json::to_vec(&lines)?)?;
    client.fence(&[WILDCARD], Fence::Collect)?;
    for rank in (1..client.size).filter(|_| client.rank() == 0) {
        let Value::Bytes(theirs) = client.get(rank, KEY, Reach::AnyNode)? else {
            bail!("rank {rank}'s times have the wrong type");
        };
        let theirs: Vec<Line> =
            serde_json::from_slice(&theirs).with_context(|| format!("rank {rank}'s times are garbled"))?;
        let longest = lines.iter_mut().flat_map(|line| &mut line.milliseconds);
        for (longest, time) in longest.zip(theirs.into_iter().flat_map(|line| line.milliseconds)) {
            *longest = longest.max(time);
        }
    }
    for line in &mut lines {
        line.milliseconds.sort_by(f64::total_cmp);
    }
    Ok(lines)
}

/// Bytes that differ by rank and round, and that do not compress.
fn noise(rank: u32, round: u32, bytes: u32) -> Vec<u8> {
    let mut state = (u64::from(rank) << 32 | u64::from(round)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = |_| {
        state = state.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
        (state >> 56) as u8
    };
    (0..bytes).map(next).collect()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.fences.iter().map(|Line { bytes, milliseconds: times }| {
            let shown = |time: Option<&f64>| time.map_or("-".into(), |time| format!("{time:.3}"));
            let rounds = if times.is_empty() { "too large".into() } else { times.len().to_string() };
            let median = times.get(times.len() / 2);
            [bytes.to_string(), rounds, shown(median), shown(times.first()), shown(times.last())]
        });
        writeln!(f, "Plugin: {}; {}\n", self.plugin, counted(self.ranks as usize, "rank"))?;
        f.write_str(&output::table(["BYTES A RANK", "ROUNDS", "MEDIAN MS", "LEAST MS", "MOST MS"], rows))
    }
}
