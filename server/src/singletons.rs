//! Notices a step whose tasks run an MPI program that cannot connect. Each task then believes that it is a whole
//! job of one rank, and exits with 0. The step's first node looks at a few of its tasks, a few times.

use crate::channel::send;
use crate::durations::{FIRST_LOOK, LAST_LOOK};
use crate::process::{self, descendants};
use fenceline_common::channel::{LocalStep, Notice};
use fenceline_common::step::text::one_line;
use memchr::memmem;
use nix::unistd::Pid;
use std::{time::Duration, time::Instant};

const TASKS: usize = 4;
const MPI_LIBRARIES: [&[u8]; 3] = [b"/libmpi.so", b"/libmpich", b"/libmpi_"];
/// MPICH's launcher gives its ranks the first, and its proxies the second.
const SET_BY_HYDRA: [&str; 2] = ["MPI_LOCALNRANKS", "HYDI_CONTROL_FD"];

pub struct Singletons {
    step: &'static LocalStep,
    is_watching: bool,
    tasks: Vec<Pid>,
    /// When to look, and the pause before that.
    next_look: Option<(Instant, Duration)>,
    /// The line that slurmstepd will print at the step's end.
    warning: Option<String>,
}

enum Finding {
    /// A task is a launcher, whose ranks connect to it.
    Launcher,
    /// The program of this name has an MPI library, and cannot find the server.
    CutOff(String),
}

impl Singletons {
    pub fn new(step: &'static LocalStep) -> Self {
        let is_watching = step.node.0 == 0 && step.layout.size() > 1;
        Self { step, is_watching, tasks: Vec::new(), next_look: None, warning: None }
    }

    pub fn watch(&mut self, task: Pid) {
        if self.is_watching && self.tasks.len() < TASKS {
            self.tasks.push(task);
            self.next_look = Some((Instant::now() + FIRST_LOOK, FIRST_LOOK));
        }
    }

    /// A rank has connected, or there is nothing more to find.
    pub fn stop(&mut self) {
        self.is_watching = false;
        self.next_look = None;
        if self.warning.take().is_some() {
            send(Notice::WarningAtEnd(None));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_look.map(|(at, _)| at)
    }

    pub fn tick(&mut self, now: Instant) {
        let Some((_, pause)) = self.next_look.take_if(|(at, _)| *at <= now) else { return };
        let is_last = pause >= LAST_LOOK;
        if !is_last {
            self.next_look = Some((now + pause, pause * 2));
        }
        let processes = self.tasks.iter().flat_map(|&task| descendants(task));
        let findings: Vec<_> = processes.filter_map(|process| self.examine(process)).collect();
        if findings.iter().any(|finding| matches!(finding, Finding::Launcher)) {
            return self.stop();
        }
        let Some(Finding::CutOff(name)) = findings.last() else { return };
        let line = format!(
            "\"{name}\" uses MPI, but no task has connected, so each of the {} likely runs as a job of one rank; it \
            lacks the PMI_ and PMIX_ variables, which --cleanenv, env -i and sudo remove",
            self.step.layout.size()
        );
        if is_last {
            self.stop();
            send(Notice::Warning(line));
        } else if self.warning.as_ref() != Some(&line) {
            self.warning = Some(line.clone());
            send(Notice::WarningAtEnd(Some(line)));
        }
    }

    fn examine(&self, process: Pid) -> Option<Finding> {
        let read = |file| process::read(process, file);
        let environment = read("environ")?;
        let variable = |name: &str| {
            let mut pairs = environment.split(|&byte| byte == 0);
            pairs.find_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        };
        let namespace = variable("PMIX_NAMESPACE");
        if SET_BY_HYDRA.into_iter().any(|name| variable(name).is_some())
            || namespace.is_some_and(|namespace| namespace != self.step.namespace.as_bytes())
        {
            return Some(Finding::Launcher);
        }
        // With its variables a program connects when it calls MPI_Init, and many that link MPI never do.
        if namespace.is_some() && variable("PMI_FD").is_some() {
            return None;
        }
        let maps = read("maps")?;
        MPI_LIBRARIES.iter().find_map(|library| memmem::find(&maps, library))?;
        let name = one_line(&String::from_utf8_lossy(&read("comm")?), 100);
        // The first reading may have been of the program that the process ran before.
        (read("environ")? == environment).then_some(Finding::CutOff(name))
    }
}
