//! Prints simulated figures.

use fenceline::step::Algorithm;
use fenceline_scale::{Costs, Machine, fence};
use peak_alloc::PeakAlloc;
use std::{env, error::Error, process::ExitCode, str::FromStr};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const USAGE: &str = "usage: fenceline-scale table [NODES...] | predict NODES BYTES FLOOR_MS";
const NODE_COUNTS: [u32; 4] = [1024, 4096, 10_240, 16_384];
const NODES_ON_A_SWITCH: u32 = 32;
/// A row is left out if all the nodes' results together would be larger than this.
const LARGEST_RESULTS: u64 = 2 << 30;

type Outcome<T> = Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let words: Vec<_> = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    match run(&words.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run(words: &[&str]) -> Outcome<()> {
    let node_count = |word: &&str| number(word, 2, 65_536);
    match words {
        ["table"] => table(&NODE_COUNTS),
        ["table", counts @ ..] => table(&counts.iter().map(node_count).collect::<Outcome<Vec<_>>>()?),
        ["predict", nodes, size, floor] => {
            let (nodes, size) = (node_count(nodes)?, number(size, 0, 1 << 20)?);
            let costs = Costs::on_this_machine(nodes, number(floor, 0.0, 1e6)? / 1e3)?;
            println!("{:.3}", fence(&Machine::new(nodes), &costs, size).time.as_secs_f64() * 1e3);
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

fn number<T: FromStr + PartialOrd + std::fmt::Display>(word: &str, least: T, most: T) -> Outcome<T> {
    let value = word.parse().ok().filter(|value| least <= *value && *value <= most);
    Ok(value.ok_or_else(|| format!("{word:?} is not a number from {least} to {most}"))?)
}

fn table(node_counts: &[u32]) {
    let costs = Costs::ETHERNET;
    println!(
        "Simulated: the real engine, without libpmix, on assumed links of {:.0} Gbit/s and {:.0} µs \
         ({:.0} µs between switches of about {NODES_ON_A_SWITCH} interleaved nodes), with {:.0} µs of CPU at each \
         end of a message. Work is this machine's real time. Memory is the peak of the whole heap, results \
         included, divided by the nodes. Rows whose results would take more than {} GiB in all are left out.\n",
        8e-9 / costs.wire_byte,
        costs.latency * 1e6,
        costs.far_latency * 1e6,
        costs.message * 1e6,
        LARGEST_RESULTS >> 30,
    );
    println!(
        "| Bytes a node | Hierarchy | Nodes | Simulated fence, ms | Steps | Most links \
         | Messages a node, mean / most | KiB sent a node, mean / most | Work a node, µs \
         | Memory a node, KiB: description + the rest | Between switches: messages / MiB |\n|{}",
        "---|".repeat(11)
    );
    let with_data = [8, 64, 1024].into_iter().flat_map(|size| [(size, false, None), (size, true, None)]);
    // At this size the automatic choice is the tree, so this shows what the other choice would give.
    let forced = (64, false, Some(Algorithm::Bruck));
    for (size, hierarchy, algorithm) in [(0, false, None)].into_iter().chain(with_data).chain([forced]) {
        let fits = |nodes: &&u32| u64::from(**nodes).pow(2) * size as u64 <= LARGEST_RESULTS;
        for &nodes in node_counts.iter().filter(fits) {
            let mut machine =
                Machine { switches: nodes.div_ceil(NODES_ON_A_SWITCH) | 1, ..Machine::new(nodes) };
            machine.settings.hierarchy = hierarchy;
            machine.settings.algorithm = algorithm;
            println!(
                "| {size}{} | {} | {nodes} | {} |",
                algorithm.map(|algorithm| format!(", forced {algorithm}")).unwrap_or_default(),
                if hierarchy { "yes" } else { "no" },
                row(&machine, size)
            );
        }
    }
}

fn row(machine: &Machine, size: usize) -> String {
    let before = HEAP.current_usage();
    let maker = machine.engine_maker();
    let description = HEAP.current_usage() - before;
    drop(maker);
    HEAP.reset_peak_usage();
    let figures = fence(machine, &Costs::ETHERNET, size);
    let nodes = f64::from(machine.nodes);
    let engines = HEAP.peak_usage() - before - description;
    let kib = |bytes: f64| bytes / 1024.0;
    format!(
        "{:.2} | {} | {} | {:.1} / {} | {:.1} / {:.1} | {:.0} | {:.0} + {:.1} | {} / {:.1}",
        figures.time.as_secs_f64() * 1e3,
        figures.steps,
        figures.most_links,
        figures.messages as f64 / nodes,
        figures.most_messages,
        kib(figures.bytes as f64 / nodes),
        kib(figures.most_bytes as f64),
        figures.work.as_secs_f64() * 1e6 / nodes,
        kib(description as f64),
        kib(engines as f64 / nodes),
        figures.crossing_messages,
        kib(kib(figures.crossing_bytes as f64)),
    )
}
