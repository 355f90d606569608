//! Ranks connect here, and not to libpmix, which believes the uid that a client claims.
//!
//! The acceptor asks the kernel who owns each connection. If it is the job's user, the acceptor opens an
//! upstream connection to libpmix and forwards the rank's handshake, with the job's ids written into it so that
//! ranks in a user namespace get in too. After that the rank's socket is handed over to libpmix (see
//! [`crate::clients`]), or its bytes are relayed.

mod handshake;
pub mod owner;
mod relay;

use crate::channel::{fail, send};
use crate::clients::{Clients, ConnectionId};
use crate::descriptors::{self, HANDOVERS_AT_ONCE};
use crate::durations::{ACCEPT_PAUSE, HANDSHAKE_TIME, UNKNOWN_HANDSHAKE_TIME};
use crate::pmix::workarounds::{serial_closes::SerialCloses, tool_closes::ToolConnections};
use crate::version::Version;
use fenceline_common::channel::{LocalStep, Notice};
use fenceline_common::{step::Rank, step::limits};
use handshake::{Caller, Handshake, Progress};
use mio::{Events, Interest, Poll, Token, Waker, unix::SourceFd};
use owner::SocketOwners;
use relay::Relay;
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    io::{self, ErrorKind, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
    thread,
    time::Instant,
};

const LISTENER: Token = Token(0);
const WAKER: Token = Token(1);
const REFUSALS_LOGGED: u64 = 10;

pub struct Config<'a> {
    pub step: &'a LocalStep,
    pub version: Version,
    /// libpmix must see ranks' connections close one at a time.
    pub serial_closes: bool,
    /// Whether tools from outside the step may connect.
    pub admits_tools: bool,
}

/// A connection whose handshake is still to come.
struct PendingClient {
    socket: TcpStream,
    handshake: Handshake,
    since: Instant,
}

pub struct Acceptor {
    poll: Poll,
    listener: TcpListener,
    owners: Option<SocketOwners>,
    /// Where libpmix listens.
    server: Option<SocketAddr>,
    namespace: String,
    node: String,
    ids: (u32, u32),
    version: Version,
    local_ranks: usize,
    admits_tools: bool,
    clients: Arc<Clients>,
    /// Tokens only increase, so the first entry is the oldest.
    pending: BTreeMap<Token, PendingClient>,
    /// Connections whose handshakes have come, and that wait for their turn with libpmix.
    queued: VecDeque<(Token, PendingClient)>,
    /// Upstream connections whose ranks' sockets are yet to be handed over. Each is kept open until libpmix has
    /// closed its end, since closing it here would take that event with it.
    awaiting_handover: HashMap<Token, (ConnectionId, Arc<TcpStream>)>,
    relays: HashMap<Token, Relay>,
    closes: Option<SerialCloses<Token>>,
    tool_connections: ToolConnections,
    last_token: usize,
    refusals: u64,
}

impl Acceptor {
    pub fn new(
        listener: TcpListener,
        socket_owners: Option<OwnedFd>,
        config: Config<'_>,
    ) -> io::Result<Self> {
        let Config { step, version, serial_closes, admits_tools } = config;
        let poll = Poll::new()?;
        listener.set_nonblocking(true)?;
        poll.registry().register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
        let address = listener.local_addr()?;
        let owners = socket_owners.and_then(|socket| SocketOwners::new(socket, address));
        if owners.is_none() {
            eprintln!(
                "the kernel does not tell who owns a connection (tcp_diag), so only the namespace's name guards the step"
            );
        }
        let mut clients = Clients::new(version.is_seen() && !serial_closes)?;
        if serial_closes {
            clients.wake_on_disconnect(Waker::new(poll.registry(), WAKER)?);
        }
        // A tool knows no secret of the step, so only the kernel can vouch for it.
        let admits_tools = admits_tools && owners.is_some();
        Ok(Self {
            admits_tools,
            poll,
            listener,
            owners,
            server: None,
            namespace: step.namespace.clone(),
            node: step.node_name().into(),
            ids: (step.uid, step.gid),
            version,
            local_ranks: step.local_ranks().len(),
            clients: Arc::new(clients),
            pending: BTreeMap::new(),
            queued: VecDeque::new(),
            awaiting_handover: HashMap::new(),
            relays: HashMap::new(),
            closes: serial_closes.then(SerialCloses::default),
            tool_connections: ToolConnections::new(version, step.local_ranks().len()),
            last_token: WAKER.0,
            refusals: 0,
        })
    }

    pub fn listener(&self) -> &TcpListener {
        &self.listener
    }

    pub fn clients(&self) -> Arc<Clients> {
        self.clients.clone()
    }

    /// Takes libpmix's address from its URI, and returns the URI with the acceptor's address in its place.
    pub fn redirect_uri(&mut self, uri: &str) -> Result<String, String> {
        let parts =
            uri.rsplit_once("tcp4://").and_then(|(name, address)| Some((name, address.parse().ok()?)));
        let (name, server) =
            parts.ok_or_else(|| format!("libpmix listens at {uri}, which is not TCP over IPv4"))?;
        self.server = Some(server);
        Ok(format!("{name}tcp4://{}", self.listener.local_addr().map_err(|error| error.to_string())?))
    }

    pub fn start(mut self) -> io::Result<()> {
        descriptors::check_limit(self.local_ranks, self.clients.hands_over)?;
        let run = move || {
            let Err(error) = self.run();
            fail(format!("it cannot accept ranks: {error}"))
        };
        thread::Builder::new().name("acceptor".into()).spawn(run).map(drop)
    }

    fn run(&mut self) -> io::Result<std::convert::Infallible> {
        let mut events = Events::with_capacity(256);
        let mut has_backlog = false;
        loop {
            let handshake_due =
                self.next_handshake_deadline().map(|(_, at)| at.saturating_duration_since(Instant::now()));
            let timeout = if has_backlog { Some(ACCEPT_PAUSE) } else { handshake_due };
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                outcome => outcome?,
            }
            for event in &events {
                match event.token() {
                    LISTENER => has_backlog = true,
                    token if self.pending.contains_key(&token) => self.read_handshake(token),
                    token if self.relays.contains_key(&token) => self.relay(token),
                    // Whether libpmix refuses the rank or takes its socket, the upstream connection closes.
                    token if event.is_read_closed() => {
                        if let Some((id, _)) = self.awaiting_handover.remove(&token) {
                            self.clients.pass_on_refusal(id);
                        }
                    }
                    _ => {}
                }
            }
            if has_backlog {
                has_backlog = self.accept_some()?;
            }
            while let Some((token, _)) =
                self.next_handshake_deadline().filter(|(_, at)| *at <= Instant::now())
            {
                self.enqueue(token);
            }
            while self.awaiting_handover.len() < HANDOVERS_AT_ONCE
                && let Some((token, client)) = self.queued.pop_front()
            {
                self.admit(token, client);
            }
            self.close_next();
        }
    }

    /// The oldest pending client, and the time at which the wait for the rest of its handshake ends.
    fn next_handshake_deadline(&self) -> Option<(Token, Instant)> {
        let (&token, oldest) = self.pending.first_key_value()?;
        Some((
            token,
            oldest.since + if self.version.is_seen() { HANDSHAKE_TIME } else { UNKNOWN_HANDSHAKE_TIME },
        ))
    }

    /// Accepts a bounded number of connections, so that a flood of them cannot hold up the ranks. Returns whether
    /// to try again after a pause.
    fn accept_some(&mut self) -> io::Result<bool> {
        for _ in 0..limits::UNAUTHENTICATED_CONNECTIONS {
            match self.listener.accept() {
                Ok((socket, from)) => self.check_owner(socket, from),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Ok(error.kind() != ErrorKind::WouldBlock),
            }
        }
        // The listener is edge-triggered. Registering it again raises an event for the connections that are left.
        self.poll.registry().reregister(
            &mut SourceFd(&self.listener.as_raw_fd()),
            LISTENER,
            Interest::READABLE,
        )?;
        Ok(false)
    }

    fn check_owner(&mut self, socket: TcpStream, from: SocketAddr) {
        match self.owners.as_ref().map(|owners| owners.uid_of(from)) {
            // The client has closed its socket already.
            Some(None) => return,
            Some(Some(uid)) if uid != self.ids.0 && uid != 0 => {
                return self.refuse(&format!("uid {uid} is not the job's user"));
            }
            _ => {}
        }
        if self.pending.len() >= limits::UNAUTHENTICATED_CONNECTIONS + self.local_ranks {
            self.pending.pop_first();
            self.refuse("too many callers are silent");
        }
        let socket = descriptors::move_above_libpmixs(socket, self.local_ranks);
        self.last_token += 1;
        let token = Token(self.last_token);
        let registered =
            socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true)).and_then(|()| {
                self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)
            });
        if registered.is_ok() {
            self.pending.insert(
                token,
                PendingClient { socket, handshake: Handshake::default(), since: Instant::now() },
            );
        }
    }

    fn refuse(&mut self, why: &str) {
        self.refusals += 1;
        if self.refusals <= REFUSALS_LOGGED {
            eprintln!("refused a connection: {why}");
        }
    }

    fn read_handshake(&mut self, token: Token) {
        let Some(client) = self.pending.get_mut(&token) else { return };
        match client.handshake.read_from(&client.socket) {
            Progress::Partial => {}
            Progress::Complete => self.enqueue(token),
            Progress::Closed => drop(self.pending.remove(&token)),
        }
    }

    fn enqueue(&mut self, token: Token) {
        self.queued.extend(self.pending.remove_entry(&token));
    }

    fn admit(&mut self, token: Token, PendingClient { socket, mut handshake, .. }: PendingClient) {
        let client = handshake.authenticate(&self.namespace, self.ids);
        // An unreadable handshake is passed on only to an unknown release of libpmix, and only if the kernel has
        // confirmed the connection's owner.
        if client.is_none() && (self.version.is_seen() || self.owners.is_none()) {
            return self.refuse("it is no rank of this step");
        }
        let (caller, version) = client.unzip();
        if caller == Some(Caller::Tool) && !self.admits_tools {
            return self.refuse("it is a tool, and this step admits none");
        }
        if let Some(version) = version.flatten().filter(|its| its.major() != self.version.major())
            && matches!(caller, Some(Caller::Rank(_)))
            && let Some(warning) = self.clients.record_version_mismatch(version, self.version)
        {
            send(Notice::WarningOnError(warning));
        }
        let rank = match caller {
            Some(Caller::Rank(rank) | Caller::ToolAsRank(rank)) if self.version.is_seen() => Some(rank),
            _ => None,
        };
        // libpmix would count both as the rank, and their collectives would wait for ever.
        if let Some(rank) = rank.filter(|&rank| self.clients.is_live(rank)) {
            return send(Notice::Warning(format!(
                "a second process tried to connect as rank {rank} on {}, and was refused; to run an MPI program from a \
                rank, use srun, or unset the PMI_, PMIX_ and SLURM_ variables",
                self.node
            )));
        }
        // libpmix does not say when a tool's handshake is over, so a tool's bytes are always relayed.
        let rank = rank.filter(|_| matches!(caller, Some(Caller::Rank(_))));
        if let Err(error) = self.forward(token, socket, rank, handshake.bytes()) {
            self.refuse(&format!("libpmix cannot be reached: {error}"));
        }
        if let (Some(Caller::ToolAsRank(_)), Some(relay)) = (caller, self.relays.get(&token)) {
            self.tool_connections.keep_open(relay.upstream.clone());
        }
    }

    /// Opens the upstream connection and sends the handshake. With a `rank`, [`Clients`] tracks the connection.
    fn forward(
        &mut self,
        token: Token,
        client: TcpStream,
        rank: Option<Rank>,
        handshake: &[u8],
    ) -> io::Result<()> {
        let registry = self.poll.registry();
        registry.deregister(&mut SourceFd(&client.as_raw_fd()))?;
        self.clients.activity.watch(&client)?;
        let upstream = TcpStream::connect(self.server.ok_or(ErrorKind::AddrNotAvailable)?)?;
        let upstream = descriptors::move_above_libpmixs(upstream, self.local_ranks);
        upstream.set_nodelay(true)?;
        let client = Arc::new(client);
        let upstream = Arc::new(upstream);
        registry.register(
            &mut SourceFd(&upstream.as_raw_fd()),
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        let id = rank.map(|rank| ConnectionId { rank, serial: token.0 });
        if let Some(id) = id {
            self.clients.add_pending(id, client.clone(), upstream.clone());
            if self.clients.hands_over {
                self.awaiting_handover.insert(token, (id, upstream.clone()));
                return (&*upstream).write_all(handshake);
            }
        }
        upstream.set_nonblocking(true)?;
        registry.register(
            &mut SourceFd(&client.as_raw_fd()),
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        self.relays.insert(token, Relay::new(client, upstream, id, handshake));
        Ok(())
    }

    fn relay(&mut self, token: Token) {
        let Some(relay) = self.relays.get_mut(&token) else { return };
        match (relay.pump(), &mut self.closes) {
            (relay::State::Open, _) => {}
            (relay::State::RankClosed, Some(closes))
                if relay.id.is_some_and(|id| self.clients.is_connected(id)) =>
            {
                closes.push(token)
            }
            _ => self.drop_relay(token),
        }
    }

    fn drop_relay(&mut self, token: Token) {
        if let Some(id) = self.relays.remove(&token).and_then(|relay| relay.id) {
            self.clients.forget_pending(id);
        }
    }

    /// Shows libpmix the oldest closed connection that it has not yet reported as lost.
    fn close_next(&mut self) {
        while let Some(token) = self.closes.as_ref().and_then(SerialCloses::current) {
            match self.relays.get(&token) {
                Some(relay) if relay.id.is_some_and(|id| self.clients.is_connected(id)) => {
                    return relay.pass_on_close();
                }
                _ => self.drop_relay(token),
            }
            if let Some(closes) = &mut self.closes {
                closes.finish_current();
            }
        }
    }
}
