//! The event loop's calls to srun, to Slurm's controller and to `fenceline status`. They all block, so they
//! run on other threads, and their results come back through the mailbox as inputs for the engine.

use super::programs::{self, Programs};
use super::srun_client::{SrunClient, UNPRIVILEGED_PORTS};
use crate::durations::{CANCEL_CHECK_TIMEOUT, SHUTDOWN_TIMEOUT, START_REPORT_PAUSE, STATUS_REPLY_TIMEOUT};
use crate::engine::{EndOutcome, Input, Reply, Ticket};
use crate::slurm::DeferredSlurm;
use crate::step::{Failure, Rank, StepDescriptor, StepId, limits};
use crate::threads::{Mailbox, ThreadPool, lock};
use crate::transport::{connection::Identity, relay};
use crate::wire::{self, Introduction, LauncherReply, LauncherRequest, Report, SpawnPlan, StatusRequest};
use serde::Serialize;
use std::{
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Instant,
};

const START_REPORT_RETRIES: usize = 4;
/// An introduction goes to a step's first node, or to the next if that one is dead.
const NODES_TRIED: usize = 3;
const CONTROLLER_THREADS: usize = 3;

pub struct RpcWorkers {
    identity: Identity,
    srun_address: Option<SocketAddr>,
    slurm: Arc<DeferredSlurm>,
    mailbox: Mailbox<Input>,
    srun: Arc<Mutex<SrunClient>>,
    reports: ThreadPool<Input>,
    controller: ThreadPool<Input>,
    spawns: ThreadPool<Input>,
    status_replies: ThreadPool<Input>,
}

impl RpcWorkers {
    pub fn new(
        identity: Identity,
        srun_address: Option<SocketAddr>,
        slurm: Arc<DeferredSlurm>,
        mailbox: &Mailbox<Input>,
    ) -> Self {
        Self {
            identity,
            srun_address,
            slurm,
            mailbox: mailbox.clone(),
            srun: Arc::new(Mutex::new(SrunClient::new(identity, srun_address))),
            reports: ThreadPool::new("fenceline-report", 1, mailbox),
            controller: ThreadPool::new("fenceline-slurm", CONTROLLER_THREADS, mailbox),
            spawns: ThreadPool::new("fenceline-spawn", 1, mailbox),
            status_replies: ThreadPool::new("fenceline-status", 1, mailbox),
        }
    }

    /// Lets the last reports out. Slurm tears itself down after the plugin, so no call into it should be left
    /// running either.
    pub fn wait_until_idle(&self, since: Instant) {
        for pool in [&self.reports, &self.controller] {
            pool.wait_until_idle(SHUTDOWN_TIMEOUT.saturating_sub(since.elapsed()));
        }
    }

    /// Reports and kills on the calling thread, for when the event loop itself has failed.
    pub fn end_step_now(&self, text: &str) {
        let request = LauncherRequest::End { report: Report::once(text), code: 1 };
        if lock(&self.srun).call(&request).is_none() {
            log::error!("{text}");
        }
        kill_step(&self.srun, &self.slurm);
    }

    /// Fails the rank's call, and returns true, if too many calls wait in this pool already.
    fn refuse_if_full(&self, pool: &ThreadPool<Input>, ticket: Ticket) -> bool {
        if is_full(pool) {
            self.mailbox.post(Input::Served(ticket, Err(Failure::TooManyCalls(self.identity.me))));
            return true;
        }
        false
    }

    /// The request is dropped if too many wait.
    pub fn tell_srun(&mut self, request: LauncherRequest) {
        if !is_full(&self.reports) {
            let srun = self.srun.clone();
            self.reports.run(move |mailbox| deliver(&srun, mailbox, request));
        }
    }

    /// Tells srun that this node's part of a spawned step has started. The spawn waits for every node.
    pub fn report_start(&mut self, namespace: String, nodes: u32) {
        let mut srun = SrunClient::new(self.identity, self.srun_address);
        let request = LauncherRequest::Started { namespace, node: self.identity.me.node, nodes };
        self.reports.run(move |_| {
            srun.call_with_retries(&request, &[START_REPORT_PAUSE; START_REPORT_RETRIES]);
        });
    }

    /// Prints a rank's `PMIx_Log` text. The rank is answered only then, so that its exit cannot overtake the text.
    pub fn log(&mut self, ticket: Ticket, reports: Vec<Report>) {
        if self.refuse_if_full(&self.reports, ticket) {
            return;
        }
        let srun = self.srun.clone();
        self.reports.run(move |mailbox| {
            for report in reports {
                deliver(&srun, mailbox, LauncherRequest::Report(report));
            }
            mailbox.post(Input::Served(ticket, Ok(Reply::Done)));
        });
    }

    pub fn print_stacks(&mut self, report: Report) {
        let srun = self.srun.clone();
        self.reports.run(move |mailbox| {
            deliver(&srun, mailbox, LauncherRequest::Report(report));
            mailbox.post(Input::StacksPrinted);
        });
    }

    pub fn report_end(&mut self, report: Report, code: u8, unless_cancelled: bool) {
        let (slurm, srun) = (self.slurm.clone(), self.srun.clone());
        self.reports.run(move |mailbox| {
            if unless_cancelled && is_cancelled(&srun, slurm) {
                return mailbox.post(Input::EndReported(EndOutcome::Cancelled));
            }
            log::info!("{}", report.text);
            mailbox.post(Input::EndReported(
                match lock(&srun).call(&LauncherRequest::End { report, code }) {
                    Some(_) => EndOutcome::Printed,
                    None => EndOutcome::Undelivered,
                },
            ));
        });
    }

    pub fn kill_step(&mut self) {
        let (slurm, srun) = (self.slurm.clone(), self.srun.clone());
        self.controller.run(move |_| kill_step(&srun, &slurm));
    }

    /// The engine repeats this question, so it is skipped while the controller has others to answer.
    pub fn ask_if_over(&mut self) {
        if self.controller.backlog() > 0 {
            return;
        }
        let slurm = self.slurm.clone();
        self.controller.run(move |mailbox| {
            if slurm.rpc().step_is_over() {
                mailbox.post(Input::StepOver);
            }
        });
    }

    pub fn ask_time_left(&mut self, ticket: Ticket) {
        if self.refuse_if_full(&self.controller, ticket) {
            return;
        }
        let slurm = self.slurm.clone();
        self.controller.run(move |mailbox| {
            let result = slurm.rpc().time_left().map(Reply::TimeLeft).ok_or(Failure::NotFound);
            mailbox.post(Input::Served(ticket, result));
        });
    }

    pub fn ask_time_limit(&mut self) {
        let slurm = self.slurm.clone();
        self.controller.run(move |mailbox| mailbox.post(Input::TimeLeft(slurm.rpc().time_left())));
    }

    /// Sends this step's descriptor through Slurm to each running step of the job that is not `known`.
    pub fn introduce(&mut self, descriptor: Arc<StepDescriptor>, known: Vec<StepId>) {
        let (slurm, Identity { job, me, .. }) = (self.slurm.clone(), self.identity);
        self.controller.run(move |mailbox| {
            let introduction = wire::encode(&Introduction { job, head: me, descriptor });
            let data = [Introduction::PREFIX, &wire::VERSION.to_be_bytes(), &introduction].concat();
            let slurm = slurm.rpc_after_forking();
            let steps = slurm.running_steps(job, false);
            if steps.is_none() {
                let text = "Slurm's controller did not list the job's steps, so other steps are not seen";
                mailbox.post(Input::Warning(Report::once(text)));
            }
            let mut reached = Vec::new();
            for step in steps.iter().flatten().filter(|step| !known.contains(&step.id)) {
                let socket = relay::socket_name(job, step.id);
                if step.nodes.iter().take(NODES_TRIED).any(|node| slurm.forward(node, &socket, &data).is_ok())
                {
                    reached.push(step.id);
                }
            }
            mailbox.post(Input::IntroductionsSent(reached));
        });
    }

    /// A spawn has a connection of its own, since it takes long and reports must not wait for it.
    pub fn spawn(&mut self, ticket: Ticket, rank: Rank, plan: SpawnPlan) {
        if self.refuse_if_full(&self.spawns, ticket) {
            return;
        }
        let mut srun = SrunClient::new(self.identity, self.srun_address);
        self.spawns.run(move |mailbox| {
            let result = match srun.call(&LauncherRequest::Spawn(plan)) {
                Some(LauncherReply::Spawned(result)) => result,
                _ => Err("the step's srun, which starts spawned steps, cannot be reached".into()),
            };
            mailbox.post(Input::Spawned { ticket, rank, result });
        });
    }

    /// The job's user names the address for the reply, so a process with that user's ids connects to it.
    /// Without `programs` none may be started, and then root answers only to srun's host.
    pub fn answer_status<T: Serialize>(
        &mut self,
        request: StatusRequest,
        programs: Option<Arc<Programs>>,
        status: impl FnOnce() -> T,
    ) {
        if is_full(&self.status_replies) {
            return;
        }
        let reply = [&request.token[..], &wire::encode(&(wire::VERSION, status()))].concat();
        let srun_address = self.srun_address;
        self.status_replies.run(move |_| {
            if let Some(programs) = programs {
                let mut command = programs.as_user();
                command.args(["send", &request.host, &request.port.to_string()]);
                let _ = programs::run(command, &reply, STATUS_REPLY_TIMEOUT);
            } else if let Some(srun) = srun_address
                && UNPRIVILEGED_PORTS.contains(&request.port)
            {
                let _ = send_status(SocketAddr::new(srun.ip(), request.port), &reply);
            }
        });
    }
}

fn is_full(pool: &ThreadPool<Input>) -> bool {
    pool.backlog() >= limits::QUEUED_CALLS
}

/// A report that srun does not take goes back to the engine, which has it printed elsewhere.
fn deliver(srun: &Mutex<SrunClient>, mailbox: &Mailbox<Input>, request: LauncherRequest) {
    if let (None, LauncherRequest::Report(report)) = (lock(srun).call(&request), request) {
        mailbox.post(Input::Undelivered(report));
    }
}

fn kill_step(srun: &Mutex<SrunClient>, slurm: &DeferredSlurm) {
    if lock(srun).is_to_kill_step() {
        slurm.rpc().kill_step();
    }
}

/// False too if the controller does not answer in time. srun has only one node ask it.
fn is_cancelled(srun: &Mutex<SrunClient>, slurm: Arc<DeferredSlurm>) -> bool {
    if let Some(LauncherReply::Cancelled(is_cancelled)) = lock(srun).call(&LauncherRequest::AskCancelled) {
        return is_cancelled;
    }
    let (sender, receiver) = mpsc::channel();
    let _ = thread::Builder::new().spawn(move || sender.send(slurm.rpc().step_is_cancelled()));
    let is_cancelled = receiver.recv_timeout(CANCEL_CHECK_TIMEOUT).unwrap_or(false);
    lock(srun).call(&LauncherRequest::TellCancelled(is_cancelled));
    is_cancelled
}

fn send_status(address: SocketAddr, reply: &[u8]) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&address, STATUS_REPLY_TIMEOUT)?;
    stream.set_write_timeout(Some(STATUS_REPLY_TIMEOUT))?;
    stream.write_all(reply)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::{ForwardError, RunningStep, Slurm, TaskRecord};
    use crate::step::{NodeId, Peer, Secret};
    use std::{net::IpAddr, time::Duration};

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
        fn step_is_cancelled(&self) -> bool {
            unreachable!()
        }
        fn tasks_are_over(&self) -> bool {
            unreachable!()
        }
        fn is_suspended(&self) -> bool {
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
        let mailbox = Mailbox::new(Arc::new(mio::Waker::new(poll.registry(), mio::Token(0)).unwrap()));
        let me = Peer { step: StepId(0), node: NodeId(0) };
        let identity = Identity::new(1, me, Secret([0; 32]));
        let mut workers = RpcWorkers::new(identity, None, DeferredSlurm::new(slurm.clone()), &mailbox);
        let _busy = slurm.0.lock().unwrap();
        for number in 0..limits::QUEUED_CALLS {
            workers.ask_time_left(Ticket(number as u64));
        }
        assert!(mailbox.take().unwrap().is_none());
        workers.ask_time_left(Ticket(u64::MAX));
        let answer = mailbox.take().unwrap();
        assert!(
            matches!(answer, Some(Input::Served(Ticket(u64::MAX), Err(Failure::TooManyCalls(at)))) if at == me),
            "{answer:?}"
        );
    }
}
