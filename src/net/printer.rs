//! What the launcher prints.

use crate::step::text::one_line;
use crate::wire::{Report, Stream};
use std::{
    collections::HashSet,
    io::{self, Write},
};

const MOST_DIAGNOSES: usize = 100;
const MOST_TOPICS: usize = 1 << 16;
const LONGEST_DIAGNOSIS: usize = 4000;

#[derive(Default)]
pub struct Printer {
    topics: HashSet<String>,
    diagnoses: usize,
    /// What follows the cause of a step's end is its consequence.
    has_ended: bool,
}

impl Printer {
    pub fn print_end(&mut self, report: Option<&Report>) {
        self.diagnoses = 0;
        report.inspect(|report| self.print(report));
        self.has_ended = true;
    }

    pub fn print(&mut self, report: &Report) {
        if let Some(topic) = &report.topic {
            if self.topics.contains(topic) {
                return;
            } else if self.topics.len() < MOST_TOPICS {
                self.topics.insert(topic.clone());
            }
        }
        // A closed terminal is not the step's failure.
        match report.stream {
            Stream::Stdout => {
                drop(io::stdout().write_all(report.text.as_bytes()).and_then(|()| io::stdout().flush()))
            }
            Stream::Stderr => drop(io::stderr().write_all(report.text.as_bytes())),
            Stream::Diagnosis if self.has_ended || self.diagnoses > MOST_DIAGNOSES => {}
            Stream::Diagnosis => {
                self.diagnoses += 1;
                diagnose(if self.diagnoses > MOST_DIAGNOSES {
                    "further warnings are not shown"
                } else {
                    &report.text
                });
            }
        }
    }
}

/// One write, so that the line is not torn by the tasks' output.
pub fn diagnose(text: &str) {
    let _ = io::stderr().write_all(format!("fenceline: {}\n", one_line(text, LONGEST_DIAGNOSIS)).as_bytes());
}
