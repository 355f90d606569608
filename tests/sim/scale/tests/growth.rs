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

#[test]
fn the_choice_changes_at_its_thresholds() {
    use Algorithm::{Bruck, Ring, Tree};
    let shape = |nodes, size, algorithm| {
        let mut machine = Machine::new(nodes);
        machine.settings.algorithm = algorithm;
        let figures = fence(&machine, &Costs::ETHERNET, size);
        (figures.steps, figures.most_links)
    };
    let cases =
        [(64, 20, Tree), (64, 21, Bruck), (256, 2, Tree), (257, 2, Bruck), (64, 255, Bruck), (64, 256, Ring)];
    for (nodes, kib, expected) in cases {
        let is_chosen = |&forced: &_| shape(nodes, kib << 10, Some(forced)) == shape(nodes, kib << 10, None);
        let chosen: Vec<_> = [Tree, Bruck, Ring].into_iter().filter(is_chosen).collect();
        assert_eq!(chosen, [expected], "{nodes} nodes with {kib} KiB");
    }
}
