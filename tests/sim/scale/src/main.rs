//! Prints simulated figures.

use fenceline::step::Algorithm;
use fenceline_scale::{Comparison, Costs, Figures, LINK_SPEEDS, Machine, NODES_ON_A_SWITCH, fence};
use peak_alloc::PeakAlloc;
use std::{env, error::Error, process::ExitCode, str::FromStr};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const USAGE: &str =
    "usage: fenceline-scale table [NODES...] | choice [NODES...] | predict NODES BYTES FLOOR_MS";
const NODE_COUNTS: [u32; 4] = [1024, 4096, 10_240, 16_384];
const CHOICE_NODE_COUNTS: [u32; 9] = [4, 16, 64, 128, 256, 512, 1024, 4096, 16_384];
/// The ranks on a node, and the bytes of each. The engine gets a node's data as one block.
const CHOICE_SIZES: [(usize, usize); 9] =
    [(1, 0), (1, 8), (1, 64), (1, 256), (1, 1024), (128, 64), (128, 256), (128, 1024), (128, 8192)];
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
        ["choice"] => choice(&CHOICE_NODE_COUNTS),
        ["choice", counts @ ..] => choice(&counts.iter().map(node_count).collect::<Outcome<Vec<_>>>()?),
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
         end of a message. Work is this machine's real time. Memory is the peak of the whole heap, which has no \
         servers, divided by the nodes. Rows whose results would take more than {} GiB in all are left out.\n",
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
    let with_data = [8, 64, 1024].into_iter().flat_map(|size| [(size, false), (size, true)]);
    for (size, hierarchy) in [(0, false)].into_iter().chain(with_data) {
        for &nodes in node_counts.iter().filter(|&&nodes| fits(nodes, size)) {
            let mut machine = Machine::with_switches(nodes);
            machine.settings.hierarchy = hierarchy;
            println!(
                "| {size} | {} | {nodes} | {} |",
                if hierarchy { "yes" } else { "no" },
                row(&machine, size)
            );
        }
    }
}

fn fits(nodes: u32, size: usize) -> bool {
    u64::from(nodes).pow(2) * size as u64 <= LARGEST_RESULTS
}

fn choice(node_counts: &[u32]) {
    println!(
        "Simulated times in ms, of the automatic choice and of each algorithm forced. The ring is not run where its \
         steps alone would take longer than another algorithm. Switches are never congested, so with them the last \
         two columns show what the automatic choice gains by leaving out Bruck's exchange.\n\n\
         | Nodes | Ranks × bytes a node | Gbit/s | Switches | Automatic | Tree | Tree of switches | Ring | Bruck \
         | Automatic / best | Automatic / best but Bruck | Bytes between switches, Bruck / automatic |\n|{}",
        "---|".repeat(12)
    );
    for &nodes in node_counts {
        for (ranks, bytes) in CHOICE_SIZES.into_iter().filter(|(ranks, bytes)| fits(nodes, ranks * bytes)) {
            for mut machine in [Machine::new(nodes), Machine::with_switches(nodes)] {
                for speed in LINK_SPEEDS {
                    machine.settings.link_speed = speed;
                    let cells = choice_row(&machine, ranks * bytes);
                    println!("| {nodes} | {ranks} × {bytes} | {speed} | {} | {cells} |", machine.switches);
                }
            }
        }
    }
}

fn choice_row(machine: &Machine, size: usize) -> String {
    let comparison = Comparison::new(machine, size);
    let time = |figures: &Figures| format!("{:.3}", figures.time.as_secs_f64() * 1e3);
    let forced = [Algorithm::Tree, Algorithm::SwitchTree, Algorithm::Ring, Algorithm::Bruck]
        .map(|algorithm| comparison.forced(algorithm).map(time).unwrap_or_default());
    let with_switches = match comparison.forced(Algorithm::Bruck) {
        Some(bruck) if machine.switches > 1 => {
            let crossing = bruck.crossing_bytes as f64 / comparison.automatic.crossing_bytes as f64;
            format!("{:.2} | {crossing:.1}", comparison.ratio_without_bruck())
        }
        _ => " | ".into(),
    };
    format!(
        "{} | {} | {:.2} | {with_switches}",
        time(&comparison.automatic),
        forced.join(" | "),
        comparison.ratio()
    )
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
