//! The nodes of a step, with one rank each.

use fenceline::collective::Shape;
use fenceline::engine::{Config, Engine};
use fenceline::step::{App, Layout, NodeId, Secret, Settings, StepDescriptor, StepId};
use std::{sync::Arc, time::Instant};

pub(crate) const STEP: StepId = StepId(0);
pub const NODES_ON_A_SWITCH: u32 = 32;

#[derive(Clone, Debug)]
pub struct Machine {
    pub nodes: u32,
    /// Node `i` is on switch `i % switches`. Keep the count odd: with a power of two,
    /// Bruck's long steps would stay inside a switch by luck.
    pub switches: u32,
    pub settings: Settings,
}

impl Machine {
    pub fn new(nodes: u32) -> Self {
        Self { nodes, switches: 1, settings: fenceline::step::settings::resolve(&[], &[]).settings }
    }

    /// A small machine gets three switches, so that it has a hierarchy too.
    pub fn with_switches(nodes: u32) -> Self {
        Self { switches: nodes.div_ceil(NODES_ON_A_SWITCH).max(3) | 1, ..Self::new(nodes) }
    }

    pub(crate) fn crosses(&self, from: NodeId, to: NodeId) -> bool {
        from.0 % self.switches != to.0 % self.switches
    }

    /// Makes engines that share one description of the step, of which each real node has a copy.
    pub fn engine_maker(&self) -> impl Fn(NodeId, Instant) -> Engine + use<> {
        let names: Vec<_> = (0..self.nodes).map(|node| format!("n{node}")).collect();
        let on_switch = |switch| names.iter().skip(switch).step_by(self.switches as usize).cloned().collect();
        let switches: Vec<Vec<String>> = (0..self.switches as usize).map(on_switch).collect();
        let app = App { ranks: (0..self.nodes).into(), command: None };
        let layout = Layout::new(names, (0..self.nodes).map(NodeId).collect(), vec![app]);
        let layout = layout.expect("the step has a size that Fenceline takes");
        let shape = Arc::new(Shape::new(&self.settings, &layout, &switches));
        let descriptor = Arc::new(StepDescriptor {
            id: STEP,
            namespace: "scale".into(),
            layout,
            secret: Secret([0; 32]),
            port: 0,
        });
        let (members, settings) = (Config::members(&descriptor, &shape), Arc::new(self.settings.clone()));
        move |node, now| {
            let (descriptor, settings, shape, members) =
                (descriptor.clone(), settings.clone(), shape.clone(), members.clone());
            Engine::new(
                Config { descriptor, node, settings, shape, members, fence_errors_reach_all: true },
                now,
            )
        }
    }
}
