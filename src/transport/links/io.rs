//! What the links are told, and what they ask for.

use crate::engine::{Engine, Input};
use crate::step::{NodeId, Peer, Secret};
use crate::wire::{Frame, Message, Note, Report, WireError, handshake::Protocol};
use std::{fmt::Arguments, net::SocketAddr};

/// Names an authenticated connection. Whoever owns the sockets chooses the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId(pub usize);

#[derive(Clone, Debug)]
pub struct DialFailure {
    /// The peer's host answered that nothing listens on the port.
    pub refused: bool,
    pub reason: String,
}

#[derive(Debug, PartialEq)]
pub enum LinkOutput {
    /// Ask Slurm for the node's address, and call `Links::resolved`.
    Resolve {
        peer: Peer,
        node: String,
    },
    /// Connect and shake hands, and call `Links::dial_succeeded` or `Links::dial_failed`. A peer has one dial
    /// at a time.
    Dial {
        peer: Peer,
        address: SocketAddr,
        secret: Secret,
    },
    AbortDial(Peer),
    /// `Links::next_frame` has frames for this connection.
    Write(Peer, ConnectionId),
    Close(Peer, ConnectionId),
    /// Send the frames through Slurm, and call `Links::relay_finished`.
    Relay {
        peer: Peer,
        node: String,
        secret: Secret,
        frames: Vec<Frame>,
    },
    /// Send the frames through Slurm to the node `via` of the peer's step, which has this name and passes them on.
    Detour {
        peer: Peer,
        via: NodeId,
        node: String,
        secret: Secret,
        frames: Vec<Frame>,
    },
    Event(LinkEvent),
}

/// What the engine, the user or the trace should learn about a peer.
#[derive(Debug, PartialEq)]
pub enum LinkEvent {
    Message(Peer, Message),
    /// A connection has been authenticated.
    Up(Peer),
    /// The last connection has closed.
    Down(Peer),
    /// The first dial of a series has failed, for this reason.
    DialFailed(Peer, String),
    /// Messages begin to go through Slurm.
    Relaying(Peer),
    /// The peer listens, since it has sent messages through Slurm, but it cannot be dialled.
    Blocked {
        peer: Peer,
        address: Option<SocketAddr>,
        reason: String,
    },
    /// The peer's slurmstepd no longer exists, and the link is forgotten.
    Gone(Peer),
    Incompatible {
        peer: Peer,
        ours: Protocol,
        theirs: Protocol,
    },
    /// The two cannot read each other's PMIx data. The link stays, for a step that has no use for PMIx.
    OtherLibpmix {
        peer: Peer,
        ours: u16,
        theirs: u16,
    },
    /// The peer has broken the protocol or a limit.
    Misbehaved(Peer, WireError),
}

impl LinkEvent {
    /// Writes the event's line of the trace, and returns the input that it makes for the engine of node `me`.
    pub fn into_input(self, me: Peer, engine: &Engine) -> Option<Input> {
        let name = |peer| engine.node_name(peer);
        // Two steps of a job may both be on one node.
        let trace = |peer: Peer, what: Arguments<'_>| {
            if peer.step == me.step {
                log::debug!("link to {}: {what}", name(peer));
            } else {
                log::debug!("link to {} of step {}: {what}", name(peer), peer.step);
            }
        };
        match self {
            Self::Message(peer, message) => return Some(Input::Message(peer, message)),
            Self::Up(peer) => {
                trace(peer, format_args!("up"));
                return Some(Input::PeerUp(peer));
            }
            Self::Down(peer) => trace(peer, format_args!("down")),
            Self::DialFailed(peer, reason) => trace(peer, format_args!("cannot connect: {reason}")),
            Self::Relaying(peer) => {
                trace(peer, format_args!("messages go through Slurm"));
                return Some(Input::Note(Note::ThroughSlurm));
            }
            Self::Blocked { peer, address, reason } => {
                trace(peer, format_args!("blocked: {reason}"));
                let place = address.map(|address| format!(" at {address} ({reason})"));
                let text = format!(
                    "{} cannot connect to {}{}; traffic goes through Slurm, which is slower",
                    name(me),
                    name(peer),
                    place.unwrap_or_else(|| format!(" ({reason})"))
                );
                return Some(Input::LinkBlocked(peer, Report::on("blocked links", text)));
            }
            Self::Gone(peer) => {
                trace(peer, format_args!("the node is gone"));
                return Some(Input::PeerGone(peer));
            }
            Self::Incompatible { peer, ours, theirs } => {
                let difference = difference(ours, theirs);
                return Some(Input::Fault(format!("{} refuses {}: {difference}", name(me), name(peer))));
            }
            Self::OtherLibpmix { peer, ours, theirs } => {
                return Some(Input::FaultIfUsed(format!(
                    "{} refuses {}: it has libpmix {theirs}, not {ours}; install one major version on all nodes",
                    name(me),
                    name(peer)
                )));
            }
            Self::Misbehaved(peer, error) => {
                return Some(Input::Fault(format!("{} sent {error} to {}", name(peer), name(me))));
            }
        }
        None
    }
}

fn difference(ours: Protocol, theirs: Protocol) -> String {
    if ours.wire != theirs.wire {
        format!(
            "it speaks Fenceline's wire version {}, not {}; install one release on all nodes",
            theirs.wire, ours.wire
        )
    } else {
        "its tree width, hierarchy or ring order differs; give all nodes the same settings".into()
    }
}
