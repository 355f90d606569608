//! What every subcommand prints and returns.

use fenceline::step::{hostlist, text::one_line};
use serde::Serialize;
use std::io::{self, ErrorKind, Write};
use std::{error::Error, fmt, fmt::Display, process::ExitCode};

/// The command's exit codes. 2 is missing because clap uses it for a bad command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Fault = 1,
    Unable = 3,
    Refused = 4,
}

impl Exit {
    pub fn fault_if(faulty: bool) -> Self {
        if faulty { Self::Fault } else { Self::Success }
    }
}

/// The user asked about another user's job. The nodes would refuse such a request too, but without saying why.
#[derive(Debug)]
pub(crate) struct NotJobOwner {
    pub job: String,
    pub owner: String,
}

impl fmt::Display for NotJobOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {} belongs to {}; only its owner and root may see its status", self.job, self.owner)
    }
}

impl Error for NotJobOwner {}

/// Tells the user of an error, and gives the process's exit code.
pub fn conclude(result: anyhow::Result<Exit>) -> ExitCode {
    let exit = result.unwrap_or_else(|error| {
        print_error(&error);
        if error.is::<NotJobOwner>() { Exit::Refused } else { Exit::Unable }
    });
    ExitCode::from(exit as u8)
}

/// Reports an error in what the command tests, as opposed to one that kept the command from its work.
pub fn fault(error: anyhow::Error) -> Exit {
    print_error(&error);
    Exit::Fault
}

pub fn print_error(error: &anyhow::Error) {
    eprintln!("fenceline: {}", printable(&format!("{error:#}")));
}

/// JSON is one line, so that the reports of several tasks can share a stream.
pub fn print(report: &(impl Serialize + Display), json: bool) -> io::Result<bool> {
    write(if json { serde_json::to_string(report)? + "\n" } else { report.to_string() }.as_bytes())
}

/// Returns whether the output is still read. A reader that leaves early, as `head` does, is no error.
pub fn write(bytes: &[u8]) -> io::Result<bool> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true),
    }
}

/// Text from a file or another host, with nothing left that a terminal would obey.
pub fn printable(text: &str) -> String {
    one_line(text, 4000)
}

/// Aligns the rows under their headings.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut lines = vec![headings.map(String::from)];
    lines.extend(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    let align = |line: &[String; N]| {
        let cells: Vec<_> = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    lines.iter().map(align).collect()
}

/// A host list of names in any order, with repeats.
pub fn fold_nodes(mut nodes: Vec<&str>) -> String {
    nodes.sort_by_key(|node| (node.trim_end_matches(|c: char| c.is_ascii_digit()), node.len(), *node));
    nodes.dedup();
    hostlist::fold(nodes)
}
