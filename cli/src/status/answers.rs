//! Sends the requests, and listens for the nodes to call back.

use crate::slurm::Libslurm;
use anyhow::{Context, Result};
use fenceline::step::hostlist;
use fenceline::wire::{self, NodeStatus, StatusRequest};
use std::collections::HashMap;
use std::io::{self, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{ops::RangeInclusive, thread};

const READERS: usize = 16;
const READ_TIME: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: u64 = 16 << 20;

/// A random value that a node sends back, to show which request it answers.
type Token = [u8; 16];

/// A node's status, or why there is none.
pub type Answer = Result<NodeStatus, String>;

enum Event {
    Reply(Token, Vec<u8>),
    /// Slurm is done with a request, and names the nodes that it could not give it to.
    Forwarded(Token, Result<String>),
}

/// The request to one step.
struct StepRequest {
    token: Token,
    nodes: Vec<String>,
    answers: HashMap<String, Option<Answer>>,
    missing: usize,
    forwarded: bool,
    other_version: Option<u16>,
}

pub struct StatusClient {
    libslurm: Libslurm,
    host: String,
    port: u16,
    requests: Vec<StepRequest>,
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
        Ok(Self { libslurm, host, port: listener.local_addr()?.port(), requests: Vec::new(), events })
    }

    pub fn ask(&mut self, nodes: &[String], socket: String) -> Result<()> {
        let mut token = Token::default();
        getrandom::fill(&mut token)?;
        let request =
            StatusRequest { version: wire::VERSION, host: self.host.clone(), port: self.port, token };
        let request = [StatusRequest::PREFIX, &wire::encode(&request)].concat();
        let answers: HashMap<_, _> = nodes.iter().map(|node| (node.clone(), None)).collect();
        let (libslurm, sender) = (self.libslurm.clone(), self.events.0.clone());
        let list = nodes.to_vec();
        // The call gets a thread of its own, because one dead node blocks it for Slurm's MessageTimeout.
        thread::spawn(move || {
            sender.send(Event::Forwarded(token, libslurm.forward(&list, &socket, &request)))
        });
        let missing = answers.len();
        self.requests.push(StepRequest {
            token,
            nodes: nodes.into(),
            answers,
            missing,
            forwarded: false,
            other_version: None,
        });
        Ok(())
    }

    /// For each request, every node with its answer, in the order asked.
    pub fn collect(mut self, timeout: Duration) -> Result<Vec<Vec<(String, Answer)>>> {
        let deadline = Instant::now() + timeout;
        while self.requests.iter().any(|request| request.missing > 0) {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { break };
            let Ok(event) = self.events.1.recv_timeout(left) else { break };
            let (Event::Reply(token, _) | Event::Forwarded(token, _)) = &event;
            if let Some(request) = self.requests.iter_mut().find(|request| request.token == *token) {
                request.handle(event)?;
            }
        }
        let place = format!("{}:{}", self.host, self.port);
        Ok(self.requests.into_iter().map(|request| request.into_answers(timeout, &place)).collect())
    }
}

impl StepRequest {
    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Reply(_, bytes) => match wire::decode::<(u16, NodeStatus)>(&bytes) {
                Ok((wire::VERSION, status)) => self.record(&status.node.clone(), Ok(status)),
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
    fn record(&mut self, node: &str, answer: Answer) {
        if let Some(slot) = self.answers.get_mut(node).filter(|slot| !matches!(slot, Some(Ok(_)))) {
            if slot.is_none() {
                self.missing -= 1;
            }
            *slot = Some(answer);
        }
    }

    fn into_answers(mut self, timeout: Duration, place: &str) -> Vec<(String, Answer)> {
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

fn listen(port: u16) -> io::Result<TcpListener> {
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&addresses[..])
}

fn read_reply(mut stream: TcpStream) -> io::Result<Event> {
    let (mut token, mut answer) = (Token::default(), Vec::new());
    stream.set_read_timeout(Some(READ_TIME))?;
    stream.read_exact(&mut token)?;
    stream.take(LONGEST_ANSWER).read_to_end(&mut answer)?;
    Ok(Event::Reply(token, answer))
}
