//! Alone in its process, since it watches the whole heap.

use fenceline::step::Algorithm;
use fenceline_scale::{Costs, Machine, fence};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

#[test]
fn ten_times_the_nodes_cost_each_at_most_ten_times_the_messages_bytes_and_memory() {
    for algorithm in [Algorithm::Tree, Algorithm::Bruck] {
        let of_one_node = |nodes: u32| {
            let mut machine = Machine::new(nodes);
            machine.settings.algorithm = Some(algorithm);
            HEAP.reset_peak_usage();
            let figures = fence(&machine, &Costs::ETHERNET, 96);
            [figures.messages, figures.bytes, HEAP.peak_usage() as u64].map(|total| total / u64::from(nodes))
        };
        let (few, many) = (of_one_node(256), of_one_node(2560));
        // The list of offsets grows a little faster, as its numbers get longer.
        let is_linear = few.iter().zip(many).all(|(few, many)| many as f64 <= 10.2 * *few as f64);
        assert!(is_linear, "{algorithm}: {few:?} {many:?}");
    }
}
