//! `fenceline check`: every rank runs every test, and rank 0 gathers the verdicts and prints them.

use crate::checks::{TESTS, Test};
use crate::client::{Client, Fence, Hung, Reach, Value, WILDCARD};
use anyhow::{Context, Result, bail, ensure};
use fenceline::step::{Rank, RankSet, text::counted};
use fenceline_cli::arguments::Check;
use fenceline_cli::output::{self, Exit};
use serde::{Deserialize, Serialize};
use std::{env, fmt, time::Duration};

/// Nodes may start their tasks far apart.
pub const START_TIME: Duration = Duration::from_secs(120);

/// Ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Skipped,
    Ok,
    Failed,
    Hung,
}

#[derive(Clone, Serialize, Deserialize)]
struct Outcome {
    verdict: Verdict,
    detail: String,
}

#[derive(Serialize)]
struct Line {
    test: &'static str,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
struct Report {
    plugin: String,
    ranks: u32,
    tests: Vec<Line>,
}

pub fn run(options: &Check, json: bool) -> Result<Exit> {
    ensure!(
        env::var_os("PMIX_NAMESPACE").is_some(),
        "no PMIx plugin serves this process; run srun --mpi=pmix -N2 -n4 fenceline check"
    );
    let timeout = Duration::from_secs(options.timeout);
    let client = Client::connect(START_TIME.max(timeout))?;
    // This only lines the ranks up. If fences are broken, the tests will say so.
    let _ = client.within(START_TIME.max(timeout), |client| client.fence(&[WILDCARD], Fence::Barrier));

    let tests = TESTS
        .iter()
        .map(|test| Line { test: test.name, outcome: run_test(&client, test, timeout) })
        .collect();
    let report = Report { plugin: plugin(), ranks: client.size, tests };
    let prints = client.rank() == 0;
    if prints {
        output::print(&report, json)?;
    }
    // A node may stop serving once its ranks are gone, so all wait for each other. The table has been
    // printed by now, so errors do not matter.
    let _ = client.within(timeout, |client| client.fence(&client.remaining(), Fence::Collect));
    let _ = client.within(timeout, Client::finalize);
    Ok(Exit::fault_if(prints && report.tests.iter().any(|line| line.outcome.verdict > Verdict::Ok)))
}

pub fn plugin() -> String {
    match (env::var("FENCELINE_VERSION"), env::var("SLURM_MPI_TYPE")) {
        (Ok(version), _) => format!("Fenceline {version}"),
        (_, Ok(name)) => format!("not Fenceline (--mpi={name})"),
        _ => "not Fenceline".into(),
    }
}

fn run_test(client: &Client, test: &'static Test, timeout: Duration) -> Outcome {
    let attempt = move |client: &Client| match test.needs.unmet(client)? {
        Some(needs) => Ok(Outcome { verdict: Verdict::Skipped, detail: format!("needs {needs}") }),
        None => (test.run)(client).map(|()| Outcome { verdict: Verdict::Ok, detail: test.shows.into() }),
    };
    let mine = client.within(timeout, attempt).unwrap_or_else(|error| Outcome::of_error(&error));
    // Other ranks may use up all their time in the test first.
    let shared = mine.clone();
    client.within(timeout * 2, move |client| gather(client, test, shared)).unwrap_or_else(|error| {
        let lost = Outcome::of_error(&error.context("cannot gather the ranks' verdicts"));
        if mine.verdict > Verdict::Ok {
            Outcome { detail: format!("rank 0: {}; {}", mine.detail, lost.detail), ..mine }
        } else {
            lost
        }
    })
}

/// Gives rank 0 the worst outcome, and any other rank its own.
fn gather(client: &Client, test: &Test, mine: Outcome) -> Result<Outcome> {
    let key = format!("fenceline.verdict.{}", test.name);
    client.publish(&key, &serde_json::to_vec(&mine)?)?;
    client.fence(&client.remaining(), Fence::Collect)?;
    if client.rank() != 0 {
        return Ok(mine);
    }
    let outcome_of = |rank| match client.get(rank, &key, Reach::AnyNode)? {
        Value::Bytes(bytes) => {
            serde_json::from_slice(&bytes).with_context(|| format!("rank {rank}'s is garbled"))
        }
        _ => bail!("rank {rank}'s has the wrong type"),
    };
    let all: Vec<Outcome> = (0..client.remaining_count()).map(outcome_of).collect::<Result<_>>()?;
    let verdict = all.iter().map(|outcome| outcome.verdict).max().unwrap_or(mine.verdict);
    let ranks: RankSet =
        (0..client.remaining_count()).map(Rank).filter(|rank| all[rank.index()].verdict == verdict).collect();
    let detail = ranks.first().map_or(&mine.detail, |rank| &all[rank.index()].detail);
    let detail = match ranks.len() {
        _ if verdict <= Verdict::Ok => detail.clone(),
        1 => format!("rank {ranks}: {detail}"),
        _ => format!("ranks {ranks}; the first: {detail}"),
    };
    Ok(Outcome { verdict, detail })
}

impl Outcome {
    fn of_error(error: &anyhow::Error) -> Self {
        let verdict = if error.is::<Hung>() { Verdict::Hung } else { Verdict::Failed };
        Self { verdict, detail: format!("{error:#}") }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.tests.iter().map(|Line { test, outcome }| {
            let verdict = match outcome.verdict {
                Verdict::Skipped => "skipped",
                Verdict::Ok => "ok",
                Verdict::Failed => "FAILED",
                Verdict::Hung => "HUNG",
            };
            [test, verdict, &outcome.detail].map(String::from)
        });
        writeln!(f, "Plugin: {}; {}\n", self.plugin, counted(self.ranks as usize, "rank"))?;
        f.write_str(&output::table(["TEST", "RESULT", "DETAIL"], rows))
    }
}
