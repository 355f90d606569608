//! The automatic choice of an algorithm, in simulated time.

use fenceline::step::Algorithm;
use fenceline_scale::{Comparison, LINK_SPEEDS, Machine};

const MOST_OVER_BEST: f64 = 1.3;
/// Of all nodes together. It bounds the test's time.
const LARGEST_RESULTS: usize = 64 << 20;

fn over_the_grid(machine: fn(u32) -> Machine, check: impl Fn(&Comparison) -> bool) {
    for nodes in [4, 16, 64, 256, 1024] {
        let sizes = [0, 8, 64, 256, 1024, 128 * 64, 128 * 256, 128 * 1024];
        for size in sizes.into_iter().filter(|size| nodes * nodes * size <= LARGEST_RESULTS) {
            for speed in LINK_SPEEDS {
                let mut machine = machine(nodes as u32);
                machine.settings.link_speed = speed;
                let comparison = Comparison::new(&machine, size);
                assert!(check(&comparison), "{nodes} nodes, {size} bytes, {speed} Gbit/s: {comparison:#?}");
            }
        }
    }
}

#[test]
fn the_choice_is_close_to_the_best() {
    over_the_grid(Machine::new, |comparison| comparison.ratio() <= MOST_OVER_BEST);
}

/// Simulated switches are never congested, so Bruck's exchange pays nothing for the bytes that it sends
/// between them. No schedule that enters each switch once can match its time here.
#[test]
fn with_switches_the_choice_is_close_to_the_best_that_enters_each_once() {
    over_the_grid(Machine::with_switches, |comparison| {
        let bruck = comparison.forced(Algorithm::Bruck).unwrap();
        let spares_the_switches = comparison.automatic.crossing_bytes < bruck.crossing_bytes;
        comparison.ratio_without_bruck() <= MOST_OVER_BEST
            && (comparison.ratio() <= MOST_OVER_BEST || spares_the_switches)
    });
}
