//! `fenceline report`: sums up step logs.

mod plot;
mod records;
mod summary;

use crate::arguments;
use crate::output::{self, Exit};
use anyhow::{Context, Result};
use std::fs;
use summary::Tally;

pub fn run(options: &arguments::Report, json: bool) -> Result<Exit> {
    let mut tally = Tally::default();
    let mut skipped = Vec::new();
    for file in &options.files {
        skipped.extend(records::read(file, |record| tally.add(&record))?);
    }
    let summary = tally.finish(skipped);
    if let Some(file) = &options.plot {
        fs::write(file, plot::draw(&summary).to_string())
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    output::print(&summary, json)?;
    Ok(Exit::Success)
}
