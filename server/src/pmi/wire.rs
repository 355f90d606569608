//! The two wire formats of PMI.
//!
//! - Version 1 is a line, `cmd=NAME key=value ...`. A spawn is `mcmd=spawn`, one pair a line, and `endcmd`.
//! - Version 2 is a length in six characters, and then `cmd=NAME;key=value;...`, with `;;` for a semicolon.
//!
//! A client of version 2 opens with a line of version 1, so each message's format is told from its first bytes.

use memchr::{memchr, memmem};
use std::{fmt, mem};

pub const LONGEST_MESSAGE: usize = 1 << 20;
const LENGTH_CHARACTERS: usize = 6;
/// How the messages of version 1 start and end.
const LINE: (&[u8], &[u8]) = (b"cmd=", b"\n");
const LINES: (&[u8], &[u8]) = (b"mcmd=", b"\nendcmd\n");
/// In a line, these keys come last, and their values may hold anything.
const FREE_TEXT: [&[u8]; 2] = [b"value", b"message"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    One,
    Two,
}

pub type Field = (Vec<u8>, Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub version: Version,
    pub command: Vec<u8>,
    pub fields: Vec<Field>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadInput {
    Malformed(Version),
    TooLong,
}

impl fmt::Display for BadInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed(_) => f.write_str("a message is malformed"),
            Self::TooLong => write!(f, "a message is past the limit of {LONGEST_MESSAGE} bytes"),
        }
    }
}

impl Message {
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.fields.iter().find(|field| field.0 == key.as_bytes()).map(|field| &field.1[..])
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let fields = self.fields.iter().map(|(key, value)| (&key[..], &value[..]));
        for (key, value) in [(&b"cmd"[..], &self.command[..])].into_iter().chain(fields) {
            bytes.extend(key);
            bytes.push(b'=');
            for &byte in value {
                match (self.version, byte) {
                    // A client of version 2 can store a line break, which would end this message early.
                    (Version::One, b'\n') => bytes.push(b' '),
                    (Version::Two, b';') => bytes.extend(b";;"),
                    _ => bytes.push(byte),
                }
            }
            bytes.push(if self.version == Version::One { b' ' } else { b';' });
        }
        match self.version {
            Version::One => [&bytes[..bytes.len() - 1], b"\n"].concat(),
            Version::Two => [format!("{:<LENGTH_CHARACTERS$}", bytes.len()).as_bytes(), &bytes].concat(),
        }
    }
}

/// Cuts a stream into messages. After bad input it goes on with the next message that it can find.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    /// Where the next message starts.
    start: usize,
    /// This many of its bytes are known not to start its end.
    searched: usize,
    /// The end of a message that was too long, whose bytes are dropped until then.
    dropping_until: Option<&'static [u8]>,
}

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..mem::take(&mut self.start));
        self.buffer.extend(bytes);
    }

    /// `None` until more bytes have come.
    pub fn next_message(&mut self) -> Option<Result<Message, BadInput>> {
        if let Some(end) = self.dropping_until {
            let Some(length) = self.find(end) else {
                self.take(self.searched);
                return None;
            };
            self.take(length + end.len());
            self.dropping_until = None;
        }
        let rest = &self.buffer[self.start..];
        if let Some(format) = [LINE, LINES].into_iter().find(|(start, _)| rest.starts_with(start)) {
            return self.next_of_version_1(format);
        }
        let length = &rest[..rest.len().min(LENGTH_CHARACTERS)];
        let may_be_length = length.iter().all(|byte| matches!(byte, b' ' | b'0'..=b'9'));
        if LINE.0.starts_with(rest) || LINES.0.starts_with(rest) {
            return None;
        }
        if !may_be_length {
            self.take(memchr(b'\n', rest).map_or(rest.len(), |end| end + 1));
            return Some(Err(BadInput::Malformed(Version::One)));
        }
        let digits = length.trim_ascii().iter().take_while(|byte| byte.is_ascii_digit());
        let length =
            LENGTH_CHARACTERS + digits.fold(0, |number, digit| number * 10 + usize::from(digit - b'0'));
        if rest.len() < length {
            return None;
        }
        Some(message(Version::Two, fields_of_version_2(&self.take(length)[LENGTH_CHARACTERS..])))
    }

    fn next_of_version_1(&mut self, format: (&[u8], &'static [u8])) -> Option<Result<Message, BadInput>> {
        let found = self.find(format.1);
        if found.unwrap_or(self.searched) > LONGEST_MESSAGE {
            self.dropping_until = Some(format.1);
            return Some(Err(BadInput::TooLong));
        }
        let length = found?;
        let text = &self.take(length + format.1.len())[..length];
        let fields = if format == LINE {
            fields_of_line(text)
        } else {
            text[1..].split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).map(field).collect()
        };
        Some(message(Version::One, fields))
    }

    /// The distance from the start of the next message to `end`.
    fn find(&mut self, end: &[u8]) -> Option<usize> {
        let rest = &self.buffer[self.start..];
        let found = memmem::find(&rest[self.searched..], end).map(|place| self.searched + place);
        self.searched = found.unwrap_or(rest.len().saturating_sub(end.len() - 1));
        found
    }

    fn take(&mut self, length: usize) -> &[u8] {
        self.searched = 0;
        self.start += length;
        &self.buffer[self.start - length..self.start]
    }
}

fn message(version: Version, fields: Option<Vec<Field>>) -> Result<Message, BadInput> {
    let mut fields = fields.unwrap_or_default().into_iter();
    match fields.next() {
        Some((key, command)) if key == b"cmd" => Ok(Message { version, command, fields: fields.collect() }),
        _ => Err(BadInput::Malformed(version)),
    }
}

fn field(text: &[u8]) -> Option<Field> {
    let equals = memchr(b'=', text).filter(|&place| place > 0)?;
    Some((text[..equals].into(), text[equals + 1..].into()))
}

/// Nothing is escaped, so a word without `=` is taken for more of the value before it.
fn fields_of_line(line: &[u8]) -> Option<Vec<Field>> {
    let mut fields: Vec<Field> = Vec::new();
    for word in line.split(|&byte| byte == b' ') {
        let is_free = fields.last().is_some_and(|(key, _)| FREE_TEXT.contains(&&key[..]));
        match field(word) {
            Some(field) if !is_free => fields.push(field),
            _ if word.is_empty() && !is_free => {}
            _ => fields.last_mut()?.1.extend([b" ", word].concat()),
        }
    }
    Some(fields)
}

fn fields_of_version_2(text: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    let mut pair = Vec::new();
    let mut bytes = text.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        if byte != b';' || bytes.next_if_eq(&b';').is_some() {
            pair.push(byte);
        } else {
            fields.push(field(&mem::take(&mut pair))?);
        }
    }
    pair.trim_ascii().is_empty().then_some(fields)
}
