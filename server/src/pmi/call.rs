//! What a client's message asks for, in either version, and how it is answered.

use super::wire::{Message, Version};
use fenceline_common::step::{Rank, text::one_line};
use std::str::FromStr;

/// The limits that MPICH's own launcher has. Clients size their buffers by them, with a byte for the NUL.
pub const LONGEST_STORE_NAME: usize = 256;
pub const LONGEST_KEY: usize = 64;
pub const LONGEST_VALUE: usize = 1024;
/// A service's name, and a port's.
pub const LONGEST_NAME: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Init,
    FullInit,
    Limits,
    UniverseSize,
    AppNumber,
    StoreName,
    Put,
    Get,
    Barrier,
    Ring,
    PutNodeAttribute,
    GetNodeAttribute,
    GetJobAttribute,
    Publish,
    Unpublish,
    Lookup,
    Spawn,
    Abort,
    Finalize,
}

/// Each operation's command and reply in version 1, and its command in version 2.
const COMMANDS: &[(Operation, &str, &str, &str)] = &[
    (Operation::Init, "init", "response_to_init", ""),
    (Operation::FullInit, "", "", "fullinit"),
    (Operation::Limits, "get_maxes", "maxes", ""),
    (Operation::UniverseSize, "get_universe_size", "universe_size", ""),
    (Operation::AppNumber, "get_appnum", "appnum", ""),
    (Operation::StoreName, "get_my_kvsname", "my_kvsname", "job-getid"),
    (Operation::Put, "put", "put_result", "kvs-put"),
    (Operation::Get, "get", "get_result", "kvs-get"),
    (Operation::Barrier, "barrier_in", "barrier_out", "kvs-fence"),
    (Operation::Ring, "", "", "ring"),
    (Operation::PutNodeAttribute, "", "", "info-putnodeattr"),
    (Operation::GetNodeAttribute, "", "", "info-getnodeattr"),
    (Operation::GetJobAttribute, "", "", "info-getjobattr"),
    (Operation::Publish, "publish_name", "publish_result", "name-publish"),
    (Operation::Unpublish, "unpublish_name", "unpublish_result", "name-unpublish"),
    (Operation::Lookup, "lookup_name", "lookup_result", "name-lookup"),
    (Operation::Spawn, "spawn", "spawn_result", "spawn"),
    (Operation::Abort, "abort", "abort", "abort"),
    (Operation::Finalize, "finalize", "finalize_ack", "finalize"),
];

/// Why a call is refused. The caller gets the protocol's error, and the user a line.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    BadInput(super::wire::BadInput),
    #[error("the command \"{}\" is unknown", shown(.0))]
    UnknownCommand(Vec<u8>),
    #[error("it came before init")]
    BeforeInit,
    #[error("\"{0}\" is missing")]
    Missing(String),
    #[error("\"{}\" is not a valid {}", shown(.1), .0)]
    Invalid(&'static str, Vec<u8>),
    #[error("its {0} has {1} bytes, and the limit is {2}")]
    TooLong(&'static str, usize, usize),
    #[error("the node's keys and values are past the limit of {0} bytes")]
    StoreFull(usize),
    #[error("the rank is in that barrier already")]
    RepeatedBarrier,
    #[error("the host file \"{}\" cannot be read: {}", shown(.0), .1)]
    HostFile(Vec<u8>, String),
    #[error(
        "another process is that rank; give each MPI program its own srun, or use --mpi=none for tasks that run \
        separate ones"
    )]
    SecondProcess,
}

fn shown(text: &[u8]) -> String {
    one_line(&String::from_utf8_lossy(text), 200)
}

/// All that is needed to answer a call later.
#[derive(Clone)]
pub struct Caller {
    pub rank: Rank,
    /// Counts the rank's inits, so that one program does not get the answer to another's call.
    pub session: u32,
    /// The reply's name, and the fields that every reply to this call has.
    reply: Message,
}

impl Caller {
    /// Also returns the operation, if the command is known.
    pub fn of(rank: Rank, session: u32, message: &Message) -> (Self, Option<Operation>) {
        let is_named = |name: &str| !name.is_empty() && name.as_bytes() == message.command;
        let row =
            COMMANDS.iter().find(|row| is_named(if message.version == Version::One { row.1 } else { row.3 }));
        let mut caller = Self::of_bad_input(rank, session, message.version);
        match (message.version, row) {
            (Version::One, Some(row)) => caller.reply.command = row.2.into(),
            (Version::Two, _) if message.command.len() <= LONGEST_KEY => {
                caller.reply.command = [&message.command[..], b"-response"].concat();
            }
            _ => {}
        }
        // A client with several threads finds the caller by this.
        if let Some(thread) = message.get("thrid").filter(|thread| thread.len() <= LONGEST_KEY) {
            caller.echo("thrid", thread);
        }
        (caller, row.map(|row| row.0))
    }

    pub fn of_bad_input(rank: Rank, session: u32, version: Version) -> Self {
        Self { rank, session, reply: Message { version, command: "error".into(), fields: Vec::new() } }
    }

    pub fn version(&self) -> Version {
        self.reply.version
    }

    pub fn echo(&mut self, key: &str, value: &[u8]) {
        self.reply.fields.push((key.into(), value.into()));
    }

    pub fn success(&self, fields: &[(&str, &[u8])]) -> Message {
        self.reply_with(b"0", fields)
    }

    pub fn error(&self, reason: &str) -> Message {
        match self.version() {
            // Clients of version 1 end a value at a space, and have room for a short line only.
            Version::One => {
                let word = reason.chars().take(200).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
                self.reply_with(b"-1", &[("msg", word.collect::<String>().as_bytes())])
            }
            Version::Two => self.reply_with(b"-1", &[("errmsg", reason.as_bytes())]),
        }
    }

    /// The answer to a get. Only version 1 takes an absent key for an error.
    pub fn value(&self, value: Option<&[u8]>) -> Message {
        match (value, self.version()) {
            (Some(value), _) => self.success(&[("found", b"TRUE"), ("value", value)]),
            (None, Version::One) => self.error("key not found"),
            (None, Version::Two) => self.success(&[("found", b"FALSE")]),
        }
    }

    fn reply_with(&self, code: &[u8], fields: &[(&str, &[u8])]) -> Message {
        let mut reply = self.reply.clone();
        let fields = [("rc", code)].into_iter().chain(fields.iter().copied());
        reply.fields.extend(fields.map(|(key, value)| (key.into(), value.into())));
        reply
    }
}

pub fn text<'a>(message: &'a Message, key: &'static str, longest: usize) -> Result<&'a [u8], Refusal> {
    let text = message.get(key).ok_or_else(|| Refusal::Missing(key.into()))?;
    if text.len() > longest { Err(Refusal::TooLong(key, text.len(), longest)) } else { Ok(text) }
}

pub fn number<T: FromStr>(what: &'static str, text: &[u8]) -> Result<T, Refusal> {
    let number = str::from_utf8(text).ok().and_then(|text| text.trim().parse().ok());
    number.ok_or_else(|| Refusal::Invalid(what, text.into()))
}
