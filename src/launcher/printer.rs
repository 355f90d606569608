//! Prints the nodes' reports on srun's output: each topic once, and only so many of Fenceline's own lines.

use crate::step::text::one_line;
use crate::wire::{Report, Stream, Topics};
use std::io::{self, Write};

const MOST_DIAGNOSES: usize = 100;
const LONGEST_DIAGNOSIS: usize = 4000;

#[derive(Default)]
pub struct Printer {
    topics: Topics,
    diagnoses: usize,
    has_ended: bool,
}

impl Printer {
    /// This report is shown however many warnings came before it.
    pub fn print_cause_of_end(&mut self, report: &Report) {
        self.diagnoses = 0;
        self.print(report);
    }

    /// Once the step is ending, further diagnoses would only describe the consequences.
    pub fn stop_diagnoses(&mut self) {
        self.has_ended = true;
    }

    pub fn print(&mut self, report: &Report) {
        if !self.topics.is_first(report) {
            return;
        }
        // Errors are ignored, because a closed terminal must not fail the step.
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

/// Prints one of Fenceline's own lines. It uses one write, so that the line is not torn by the tasks' output.
pub fn diagnose(text: &str) {
    let _ = io::stderr().write_all(format!("fenceline: {}\n", one_line(text, LONGEST_DIAGNOSIS)).as_bytes());
}
