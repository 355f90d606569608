//! The findings of `fenceline doctor`. Every warning and fault must come with a remedy.

use crate::output::table;
use fenceline::step::text::counted;
use serde::Serialize;
use std::fmt::{self, Display};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    topic: &'static str,
    text: String,
    remedy: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Findings(Vec<Finding>);

impl Findings {
    pub fn ok(&mut self, topic: &'static str, text: impl Display) {
        self.0.push(Finding { level: Level::Ok, topic, text: text.to_string(), remedy: None });
    }

    pub fn warn(&mut self, topic: &'static str, text: impl Display, remedy: impl Display) {
        self.add_problem(Level::Warning, topic, text, remedy);
    }

    pub fn fault(&mut self, topic: &'static str, text: impl Display, remedy: impl Display) {
        self.add_problem(Level::Fault, topic, text, remedy);
    }

    pub fn count(&self, level: Level) -> usize {
        self.0.iter().filter(|finding| finding.level == level).count()
    }

    pub fn counts(&self) -> String {
        format!(
            "{} and {}",
            counted(self.count(Level::Fault), "fault"),
            counted(self.count(Level::Warning), "warning")
        )
    }

    fn add_problem(&mut self, level: Level, topic: &'static str, text: impl Display, remedy: impl Display) {
        self.0.push(Finding { level, topic, text: text.to_string(), remedy: Some(remedy.to_string()) });
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.0.iter().flat_map(|Finding { level, topic, text, remedy }| {
            let level = match level {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::Fault => "FAULT",
            };
            let remedy = remedy.iter().map(|remedy| [String::new(), String::new(), format!("-> {remedy}")]);
            [[level, topic, text].map(String::from)].into_iter().chain(remedy)
        });
        f.write_str(&table(["RESULT", "TOPIC", "FINDING"], rows))
    }
}
