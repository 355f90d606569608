//! The loop's business with the launcher, the controller and `fenceline status`. All of it blocks,
//! so it runs on threads of its own and comes back as inputs.

use super::programs::{self, Programs};
use crate::engine::{EndOutcome, Input, Reply, Ticket};
use crate::net::{Herald, Identity, Lane, Mailbox, Slurm, relay};
use crate::step::{Failure, Rank, StepDescriptor, StepId, limits};
use crate::wire::{
    self, Introduction, LauncherReply, LauncherRequest, NodeStatus, Report, SpawnPlan, StatusRequest,
};
use std::{
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

const STATUS_TIME: Duration = Duration::from_secs(5);
const START_RETRIES: [Duration; 4] = [Duration::from_secs(1); 4];
/// An introduction goes to a step's first node, or to the next if that is dead.
const NODES_TRIED: usize = 3;

pub struct Couriers {
    identity: Identity,
    launcher: Option<SocketAddr>,
    slurm: Arc<dyn Slurm>,
    herald: Arc<Mutex<Herald>>,
    reports: Lane,
    controller: Lane,
    spawns: Lane,
    status_replies: Lane,
}

impl Couriers {
    pub fn new(
        identity: Identity,
        launcher: Option<SocketAddr>,
        slurm: Arc<dyn Slurm>,
        mailbox: &Mailbox,
    ) -> Self {
        Self {
            identity,
            launcher,
            slurm,
            herald: Arc::new(Mutex::new(Herald::new(identity, launcher))),
            reports: Lane::new("fenceline-report", 1, mailbox),
            controller: Lane::new("fenceline-slurm", 3, mailbox),
            spawns: Lane::new("fenceline-spawn", 1, mailbox),
            status_replies: Lane::new("fenceline-status", 1, mailbox),
        }
    }

    pub fn wait_until_idle(&self, deadline: Instant) {
        self.reports.wait_until_idle(deadline);
        self.controller.wait_until_idle(deadline);
    }

    /// For when the loop itself has failed. It blocks.
    pub fn end_step_now(&self, text: &str) {
        let request = LauncherRequest::End { report: Report::once(text), code: 1 };
        if self.herald.lock().unwrap_or_else(PoisonError::into_inner).call(&request).is_none() {
            log::error!("{text}");
        }
        self.slurm.kill_step();
    }

    fn with_herald(&mut self, errand: impl FnOnce(&mut Herald, &Mailbox) + Send + 'static) {
        let herald = self.herald.clone();
        self.reports
            .run(move |mailbox| errand(&mut herald.lock().unwrap_or_else(PoisonError::into_inner), mailbox));
    }

    pub fn tell(&mut self, request: LauncherRequest) {
        if self.reports.backlog() < limits::QUEUED_CALLS {
            self.with_herald(move |herald, mailbox| deliver(herald, mailbox, request));
        }
    }

    /// The spawn waits for every node, and many may call at once, so a failed call is made again.
    pub fn report_start(&mut self, namespace: String, nodes: u32) {
        let herald = Herald::new(self.identity, self.launcher);
        let request = LauncherRequest::Started { namespace, node: self.identity.me.node, nodes };
        self.reports.run(move |_| _ = herald.insist(&request, START_RETRIES));
    }

    /// The rank is answered once its text is out, so that an exit cannot overtake it.
    pub fn log(&mut self, ticket: Ticket, reports: Vec<Report>) -> Result<(), Failure> {
        if self.reports.backlog() >= limits::QUEUED_CALLS {
            return Err(Failure::TooManyCalls(self.identity.me));
        }
        self.with_herald(move |herald, mailbox| {
            reports.into_iter().for_each(|report| deliver(herald, mailbox, LauncherRequest::Report(report)));
            mailbox.input(Input::Served(ticket, Ok(Reply::Done)));
        });
        Ok(())
    }

    pub fn report_end(&mut self, report: Report, code: u8, unless_cancelled: bool) {
        let slurm = self.slurm.clone();
        self.with_herald(move |herald, mailbox| {
            let delivery = if unless_cancelled && is_over_promptly(slurm) {
                EndOutcome::Cancelled
            } else {
                log::info!("{}", report.text);
                herald
                    .call(&LauncherRequest::End { report, code })
                    .map_or(EndOutcome::Undelivered, |_| EndOutcome::Printed)
            };
            mailbox.input(Input::EndReported(delivery));
        });
    }

    pub fn kill_step(&mut self) {
        let slurm = self.slurm.clone();
        self.controller.run(move |_| slurm.kill_step());
    }

    pub fn ask_if_over(&mut self) {
        let slurm = self.slurm.clone();
        if self.controller.backlog() == 0 {
            self.controller
                .run(move |mailbox| _ = slurm.step_is_over().then(|| mailbox.input(Input::StepOver)));
        }
    }

    pub fn ask_time_left(&mut self, ticket: Ticket) -> Result<(), Failure> {
        if self.controller.backlog() >= limits::QUEUED_CALLS {
            return Err(Failure::TooManyCalls(self.identity.me));
        }
        let slurm = self.slurm.clone();
        self.controller.run(move |mailbox| {
            mailbox
                .input(Input::Served(ticket, slurm.time_left().map(Reply::TimeLeft).ok_or(Failure::NotFound)))
        });
        Ok(())
    }

    pub fn introduce(&mut self, descriptor: Arc<StepDescriptor>, known: Vec<StepId>) {
        let (slurm, Identity { job, me, .. }) = (self.slurm.clone(), self.identity);
        self.controller.run(move |mailbox| {
            let data = [
                Introduction::PREFIX,
                &wire::VERSION.to_be_bytes(),
                &wire::encode(&Introduction { job, head: me, descriptor }),
            ]
            .concat();
            let mut steps = slurm.running_steps(job, false).unwrap_or_else(|| {
                mailbox.input(Input::Warning(Report::once(
                    "Slurm's controller did not list the job's steps, so other steps are not seen",
                )));
                Vec::new()
            });
            steps.retain(|step| {
                let mut outcomes = step
                    .nodes
                    .iter()
                    .take(NODES_TRIED)
                    .map(|node| slurm.forward(node, &relay::socket_name(job, step.id), &data));
                !known.contains(&step.id) && outcomes.any(|outcome| outcome.is_ok())
            });
            mailbox.input(Input::IntroductionsSent(steps.iter().map(|step| step.id).collect()));
        });
    }

    /// On a line of its own, since it takes long and reports must not wait for it.
    pub fn spawn(&mut self, ticket: Ticket, rank: Rank, plan: SpawnPlan) -> Result<(), Failure> {
        if self.spawns.backlog() >= limits::QUEUED_CALLS {
            return Err(Failure::TooManyCalls(self.identity.me));
        }
        let (mut herald, request) = (Herald::new(self.identity, self.launcher), LauncherRequest::Spawn(plan));
        self.spawns.run(move |mailbox| {
            let result = match herald.call(&request) {
                Some(LauncherReply::Spawned(result)) => result,
                _ => Err("the step's srun, which starts spawned steps, cannot be reached".into()),
            };
            mailbox.input(Input::Spawned { ticket, rank, result });
        });
        Ok(())
    }

    /// The job's user names the address, so a process of theirs connects to it. Without `programs` none may
    /// be started, and only srun's own host is answered.
    pub fn answer_status(
        &mut self,
        request: StatusRequest,
        programs: Option<Arc<Programs>>,
        status: impl FnOnce() -> NodeStatus,
    ) {
        if self.status_replies.backlog() >= limits::QUEUED_CALLS {
            return;
        }
        let (reply, launcher) =
            ([&request.token[..], &wire::encode(&(wire::VERSION, status()))].concat(), self.launcher);
        self.status_replies.run(move |_| match (programs, launcher) {
            (Some(programs), _) => {
                let mut command = programs.as_user();
                command.args(["send", &request.host, &request.port.to_string()]);
                let _ = programs::run(command, &reply, STATUS_TIME);
            }
            (None, Some(launcher)) if super::UNPRIVILEGED_PORTS.contains(&request.port) => {
                drop(send_status(SocketAddr::new(launcher.ip(), request.port), &reply))
            }
            (None, _) => {}
        });
    }
}

fn deliver(herald: &mut Herald, mailbox: &Mailbox, request: LauncherRequest) {
    if let (None, LauncherRequest::Report(report)) = (herald.call(&request), request) {
        mailbox.input(Input::Undelivered(report));
    }
}

/// A slow controller must not delay the report of a lost rank.
fn is_over_promptly(slurm: Arc<dyn Slurm>) -> bool {
    let (sender, receiver) = mpsc::channel();
    let _ = thread::Builder::new().spawn(move || sender.send(slurm.step_is_over()));
    receiver.recv_timeout(Duration::from_millis(500)).unwrap_or(false)
}

fn send_status(address: SocketAddr, reply: &[u8]) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&address, STATUS_TIME)?;
    stream.set_write_timeout(Some(STATUS_TIME))?;
    stream.write_all(reply)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::{ForwardError, RunningStep, TaskRecord};
    use crate::step::{NodeId, Peer, Secret};
    use crate::wire::handshake::Protocol;
    use std::net::IpAddr;

    /// Its controller answers when the lock is free.
    #[derive(Default)]
    struct SlowSlurm(Mutex<()>);

    impl Slurm for SlowSlurm {
        fn time_left(&self) -> Option<Duration> {
            self.0.lock().ok().and(None)
        }
        fn address(&self, _: &str) -> Option<IpAddr> {
            unreachable!()
        }
        fn forward(&self, _: &str, _: &str, _: &[u8]) -> Result<(), ForwardError> {
            unreachable!()
        }
        fn task(&self, _: Rank) -> TaskRecord {
            unreachable!()
        }
        fn kill_step(&self) {
            unreachable!()
        }
        fn step_is_over(&self) -> bool {
            unreachable!()
        }
        fn tasks_are_over(&self) -> bool {
            unreachable!()
        }
        fn binds_tasks(&self) -> bool {
            unreachable!()
        }
        fn allocation(&self, _: u32) -> Option<Vec<(String, u32)>> {
            unreachable!()
        }
        fn running_steps(&self, _: u32, _: bool) -> Option<Vec<RunningStep>> {
            unreachable!()
        }
    }

    #[test]
    fn calls_past_the_limit_are_refused_while_the_controller_is_slow() {
        let (poll, slurm) = (mio::Poll::new().unwrap(), Arc::new(SlowSlurm::default()));
        let (mailbox, _tray) = Mailbox::new(mio::Waker::new(poll.registry(), mio::Token(0)).unwrap());
        let me = Peer { step: StepId(0), node: NodeId(0) };
        let protocol = Protocol { wire: wire::VERSION, pmix_major: 0, shape: 0 };
        let identity = Identity { job: 1, me, secret: Secret([0; 32]), protocol, port: 0 };
        let mut couriers = Couriers::new(identity, None, slurm.clone(), &mailbox);
        let _busy = slurm.0.lock().unwrap();
        for number in 0..limits::QUEUED_CALLS {
            couriers.ask_time_left(Ticket(number as u64)).unwrap();
        }
        assert_eq!(couriers.ask_time_left(Ticket(u64::MAX)), Err(Failure::TooManyCalls(me)));
    }
}
