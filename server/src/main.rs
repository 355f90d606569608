//! slurmstepd and `fenceline doctor` start this program. It is not for people to run.

use fenceline_common::channel::RELEASE;
use fenceline_server::{Libpmix, remove_leftovers, sample_stacks, serve, try_library};
use std::{
    env, io,
    net::{TcpStream, ToSocketAddrs},
    path::Path,
    process::ExitCode,
    time::Duration,
};

const USAGE: &str = "usage: fenceline-server serve RELEASE | version LIBRARY | try [LIBRARY] \
    | clean NAMESPACE DIRECTORY... | send HOST PORT | stacks";
/// `fenceline status` listens before it asks, so an address that does not answer in this time is a wrong one.
const SEND_TIME: Duration = Duration::from_secs(2);

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", RELEASE] => serve(),
        ["serve", other] => Err(format!("it is of release {RELEASE}, and libfenceline.so of {other}")),
        ["version", library] => {
            Libpmix::open(Some(Path::new(library))).map(|libpmix| println!("{}", libpmix.version))
        }
        ["try"] => try_library(None),
        ["try", library] => try_library(Some(Path::new(library))),
        ["clean", namespace, ref directories @ ..] => remove_leftovers(namespace, directories),
        ["send", host, port] => send(host, port).map_err(|error| error.to_string()),
        ["stacks"] => sample_stacks().map_err(|error| error.to_string()),
        _ => Err(USAGE.into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(text) => {
            eprintln!("{text}");
            ExitCode::FAILURE
        }
    }
}

/// Copies the standard input to a TCP address. slurmstepd answers `fenceline status` in this way, because the
/// address comes from the job's user, and root must not connect to it.
fn send(host: &str, port: &str) -> io::Result<()> {
    let mut addresses = (host, port.parse().map_err(io::Error::other)?).to_socket_addrs()?;
    let connected = addresses.find_map(|address| TcpStream::connect_timeout(&address, SEND_TIME).ok());
    let mut stream = connected.ok_or(io::ErrorKind::NotConnected)?;
    stream.set_write_timeout(Some(SEND_TIME))?;
    io::copy(&mut io::stdin(), &mut stream).map(drop)
}
