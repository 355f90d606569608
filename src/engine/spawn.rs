//! Spawning, as the parent's and the child's nodes see it. The launcher starts the step.

use super::{Engine, Output, Reply, Request, Ticket};
use crate::step::{Exit, Failure, Proc, Rank, StepId, limits};
use crate::wire::{self, Program, Report, Routed, SpawnPlan, Spawned};

pub(super) enum Origin {
    Launched,
    Spawned,
    /// Spawned by a rank that waits for all its children to connect.
    Awaited,
}

impl Origin {
    pub fn is_awaited(&self) -> bool {
        matches!(self, Self::Awaited)
    }

    /// Whether a task that ends so, without ever using PMIx, has let its parent down.
    pub fn fails_parent(&self, exit: Exit) -> bool {
        match self {
            Self::Launched => false,
            Self::Spawned => exit.code() != 0,
            Self::Awaited => true,
        }
    }
}

impl Engine {
    pub(super) fn spawn(&mut self, ticket: Ticket, rank: Rank, programs: Vec<Program>, oversubscribe: bool) {
        if !self.settings.spawn {
            return self.spawned(ticket, rank, Err("the site has turned spawning off (PMIxSpawn=no)".into()));
        }
        let parent = (self.world.own().namespace.clone(), rank.0);
        let plan = SpawnPlan { parent_step: self.me.step, parent, programs, oversubscribe };
        if wire::encode(&plan).len() > limits::SPAWN_BYTES {
            let cause =
                format!("its arguments and environment are past the limit of {} bytes", limits::SPAWN_BYTES);
            return self.spawned(ticket, rank, Err(cause));
        }
        self.outputs.push_back(Output::Spawn { ticket, rank, plan });
    }

    pub(super) fn spawned(&mut self, ticket: Ticket, rank: Rank, result: Result<Spawned, String>) {
        match result {
            // The parent may ask about its children at once, so their step must be known first.
            Ok(child) => self.serve(ticket, Request::Adopt(child)),
            Err(cause) => {
                let who = self.world.proc(Proc { step: self.me.step, rank });
                self.say(Report::once(format!("{who} cannot spawn: {cause}")));
                self.answer(ticket, Err(Failure::SpawnFailed));
            }
        }
    }

    pub(super) fn adopt(&mut self, ticket: Ticket, child: Spawned) {
        self.tell_head(Routed::Connection { step: child.step, connected: true });
        self.answer(ticket, Ok(Reply::Spawned(child.namespace)));
    }

    /// A child meets its parent at once, so that each hears if the other fails.
    pub(super) fn spawned_by(&mut self, parent: StepId) {
        self.origin = Origin::Spawned;
        if self.routes.head() == self.me {
            self.bond(parent, true);
            self.look_for_steps();
        }
    }
}
