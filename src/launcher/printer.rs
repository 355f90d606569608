//! Prints the nodes' reports on srun's output: each topic once, and only so many of Fenceline's own lines.

use crate::step::text::one_line;
use crate::wire::{OUT_OF_MEMORY, Report, Stream, Topics};
use std::io::{self, Write};

const MOST_DIAGNOSES: usize = 100;
const LONGEST_DIAGNOSIS: usize = 4000;

#[derive(Default)]
pub struct Printer {
    topics: Topics,
    diagnoses: usize,
    has_ended: bool,
    /// A node's word that it ran out of memory. Slurm says that too, so it gets no line of its own.
    out_of_memory: Option<String>,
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

    /// Adds a lack of memory that the report's own node does not know of.
    pub fn full_text(&mut self, report: &Report) -> String {
        match self.out_of_memory.take().filter(|_| !report.text.contains(OUT_OF_MEMORY)) {
            Some(remark) => format!("{}; {remark}", report.text),
            None => report.text.clone(),
        }
    }

    pub fn print(&mut self, report: &Report) {
        if report.stream == Stream::Diagnosis && report.topic.as_deref() == Some(OUT_OF_MEMORY) {
            self.out_of_memory.get_or_insert_with(|| report.text.clone());
            return;
        }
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
                if self.diagnoses > MOST_DIAGNOSES {
                    diagnose("further warnings are not shown");
                } else {
                    diagnose(&self.full_text(report));
                }
            }
        }
    }
}

/// Prints one of Fenceline's own lines. It uses one write, so that the line is not torn by the tasks' output.
pub fn diagnose(text: &str) {
    let _ = io::stderr().write_all(format!("fenceline: {}\n", one_line(text, LONGEST_DIAGNOSIS)).as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lack_of_memory_is_added_to_one_line_unless_that_names_it() {
        let remark = Report::on(OUT_OF_MEMORY, "the step ran out of memory on n1");
        let (plain, whole) =
            (Report::once("it died"), Report::once("it died; the step ran out of memory there"));
        let mut printer = Printer::default();
        printer.print(&remark);
        assert_eq!(printer.diagnoses, 0);
        assert_eq!(printer.full_text(&plain), "it died; the step ran out of memory on n1");
        assert_eq!(printer.full_text(&plain), plain.text);
        printer.print(&remark);
        assert_eq!(printer.full_text(&whole), whole.text);
    }

    #[test]
    fn a_warning_that_is_not_shown_leaves_the_lack_of_memory_for_the_cause_of_the_end() {
        let mut printer = Printer { diagnoses: MOST_DIAGNOSES, ..Printer::default() };
        printer.print(&Report::on(OUT_OF_MEMORY, "the step ran out of memory on n1"));
        printer.print(&Report::once("one warning too many"));
        assert_eq!(printer.full_text(&Report::once("it died")), "it died; the step ran out of memory on n1");
    }
}
