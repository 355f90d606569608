//! Ranks connect here, and not to libpmix, which believes the uid that a client claims.
//!
//! The kernel says who owns each connection. The greeting of one of the owner's then goes on to libpmix
//! over a connection of our own, with the job's ids in it, so that ranks in a user namespace get in too.
//! What follows is either relayed, or passes directly once the rank's socket is handed over.

mod activity;
mod clients;
mod greeting;
mod owner;
mod relay;

pub use clients::Clients;
pub use owner::can_tell_owners;

use crate::channel::{fail, tell};
use crate::pmix::workarounds::serial_closes::SerialCloses;
use fenceline_common::channel::{LocalStep, Notice};
use fenceline_common::{Version, step::Rank, step::limits};
use greeting::{Greeting, Progress};
use mio::{Events, Interest, Poll, Token, Waker, unix::SourceFd};
use owner::SocketOwners;
use relay::Relay;
use std::{
    collections::{BTreeMap, HashMap},
    io::{self, ErrorKind, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

const LISTENER: Token = Token(0);
const WAKER: Token = Token(1);
const GREETING_TIME: Duration = Duration::from_secs(30);
/// A version that we have not seen may greet in another way. What has come by then is relayed as it is.
const UNKNOWN_GREETING_TIME: Duration = Duration::from_secs(2);
/// When descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const REFUSALS_LOGGED: u64 = 10;

pub struct Config<'a> {
    pub step: &'a LocalStep,
    pub version: Version,
    /// libpmix must see ranks' connections close one at a time.
    pub serial_closes: bool,
}

/// A connection whose greeting is still to come.
struct Caller {
    socket: TcpStream,
    greeting: Greeting,
    since: Instant,
}

pub struct Acceptor {
    poll: Poll,
    listener: TcpListener,
    owners: Option<SocketOwners>,
    /// Where libpmix listens.
    server: Option<SocketAddr>,
    namespace: String,
    ids: (u32, u32),
    version: Version,
    most_callers: usize,
    clients: Arc<Clients>,
    /// Tokens rise, so the first caller is the oldest.
    callers: BTreeMap<Token, Caller>,
    /// Our connections to libpmix whose ranks' sockets are yet to be handed over, by their addresses.
    stand_ins: HashMap<Token, SocketAddr>,
    relays: HashMap<Token, Relay>,
    closes: Option<SerialCloses<Token>>,
    last_token: usize,
    refusals: u64,
}

impl Acceptor {
    pub fn new(
        listener: TcpListener,
        socket_owners: Option<OwnedFd>,
        config: Config<'_>,
    ) -> io::Result<Self> {
        let Config { step, version, serial_closes } = config;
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
            clients.wake_on_departure(Waker::new(poll.registry(), WAKER)?);
        }
        Ok(Self {
            poll,
            listener,
            owners,
            server: None,
            namespace: step.namespace.clone(),
            ids: (step.uid, step.gid),
            version,
            most_callers: limits::UNAUTHENTICATED_CONNECTIONS + step.local_ranks().len(),
            clients: Arc::new(clients),
            callers: BTreeMap::new(),
            stand_ins: HashMap::new(),
            relays: HashMap::new(),
            closes: serial_closes.then(SerialCloses::default),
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

    /// Notes libpmix's address, and returns its URI with ours in that place.
    pub fn stand_before(&mut self, uri: &str) -> Result<String, String> {
        let parts =
            uri.rsplit_once("tcp4://").and_then(|(name, address)| Some((name, address.parse().ok()?)));
        let (name, server) =
            parts.ok_or_else(|| format!("libpmix listens at {uri}, which is not TCP over IPv4"))?;
        self.server = Some(server);
        Ok(format!("{name}tcp4://{}", self.listener.local_addr().map_err(|error| error.to_string())?))
    }

    pub fn start(mut self) -> io::Result<()> {
        let run = move || {
            let Err(error) = self.run();
            fail(format!("it cannot accept ranks: {error}"))
        };
        thread::Builder::new().name("acceptor".into()).spawn(run).map(drop)
    }

    fn run(&mut self) -> io::Result<std::convert::Infallible> {
        let (mut events, mut has_backlog) = (Events::with_capacity(256), false);
        loop {
            let greeting_due =
                self.next_greeting_due().map(|(_, at)| at.saturating_duration_since(Instant::now()));
            let timeout = if has_backlog { Some(ACCEPT_PAUSE) } else { greeting_due };
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                outcome => outcome?,
            }
            for event in &events {
                match event.token() {
                    LISTENER => has_backlog = true,
                    token if self.callers.contains_key(&token) => self.read_greeting(token),
                    token if self.relays.contains_key(&token) => self.relay(token),
                    // Whether libpmix refuses the rank or takes its socket, our own connection closes.
                    token if event.is_read_closed() => {
                        if let Some(stand_in) = self.stand_ins.remove(&token) {
                            self.clients.turn_away(stand_in);
                        }
                    }
                    _ => {}
                }
            }
            if has_backlog {
                has_backlog = self.accept_some()?;
            }
            while let Some((token, _)) = self.next_greeting_due().filter(|(_, at)| *at <= Instant::now()) {
                self.admit(token);
            }
            self.close_next();
        }
    }

    /// The oldest caller, and when its greeting is taken as it is.
    fn next_greeting_due(&self) -> Option<(Token, Instant)> {
        let (&token, oldest) = self.callers.first_key_value()?;
        Some((
            token,
            oldest.since + if self.version.is_seen() { GREETING_TIME } else { UNKNOWN_GREETING_TIME },
        ))
    }

    /// Takes a bounded number, so that a flood cannot hold up the ranks. Returns whether to try again after a pause.
    fn accept_some(&mut self) -> io::Result<bool> {
        for _ in 0..limits::UNAUTHENTICATED_CONNECTIONS {
            match self.listener.accept() {
                Ok((socket, from)) => self.check_caller(socket, from),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Ok(error.kind() != ErrorKind::WouldBlock),
            }
        }
        // Registering again brings the rest back.
        self.poll.registry().reregister(
            &mut SourceFd(&self.listener.as_raw_fd()),
            LISTENER,
            Interest::READABLE,
        )?;
        Ok(false)
    }

    fn check_caller(&mut self, socket: TcpStream, from: SocketAddr) {
        match self.owners.as_ref().map(|owners| owners.uid_of(from)) {
            // The caller has gone already.
            Some(None) => return,
            Some(Some(uid)) if uid != self.ids.0 && uid != 0 => {
                return self.refuse(&format!("uid {uid} is not the job's user"));
            }
            _ => {}
        }
        if self.callers.len() >= self.most_callers {
            self.callers.pop_first();
            self.refuse("too many callers are silent");
        }
        self.last_token += 1;
        let token = Token(self.last_token);
        let registered =
            socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true)).and_then(|()| {
                self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)
            });
        if registered.is_ok() {
            self.callers
                .insert(token, Caller { socket, greeting: Greeting::default(), since: Instant::now() });
        }
    }

    fn refuse(&mut self, why: &str) {
        self.refusals += 1;
        if self.refusals <= REFUSALS_LOGGED {
            eprintln!("refused a connection: {why}");
        }
    }

    fn read_greeting(&mut self, token: Token) {
        let Some(caller) = self.callers.get_mut(&token) else { return };
        match caller.greeting.read_from(&caller.socket) {
            Progress::Partial => {}
            Progress::Complete => self.admit(token),
            Progress::Closed => drop(self.callers.remove(&token)),
        }
    }

    fn admit(&mut self, token: Token) {
        let Some(Caller { socket, mut greeting, .. }) = self.callers.remove(&token) else { return };
        let client = greeting.vouch(&self.namespace, self.ids);
        // Only the kernel's word can stand in for a greeting that we cannot read.
        if client.is_none() && (self.version.is_seen() || self.owners.is_none()) {
            return self.refuse("it is no rank of this step");
        }
        if let Some(version) =
            client.and_then(|(_, version)| version).filter(|its| its.major() != self.version.major())
            && let Some(warning) = self.clients.note_other_major(version, self.version)
        {
            tell(Notice::WarningOnError(warning));
        }
        let rank = client.map(|(rank, _)| rank).filter(|_| self.version.is_seen());
        if let Err(error) = self.forward(token, socket, rank, greeting.bytes()) {
            self.refuse(&format!("libpmix cannot be reached: {error}"));
        }
    }

    /// `rank` is given if libpmix's end of the connection is to be looked for.
    fn forward(
        &mut self,
        token: Token,
        client: TcpStream,
        rank: Option<Rank>,
        greeting: &[u8],
    ) -> io::Result<()> {
        let registry = self.poll.registry();
        registry.deregister(&mut SourceFd(&client.as_raw_fd()))?;
        self.clients.activity.watch(&client)?;
        let stand_in = TcpStream::connect(self.server.ok_or(ErrorKind::AddrNotAvailable)?)?;
        let address = stand_in.local_addr()?;
        stand_in.set_nodelay(true)?;
        let (client, stand_in) = (Arc::new(client), Arc::new(stand_in));
        registry.register(
            &mut SourceFd(&stand_in.as_raw_fd()),
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        if let Some(rank) = rank {
            self.clients.expect(rank, client.clone(), stand_in.clone(), address);
        }
        if self.clients.hands_over {
            self.stand_ins.insert(token, address);
            return (&*stand_in).write_all(greeting);
        }
        stand_in.set_nonblocking(true)?;
        registry.register(
            &mut SourceFd(&client.as_raw_fd()),
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        self.relays.insert(token, Relay::new(client, stand_in, address, greeting));
        Ok(())
    }

    fn relay(&mut self, token: Token) {
        let Some(relay) = self.relays.get_mut(&token) else { return };
        match (relay.pump(), &mut self.closes) {
            (relay::State::Open, _) => {}
            (relay::State::RankClosed, Some(closes)) if self.clients.is_connected(relay.address) => {
                closes.push(token)
            }
            _ => self.drop_relay(token),
        }
    }

    fn drop_relay(&mut self, token: Token) {
        if let Some(relay) = self.relays.remove(&token) {
            self.clients.forget_pending(relay.address);
        }
    }

    fn close_next(&mut self) {
        while let Some(token) = self.closes.as_ref().and_then(SerialCloses::current) {
            match self.relays.get(&token) {
                Some(relay) if self.clients.is_connected(relay.address) => return relay.pass_on_close(),
                _ => self.drop_relay(token),
            }
            if let Some(closes) = &mut self.closes {
                closes.finish_current();
            }
        }
    }
}
