//! A context for testing one part alone: a step of seven nodes with two ranks each, in a binary tree.
//!
//! The children of n0 are n1 and n4. Those of n1 are n2 and n3, and those of n4 are n5 and n6.

use super::{context::Context, event::Event, io::Config, io::Output};
use crate::collective::Shape;
use crate::step::{
    App, Kind, Layout, NodeId, Peer, Proc, Rank, Secret, Signature, StepDescriptor, StepId, settings,
};
use crate::wire::Message;
use std::{mem, sync::Arc, time::Duration, time::Instant};

pub const OTHER_HEAD: Peer = Peer { step: StepId(1), node: NodeId(0) };

pub fn peer(node: u32) -> Peer {
    Peer { step: StepId(0), node: NodeId(node) }
}

pub fn proc(rank: u32) -> Proc {
    Proc { step: StepId(0), rank: Rank(rank) }
}

pub fn descriptor(id: StepId) -> Arc<StepDescriptor> {
    let names = (0..7).map(|node| format!("n{node}")).collect();
    let apps = vec![App { ranks: (0..14).into(), command: None }];
    let layout = Layout::new(names, (0..14).map(|rank| NodeId(rank / 2)).collect(), apps).unwrap();
    Arc::new(StepDescriptor { id, namespace: format!("step.{id}"), layout, secret: Secret([0; 32]), port: 0 })
}

/// `conf` holds keys of `mpi.conf`.
pub fn context(node: u32, conf: &[(&str, &str)]) -> Context {
    let conf = [("PMIxTreeWidth", "2")].iter().chain(conf).map(|&(key, value)| (key.into(), value.into()));
    let settings = Arc::new(settings::resolve(&Vec::from_iter(conf), &[]).settings);
    let descriptor = descriptor(StepId(0));
    let shape = Arc::new(Shape::new(&settings, &descriptor.layout, &[]));
    let members = Config::members(&descriptor, &shape);
    let config =
        Config { descriptor, node: NodeId(node), settings, shape, members, fence_errors_reach_all: true };
    Context::new(config, Instant::now())
}

impl Context {
    pub fn fence_of_all(&self) -> Signature {
        Signature { kind: Kind::Fence, set: self.steps.everyone().clone() }
    }

    pub fn pass_seconds(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        mem::take(&mut self.events)
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        mem::take(&mut self.outputs).into()
    }

    /// Each with its receiver's node. Other outputs are dropped.
    pub fn take_sent(&mut self) -> Vec<(u32, Message)> {
        let sent = |output| match output {
            Output::Send(to, message) => Some((to.node.0, message)),
            _ => None,
        };
        self.take_outputs().into_iter().filter_map(sent).collect()
    }
}
