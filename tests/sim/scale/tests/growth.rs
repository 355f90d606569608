//! How a fence grows with the machine, by counts alone.

use fenceline::step::Algorithm;
use fenceline_scale::{Costs, Machine, fence};

const SMALL: usize = 16;

#[test]
fn steps_and_links_grow_with_the_logarithm_of_the_nodes() {
    for nodes in [64, 500, 4096] {
        for (size, algorithm) in [(0, None), (SMALL, None), (SMALL, Some(Algorithm::Bruck))] {
            let mut machine = Machine::new(nodes);
            machine.settings.algorithm = algorithm;
            let figures = fence(&machine, &Costs::ETHERNET, size);
            let doublings = nodes.next_power_of_two().ilog2();
            let case = format!("{nodes} nodes, {size} bytes, {algorithm:?}: {figures:?}");
            assert!((2..=3 * doublings).contains(&figures.steps), "{case}");
            assert!(figures.most_links <= machine.settings.tree_width + 1 + 2 * doublings as usize, "{case}");
        }
    }
}

/// It also shows that the count of steps can tell a long schedule from a short one.
#[test]
fn a_ring_takes_a_step_for_each_node() {
    let mut machine = Machine::new(100);
    machine.settings.algorithm = Some(Algorithm::Ring);
    assert!(fence(&machine, &Costs::ETHERNET, SMALL).steps >= 99);
}

#[test]
fn with_the_hierarchy_the_result_enters_each_switch_about_once() {
    let (nodes, switches, size) = (480, 15, 1024);
    let mut machine = Machine { switches, ..Machine::new(nodes) };
    let with = fence(&machine, &Costs::ETHERNET, size).crossing_bytes;
    machine.settings.hierarchy = false;
    let without = fence(&machine, &Costs::ETHERNET, size).crossing_bytes;
    assert!(with < 2 * u64::from(switches * nodes) * size as u64, "{with} bytes crossed");
    assert!(with < without, "{with} bytes crossed with the hierarchy, and {without} without");
}

#[test]
fn brucks_chunks_stay_in_one_or_two_runs() {
    let (nodes, size) = (3000, 64);
    let mut machine = Machine::new(nodes);
    machine.settings.algorithm = Some(Algorithm::Bruck);
    let figures = fence(&machine, &Costs::ETHERNET, size);
    assert!(figures.most_spans <= 2, "{figures:?}");
}

#[test]
fn the_tree_of_switches_pipelines_its_data() {
    let (nodes, size, costs) = (1024, 1024, Costs::ETHERNET);
    let figures = fence(&Machine { switches: 33, ..Machine::new(nodes) }, &costs, size);
    let one_copy = f64::from(nodes) * size as f64 * costs.wire_byte;
    // A leader sends four copies. Level by level it would take thirty.
    assert!(figures.time.as_secs_f64() < 12.0 * one_copy, "{figures:?}");
}
