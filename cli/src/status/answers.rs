//! Sends the requests, and listens for the nodes to call back.

use crate::slurm::{Libslurm, listen};
use anyhow::{Context, Result};
use fenceline::step::hostlist;
use fenceline::wire::{
    self, InspectRequest, NodeStatus, StatusRequest, SurveySubject, inspection::Inspection,
};
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{ops::RangeInclusive, thread};

const READERS: usize = 16;
const READ_TIME: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: u64 = 16 << 20;

/// A random value that a node sends back, to show which request it answers.
type Token = [u8; 16];

/// A node's reply, or why there is none.
pub type Answer<T> = Result<T, String>;
/// Every node that was asked, with its answer.
pub type Answers<T> = Vec<(String, Answer<T>)>;

pub trait Reply: DeserializeOwned {
    fn node(&self) -> &str;
}

impl Reply for NodeStatus {
    fn node(&self) -> &str {
        &self.node
    }
}

impl Reply for (String, Inspection) {
    fn node(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Copy)]
pub enum Question {
    Status,
    /// The node has this long for it.
    Survey(SurveySubject, Duration),
}

enum Event {
    Reply(Token, Vec<u8>),
    /// Slurm is done with a request, and names the nodes that it could not give it to.
    Forwarded(Token, Result<String>),
}

/// The request to one step.
struct StepRequest<T> {
    token: Token,
    nodes: Vec<String>,
    answers: HashMap<String, Option<Answer<T>>>,
    missing: usize,
    forwarded: bool,
    other_version: Option<u16>,
}

pub struct StatusClient {
    libslurm: Libslurm,
    host: String,
    port: u16,
    events: (Sender<Event>, Receiver<Event>),
}

impl StatusClient {
    pub fn open(libslurm: Libslurm, host: String, ports: Option<RangeInclusive<u16>>) -> Result<Self> {
        let listener = match ports {
            None => listen(0).context("cannot listen for the nodes' answers")?,
            Some(mut ports) => {
                ports.find_map(|port| listen(port).ok()).context("no port of SrunPortRange is free")?
            }
        };
        let events = mpsc::channel();
        for _ in 0..READERS {
            let (listener, sender) = (listener.try_clone()?, events.0.clone());
            thread::spawn(move || {
                listener.incoming().flatten().flat_map(read_reply).try_for_each(|event| sender.send(event))
            });
        }
        Ok(Self { libslurm, host, port: listener.local_addr()?.port(), events })
    }

    fn send<T>(&self, question: Question, nodes: &[String], socket: String) -> Result<StepRequest<T>> {
        let mut token = Token::default();
        getrandom::fill(&mut token)?;
        let request =
            StatusRequest { version: wire::VERSION, host: self.host.clone(), port: self.port, token };
        let request = match question {
            Question::Status => [StatusRequest::PREFIX, &wire::encode(&request)].concat(),
            Question::Survey(subject, time) => {
                let request = InspectRequest { reply_to: request, subject, time };
                [InspectRequest::PREFIX, &wire::encode(&request)].concat()
            }
        };
        let answers: HashMap<_, _> = nodes.iter().map(|node| (node.clone(), None)).collect();
        let (libslurm, sender) = (self.libslurm.clone(), self.events.0.clone());
        let list = nodes.to_vec();
        // The call gets a thread of its own, because one dead node blocks it for Slurm's MessageTimeout.
        if !list.is_empty() {
            thread::spawn(move || {
                sender.send(Event::Forwarded(token, libslurm.forward(&list, &socket, &request)))
            });
        }
        let missing = answers.len();
        Ok(StepRequest {
            token,
            nodes: nodes.into(),
            answers,
            missing,
            forwarded: false,
            other_version: None,
        })
    }

    /// Each of `steps` is some of a step's nodes, and its socket on them. The answers are in the same order.
    pub fn ask<T: Reply>(
        &self,
        question: Question,
        steps: impl IntoIterator<Item = (Vec<String>, String)>,
        timeout: Duration,
    ) -> Result<Vec<Answers<T>>> {
        let requests = steps.into_iter().map(|(nodes, socket)| self.send(question, &nodes, socket));
        let mut requests = requests.collect::<Result<Vec<_>>>()?;
        let deadline = Instant::now() + timeout;
        while requests.iter().any(|request| request.missing > 0) {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { break };
            let Ok(event) = self.events.1.recv_timeout(left) else { break };
            let (Event::Reply(token, _) | Event::Forwarded(token, _)) = &event;
            if let Some(request) = requests.iter_mut().find(|request| request.token == *token) {
                request.handle(event)?;
            }
        }
        let place = format!("{}:{}", self.host, self.port);
        Ok(requests.into_iter().map(|request| request.into_answers(timeout, &place)).collect())
    }
}

impl<T: Reply> StepRequest<T> {
    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Reply(_, bytes) => match wire::decode::<(u16, T)>(&bytes) {
                Ok((wire::VERSION, reply)) => self.record(&String::from(reply.node()), Ok(reply)),
                _ => self.other_version = version_of(&bytes).filter(|&version| version != wire::VERSION),
            },
            Event::Forwarded(_, failed) => {
                self.forwarded = true;
                for node in hostlist::expand(&failed?).unwrap_or_default() {
                    const WHY: &str = "Slurm found no Fenceline server there: the step uses another --mpi, \
                        is starting or ending, or the node is down";
                    self.record(&node, Err(WHY.into()));
                }
            }
        }
        Ok(())
    }

    /// Slurm may report a failure for a request that it did deliver, so a status always wins.
    fn record(&mut self, node: &str, answer: Answer<T>) {
        if let Some(slot) = self.answers.get_mut(node).filter(|slot| !matches!(slot, Some(Ok(_)))) {
            if slot.is_none() {
                self.missing -= 1;
            }
            *slot = Some(answer);
        }
    }

    fn into_answers(mut self, timeout: Duration, place: &str) -> Answers<T> {
        let seconds = timeout.as_secs();
        let why = match self.other_version {
            Some(version) => {
                format!("an answer had wire version {version}, and this command has {}", wire::VERSION)
            }
            None if self.forwarded => {
                format!("silent for {seconds} s: slurmstepd is stuck, or cannot reach {place}")
            }
            None => format!("silent for {seconds} s, and Slurm is still trying to deliver the request"),
        };
        let with_answer = |node: String| {
            let answer = self.answers.remove(&node)?.unwrap_or_else(|| Err(why.clone()));
            Some((node, answer))
        };
        self.nodes.into_iter().filter_map(with_answer).collect()
    }
}

/// Reads the wire version of an answer that cannot be decoded. Every version puts it in the first one to three
/// bytes.
fn version_of(answer: &[u8]) -> Option<u16> {
    (1..=3).find_map(|length| wire::decode(answer.get(..length)?).ok())
}

fn read_reply(mut stream: TcpStream) -> io::Result<Event> {
    let (mut token, mut answer) = (Token::default(), Vec::new());
    stream.set_read_timeout(Some(READ_TIME))?;
    stream.read_exact(&mut token)?;
    stream.take(LONGEST_ANSWER).read_to_end(&mut answer)?;
    Ok(Event::Reply(token, answer))
}
