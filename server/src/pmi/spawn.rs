//! Reads a PMI spawn. Version 1 sends one message for each program, and version 2 one for all.

use super::call::{Refusal, number};
use super::wire::{Field, Message, Version};
use fenceline_common::Program;
use fenceline_common::spawn::{PMI_PRESET_PREFIX, PMI_SPAWNED};
use fenceline_common::step::limits;
use std::{
    collections::HashMap,
    ffi::OsStr,
    fs, io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
};

/// The keys of one version's spawn. Those of lists are followed by an index.
struct Keys {
    command: &'static str,
    count: &'static str,
    arguments: (&'static str, usize),
    presets: (&'static str, &'static str),
    infos: (&'static str, &'static str),
}

const VERSION_1: Keys = Keys {
    command: "execname",
    count: "nprocs",
    arguments: ("arg", 1),
    presets: ("preput_key_", "preput_val_"),
    infos: ("info_key_", "info_val_"),
};
const VERSION_2: Keys = Keys {
    command: "subcmd",
    count: "maxprocs",
    arguments: ("argv", 0),
    presets: ("ppkey", "ppval"),
    infos: ("infokey", "infoval"),
};

struct Fields<'a>(HashMap<&'a [u8], &'a [u8]>);

impl<'a> Fields<'a> {
    fn new(fields: &'a [Field]) -> Self {
        Self(fields.iter().map(|(key, value)| (&key[..], &value[..])).collect())
    }

    fn required(&self, key: &str) -> Result<&'a [u8], Refusal> {
        self.0.get(key.as_bytes()).copied().ok_or_else(|| Refusal::Missing(key.into()))
    }

    fn list(&self, key: &'static str, first: usize) -> impl Iterator<Item = &'a [u8]> {
        (first..).map_while(move |index| self.0.get(format!("{key}{index}").as_bytes()).copied())
    }

    fn pairs(
        &self,
        (keys, values): (&'static str, &'static str),
    ) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.list(keys, 0).zip(self.list(values, 0))
    }
}

/// Puts the caller's node in the place of `localhost`, in a list such as `localhost:2,n1`.
pub fn with_own_node(hosts: &str, node: &str) -> String {
    let host = |item: &str| match item.strip_prefix("localhost") {
        Some(slots) if slots.is_empty() || slots.starts_with(':') => format!("{node}{slots}"),
        _ => item.into(),
    };
    Vec::from_iter(hosts.split(',').map(host)).join(",")
}

/// Whether the client now waits for the answer.
pub fn is_last(message: &Message) -> bool {
    message.version == Version::Two || message.get("spawnssofar") == message.get("totspawns")
}

/// The programs of a whole spawn. Relative paths start from the caller's `directory`.
pub fn programs(messages: &[Message], directory: &Path) -> Result<Vec<Program>, Refusal> {
    let Some(first) = messages.first() else { return Ok(Vec::new()) };
    let keys = if first.version == Version::One { VERSION_1 } else { VERSION_2 };
    let mut parts: Vec<&[Field]> = messages.iter().map(|message| &message.fields[..]).collect();
    if first.version == Version::Two {
        parts = first.fields.chunk_by(|_, next| next.0 != keys.command.as_bytes()).skip(1).collect();
    }
    let mut programs = Vec::new();
    for part in parts {
        programs.push(program(&Fields::new(part), &keys, directory)?);
    }
    programs.retain(|program| program.count > 0);
    let leader = programs.first_mut().ok_or_else(|| Refusal::Invalid("number of processes", "0".into()))?;
    for (key, value) in Fields::new(&first.fields).pairs(keys.presets) {
        leader.environment.push([PMI_PRESET_PREFIX.as_bytes(), key, b"=", value].concat());
    }
    Ok(programs)
}

fn program(fields: &Fields<'_>, keys: &Keys, directory: &Path) -> Result<Program, Refusal> {
    let path = |text: &[u8]| directory.join(OsStr::from_bytes(text));
    let name = fields.required(keys.command)?;
    let mut program = Program {
        command: name.into(),
        argv: [name]
            .into_iter()
            .chain(fields.list(keys.arguments.0, keys.arguments.1))
            .map(Vec::from)
            .collect(),
        environment: vec![format!("{PMI_SPAWNED}=1").into()],
        directory: directory.as_os_str().as_bytes().into(),
        count: number("number of processes", fields.required(keys.count)?)?,
        hosts: String::new(),
    };
    for (key, value) in fields.pairs(keys.infos) {
        match key {
            b"wdir" => program.directory = path(value).into_os_string().into_vec(),
            b"host" | b"hosts" => program.hosts = String::from_utf8_lossy(value).into(),
            b"hostfile" => {
                program.hosts = read_hosts(&path(value))
                    .map_err(|error| Refusal::HostFile(value.into(), error.to_string()))?;
            }
            b"env" => program.environment.extend(value.split(|&byte| byte == b'\n').map(Vec::from)),
            b"path" => {
                let mut files =
                    value.split(|&byte| byte == b':').map(|one| path(one).join(OsStr::from_bytes(name)));
                if let Some(file) = files.find(|file| file.is_file()) {
                    program.command = file.into_os_string().into_vec();
                    program.argv[0] = program.command.clone();
                }
            }
            // MPI has a library ignore the keys that it does not know.
            _ => {}
        }
    }
    Ok(program)
}

fn read_hosts(file: &Path) -> io::Result<String> {
    // Opening a pipe would block the server.
    let about = file.metadata()?;
    if !about.is_file() || about.len() > limits::SPAWN_BYTES as u64 {
        return Err(io::Error::other(format!("it is not a file of at most {} bytes", limits::SPAWN_BYTES)));
    }
    let text = fs::read_to_string(file)?;
    Some(hosts_in(&text))
        .filter(|hosts| !hosts.is_empty())
        .ok_or_else(|| io::Error::other("it names no host"))
}

/// Each line is `HOST:SLOTS`, `HOST slots=SLOTS`, or `HOST` for one slot. Other options and a comment may follow.
fn hosts_in(text: &str) -> String {
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    let host = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let host = words.next()?;
        let slots = words.find_map(|word| word.strip_prefix("slots=")).unwrap_or("1");
        Some(if host.contains(':') { host.into() } else { format!("{host}:{slots}") })
    };
    Vec::from_iter(lines.filter_map(host)).join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn localhost_is_the_callers_node() {
        assert_eq!(super::with_own_node("localhost:2,localhost1,localhost", "n0"), "n0:2,localhost1,n0");
    }

    #[test]
    fn a_host_file_is_read_as_people_save_it() {
        assert_eq!(
            super::hosts_in("\u{feff}# nodes\r\n n0:2 ifhn=x\r\n\r\n\tn1# one\nn2 slots=3"),
            "n0:2,n1:1,n2:3"
        );
    }
}
