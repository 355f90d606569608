//! Reads a step log, or a file of syslog with the records among its lines.

use anyhow::{Context, Result, bail};
use fenceline::step_record::{StepRecord, VERSION};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

/// A record has a few kB at most. What follows this much of a line counts as the next.
const LONGEST_LINE: u64 = 1 << 20;

/// The lines of one file that are no records.
#[derive(Serialize)]
pub struct Skipped {
    pub file: String,
    pub lines: usize,
    pub first_line: usize,
    pub reason: String,
}

/// `-` is the standard input. A file with text and no record is an error.
pub fn read(path: &Path, mut take: impl FnMut(StepRecord)) -> Result<Option<Skipped>> {
    let name = path.display().to_string();
    let cannot_read = || format!("cannot read {name}");
    let source: Box<dyn Read> = if name == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).with_context(cannot_read)?)
    };
    let (mut source, mut line) = (BufReader::new(source), Vec::new());
    let (mut has_record, mut skipped) = (false, None);
    for number in 1.. {
        line.clear();
        if (&mut source).take(LONGEST_LINE).read_until(b'\n', &mut line).with_context(cannot_read)? == 0 {
            break;
        }
        match parse(&line) {
            Ok(record) => {
                has_record = true;
                take(record);
            }
            Err(_) if line.trim_ascii().is_empty() => {}
            Err(reason) => {
                skipped
                    .get_or_insert(Skipped { file: name.clone(), lines: 0, first_line: number, reason })
                    .lines += 1
            }
        }
    }
    match skipped {
        Some(Skipped { first_line, reason, .. }) if !has_record => bail!(
            "{name} has no record of a step: line {first_line}: {reason}; the file must be UTF-8 text, so a \
            compressed one goes through zcat FILE | fenceline report -"
        ),
        _ => Ok(skipped),
    }
}

fn parse(line: &[u8]) -> Result<StepRecord, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    // syslog puts the time and the host in front.
    let json = &line[memchr::memchr(b'{', line).ok_or("it has no JSON")?..];
    let explain = |error: serde_json::Error| error.to_string().replace(" line 1 column", " column");
    match serde_json::from_slice(json).map_err(explain)? {
        Versioned { version: VERSION } => serde_json::from_slice(json).map_err(explain),
        Versioned { version } => Err(format!("it has version {version}, and this command reads {VERSION}")),
    }
}
