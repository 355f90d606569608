//! While a peer has no connection: calls it, and relays through Slurm meanwhile.

use super::link::{Address, Contact};
use super::{Links, News};
use crate::net::door::{BOTH_WAYS, HANDSHAKE_TIME, fresh_token};
use crate::net::{Event, ForwardError, connection::Connection, relay};
use crate::step::{Peer, limits};
use mio::Token;
use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

/// A host that is up answers a call sooner than this, unless a firewall drops it.
const UNANSWERED_CALL: Duration = Duration::from_millis(700);

impl Links {
    pub(super) fn work_around_outage(&mut self, peer: Peer, now: Instant) {
        let direct = self.door.is_some() && self.connections.len() < limits::CONNECTIONS;
        let Some(link) = self.links.get_mut(&peer).filter(|link| link.contact.is_some()) else { return };
        let errand = link.has_errand();
        // A neighbour is called once at the start; if it is not up yet, it calls when it is.
        let courtesy =
            (link.held && matches!(link.address, Address::Unasked)) || (link.relayed_to_us && !link.blocked);
        if errand {
            link.begin_outage(now, direct, self.firewall_seen);
            if link.gone_at().is_some_and(|at| at <= now) {
                self.forget(peer);
                return self.news.push_back(News::Gone(peer));
            }
        }
        let (dial, outage) =
            (link.dial, link.outage.as_ref().map(|outage| (outage.next_dial, outage.next_relay)));
        let (next_dial, next_relay) = outage.unwrap_or((now, now));
        if errand && !link.relaying && next_relay <= now {
            self.relay(peer);
        }
        match dial {
            Some((token, since)) if since + HANDSHAKE_TIME <= now => self.close(token, now, false),
            Some((token, since)) if since + UNANSWERED_CALL <= now && self.is_unanswered(token) => {
                self.blame_firewall(peer, "no answer")
            }
            None if direct && (errand || courtesy) && next_dial <= now => self.dial(peer, now),
            _ => {}
        }
        let Some(link) = self.links.get(&peer) else { return };
        let call =
            link.dial.into_iter().flat_map(|(_, since)| [since + UNANSWERED_CALL, since + HANDSHAKE_TIME]);
        let retries = link
            .outage
            .iter()
            .filter(|_| errand || courtesy)
            .flat_map(|outage| [outage.next_dial, outage.next_relay]);
        if let Some(next) =
            call.chain(retries).chain(link.gone_at().filter(|_| errand)).filter(|&at| at > now).min()
        {
            self.timers.set(peer, next);
        }
    }

    fn is_unanswered(&self, token: Token) -> bool {
        self.connections.get(&token).is_some_and(|(_, call)| call.stream.peer_addr().is_err())
    }

    fn dial(&mut self, peer: Peer, now: Instant) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        let Some((contact, port)) = link.contact.as_ref().zip(link.port()).filter(|(_, port)| *port != 0)
        else {
            return;
        };
        let ip = match link.address {
            Address::Known(ip) => ip,
            Address::Asked => return,
            Address::Unknown => return self.blame_firewall(peer, "Slurm knows no address for it"),
            Address::Unasked => {
                let (slurm, name) = (self.slurm.clone(), contact.name.clone());
                link.address = Address::Asked;
                return self
                    .resolver
                    .run(move |mailbox| mailbox.post(Event::Resolved(peer, slurm.address(&name))));
            }
        };
        let token = fresh_token();
        let call = || {
            let mut call = Connection::dial(
                SocketAddr::new(ip, port),
                self.identity.hello(peer, &contact.secret)?,
                contact.secret,
            )?;
            self.registry.register(&mut call.stream, token, BOTH_WAYS).map(|()| call)
        };
        match call() {
            Ok(call) => {
                link.dial = Some((token, now));
                self.connections.insert(token, (peer, call));
            }
            Err(error) => {
                self.blame_firewall(peer, &error.to_string());
                self.links.entry(peer).and_modify(|link| {
                    link.dial_failed(now, error.kind() == io::ErrorKind::ConnectionRefused)
                });
            }
        }
    }

    /// A call has failed. That is news only if the peer is known to be listening.
    pub(super) fn blame_firewall(&mut self, peer: Peer, why: &str) {
        let Some(link) = self.links.get_mut(&peer).filter(|link| link.relayed_to_us && !link.blocked) else {
            return;
        };
        (link.blocked, self.firewall_seen) = (true, true);
        let place = match (link.address, link.port()) {
            (Address::Known(ip), Some(port)) => format!(" at {}", SocketAddr::new(ip, port)),
            _ => String::new(),
        };
        self.news.push_back(News::Blocked(peer, format!("{place} ({why})")));
    }

    pub fn resolved(&mut self, peer: Peer, ip: Option<IpAddr>, now: Instant) {
        let link = self.link(peer);
        link.address = ip.map_or(Address::Unknown, Address::Known);
        if link.connections.is_empty() {
            self.dial(peer, now);
        }
    }

    fn relay(&mut self, peer: Peer) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        let Some(Contact { name, secret, .. }) = &link.contact else { return };
        let Ok(hello) = self.identity.hello(peer, secret) else { return };
        let batch = relay::seal(hello, secret, || link.outbox.next_frame(&mut link.inbox));
        let (slurm, name, socket) =
            (self.slurm.clone(), name.clone(), relay::socket_name(self.identity.job, peer.step));
        link.relaying = true;
        self.relays
            .run(move |mailbox| mailbox.post(Event::Relayed(peer, slurm.forward(&name, &socket, &batch))));
    }

    pub fn relayed(&mut self, peer: Peer, result: Result<(), ForwardError>, now: Instant) {
        if self.links.contains_key(&peer) {
            self.link(peer).relayed(now, result);
        }
    }
}
