//! `fenceline status`: asks a step's nodes through Slurm, which authenticates the user who asks.

mod answers;
mod groups;
mod list;
mod picture;
mod ranks;
mod report;
mod stacks;
mod steps;

use crate::arguments::Status;
use crate::output::{self, Exit};
use crate::slurm::{self, Libslurm};
use answers::{Question, StatusClient};
use anyhow::{Context, Result};
use fenceline::{durations::LONGEST_SURVEY, transport::socket_name, wire::SurveySubject};
use report::{Report, StepReport};
use std::io::{self, IsTerminal};
use std::{fs, thread, time::Duration};
use steps::{NoStep, Step};

const ANSWER_TIME: u64 = 5;
const STACKS_TIME: u64 = 30;
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

struct Asker<'a> {
    options: &'a Status,
    client: StatusClient,
    spool: String,
}

pub fn run(options: &Status, json: bool) -> Result<Exit> {
    let find = || options.target.as_ref().map_or_else(steps::of_caller, steps::find);
    let mut steps = find()?;
    let asker = Asker::new(options)?;
    loop {
        let report = asker.ask(&steps)?;
        if let Some(file) = &options.svg {
            let picture = picture::of_stacks(&report.steps).to_string();
            fs::write(file, picture).with_context(|| format!("cannot write {}", file.display()))?;
        }
        if options.watch.is_some() && !json && io::stdout().is_terminal() {
            output::write(CLEAR_SCREEN)?;
        }
        let is_list = options.target.is_none() && !options.ranks && !options.stacks;
        let is_read = if is_list && !json {
            output::write(list::table(&report.steps).as_bytes())?
        } else {
            output::print(&report, json)?
        };
        let Some(seconds) = options.watch.filter(|_| is_read) else {
            // Among all of a user's steps, one of another --mpi is nothing wrong.
            let is_sound =
                |step: &StepReport| step.is_complete() || (options.target.is_none() && step.answered == 0);
            return Ok(Exit::fault_if(!report.steps.iter().all(is_sound)));
        };
        thread::sleep(Duration::from_secs(seconds));
        match find() {
            Ok(found) => steps = found,
            Err(error) => match error.downcast_ref() {
                Some(NoStep { may_come: true, .. }) => steps.clear(),
                Some(_) => {
                    output::print_error(&error);
                    return Ok(Exit::Success);
                }
                None => return Err(error),
            },
        }
    }
}

impl<'a> Asker<'a> {
    fn new(options: &'a Status) -> Result<Self> {
        // A login host may have no slurm.conf of its own.
        let config = slurm::output_of("scontrol", &["show", "config"])?;
        let setting = |key| slurm::setting_in(&config, key);
        let spool = setting("SlurmdSpoolDir").context("scontrol show config gives no SlurmdSpoolDir")?.into();
        let host = options.address.clone().map_or_else(slurm::host_name, Ok)?;
        let ports = setting("SrunPortRange").and_then(slurm::port_range);
        Ok(Self { options, client: StatusClient::open(Libslurm::open()?, host, ports)?, spool })
    }

    fn ask(&self, steps: &[Step]) -> Result<Report> {
        let timeout = |default| Duration::from_secs(self.options.timeout.unwrap_or(default));
        let sockets =
            || steps.iter().map(|step| format!("{}/{}", self.spool, socket_name(step.job, step.id)));
        let all_nodes = steps.iter().map(|step| step.nodes.clone());
        let answers = self.client.ask(Question::Status, all_nodes.zip(sockets()), timeout(ANSWER_TIME))?;
        let mut reports =
            Vec::from_iter(steps.iter().zip(answers).map(|(step, answers)| StepReport::new(step, answers)));

        // Stacks show who is late, too, and each question takes seconds where nodes are overloaded.
        if self.options.ranks || !self.options.stacks {
            let live_nodes = reports.iter().map(|report| report.askable_nodes.clone());
            let question = Question::Survey(SurveySubject::Ranks, timeout(ANSWER_TIME));
            let details = self.client.ask(question, live_nodes.zip(sockets()), timeout(ANSWER_TIME))?;
            for (report, details) in reports.iter_mut().zip(details) {
                report.add_details(details, self.options.ranks);
            }
        }
        if self.options.stacks {
            let time = timeout(STACKS_TIME).min(LONGEST_SURVEY);
            let one_node = reports.iter().map(|report| Vec::from_iter(report.askable_nodes.first().cloned()));
            // A node with a silent neighbour uses all of `time`, counted from when Slurm has delivered the request.
            let wait = time + timeout(ANSWER_TIME);
            let question = Question::Survey(SurveySubject::StepStacks, time);
            let answers = self.client.ask(question, one_node.zip(sockets()), wait)?;
            for (report, answer) in reports.iter_mut().zip(answers) {
                report.add_stacks(answer);
            }
            // A silent or slow node hides those behind it in the tree, so they are asked one by one.
            let hidden_nodes = reports.iter().map(StepReport::nodes_without_stacks);
            let question = Question::Survey(SurveySubject::NodeStacks, time);
            let answers = self.client.ask(question, hidden_nodes.zip(sockets()), wait)?;
            for (report, answers) in reports.iter_mut().zip(answers) {
                report.fill_in_stacks(answers);
            }
        }
        Ok(Report { steps: reports })
    }
}
