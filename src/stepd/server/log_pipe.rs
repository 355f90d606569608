//! What the server and libpmix print goes to slurmd's log, up to a limit.

use crate::step::Exit;
use fenceline_common::channel::CRASH_LINE;
use std::{
    io::{ErrorKind, PipeReader, Read},
    mem,
    os::fd::{AsFd, BorrowedFd},
};

const LONGEST_LINE: usize = 1000;
const MOST_LINES: usize = 100;
const MOST_DEBUG_LINES: usize = 20_000;

pub struct LogPipe {
    pipe: PipeReader,
    line: Vec<u8>,
    lines_left: usize,
    /// The last whole line, which explains the exit of a server that could not start.
    pub last_line: String,
    /// libpmix has reported an error in serving a rank's call.
    pub has_error: bool,
    /// If the server has crashed, this says so in words that follow its name.
    pub crash: Option<String>,
}

impl LogPipe {
    /// The pipe must be non-blocking.
    pub fn new(pipe: PipeReader, debug: bool) -> Self {
        let lines_left = if debug { MOST_DEBUG_LINES } else { MOST_LINES };
        Self { pipe, line: Vec::new(), lines_left, last_line: String::new(), has_error: false, crash: None }
    }

    /// Reads once. Returns whether there may be more.
    pub fn read(&mut self) -> bool {
        let mut chunk = [0; 16 << 10];
        let count = match self.pipe.read(&mut chunk) {
            Ok(count) => count,
            Err(error) => return error.kind() == ErrorKind::Interrupted,
        };
        for piece in chunk[..count].split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece.iter().take(LONGEST_LINE - self.line.len()));
            if piece.ends_with(b"\n") {
                self.last_line = String::from_utf8_lossy(&mem::take(&mut self.line)).trim_end().into();
                self.log_last_line();
            }
        }
        count > 0
    }

    fn log_last_line(&mut self) {
        // libpmix names the source file of each error. Errors from other files also come with calls that work.
        self.has_error |= self.last_line.contains("PMIX ERROR") && self.last_line.contains("pmix_server");
        if let Some(signal) = self.last_line.strip_prefix(CRASH_LINE).and_then(|number| number.parse().ok()) {
            self.crash = Some(format!("crashed with {}", Exit::signal_name(signal)));
        } else if self.lines_left > 0 && !self.last_line.is_empty() {
            self.lines_left -= 1;
            log::info!("the PMIx server: {}", self.last_line);
        }
    }
}

impl AsFd for LogPipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}
