//! The automatic choice of an algorithm, against each one forced.

use crate::{Costs, Figures, Machine, fence};
use fenceline::collective::schedule;
use fenceline::step::Algorithm::{self, Bruck, Ring, SwitchTree, Tree};

/// In Gbit/s.
pub const LINK_SPEEDS: [f64; 3] = [1.0, 10.0, 100.0];

#[derive(Debug)]
pub struct Comparison {
    pub automatic: Figures,
    /// The ring is left out where it cannot be the best, since its messages grow with the square of the nodes.
    forced: Vec<(Algorithm, Figures)>,
}

impl Comparison {
    /// The simulated links have the speed that the machine's settings state.
    pub fn new(machine: &Machine, size: usize) -> Self {
        let costs = Costs { wire_byte: 8e-9 / machine.settings.link_speed, ..Costs::ETHERNET };
        let run = |algorithm| {
            let mut machine = machine.clone();
            machine.settings.algorithm = algorithm;
            fence(&machine, &costs, size)
        };
        let forced = [Tree, SwitchTree, Bruck].map(|algorithm| (algorithm, run(Some(algorithm))));
        let mut comparison = Self { automatic: run(None), forced: forced.into() };
        let chunk = size.min(schedule::chunk_bytes(Ring, 0));
        let ring_step = costs.latency + 2.0 * costs.message + chunk as f64 * costs.wire_byte;
        let ring_at_least = f64::from(machine.nodes - 1) * ring_step;
        if ring_at_least < comparison.best(|algorithm| machine.switches == 1 || algorithm != Bruck) {
            comparison.forced.push((Ring, run(Some(Ring))));
        }
        comparison
    }

    pub fn forced(&self, algorithm: Algorithm) -> Option<&Figures> {
        self.forced.iter().find(|run| run.0 == algorithm).map(|run| &run.1)
    }

    /// The automatic choice's time over the best forced one's.
    pub fn ratio(&self) -> f64 {
        self.automatic.time.as_secs_f64() / self.best(|_| true)
    }

    /// The same, among the algorithms that bring the result into each switch once.
    pub fn ratio_without_bruck(&self) -> f64 {
        self.automatic.time.as_secs_f64() / self.best(|algorithm| algorithm != Bruck)
    }

    fn best(&self, counts: impl Fn(Algorithm) -> bool) -> f64 {
        let times = self.forced.iter().filter(|run| counts(run.0)).map(|run| run.1.time.as_secs_f64());
        times.fold(f64::INFINITY, f64::min)
    }
}
