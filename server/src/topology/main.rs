//! `fenceline-topology [LIBRARY]` prints the node's hardware as XML, with the hwloc that this libpmix uses.
//!
//! It is a program of its own because hwloc's plugins load libraries that may hang or keep devices open, and because all
//! jobs of the node share its result, so no job's environment may influence it.

use fenceline_server::{Libpmix, discover_as_xml};
use std::{env, path::PathBuf, process::ExitCode};

fn main() -> ExitCode {
    let library = env::args_os().nth(1).map(PathBuf::from);
    match Libpmix::open(library.as_deref()).and_then(discover_as_xml) {
        Ok(xml) => {
            print!("{xml}");
            ExitCode::SUCCESS
        }
        Err(text) => {
            eprintln!("{text}");
            ExitCode::FAILURE
        }
    }
}
