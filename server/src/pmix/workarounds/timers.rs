//! For a call with `PMIX_TIMEOUT`, libpmix has timers of its own that run on during the upcall, and free the
//! call when they fire. Answering after that corrupts its heap.
//!
//! | Upstream function | Versions | Fault |
//! |---|---|---|
//! | `pmix_server_connect` | 4.2.0 to 6.1.0 | Arms its timer after the upcall, and again for each local rank |
//! | `pmix_server_grpconstruct`, `pmix_server_grpdestruct` | 4.2.0 to 4.2.2 | The same for each local rank |
//! | `grp_timeout` | 4.2.0 to 4.2.2 | Crashes |
//! | `lost_connection` | 4.2.0 to 6.1.0 | Makes a fence's upcall with the timer still armed |
//!
//! A timer that is armed twice can make libevent loop for ever. There is no way around that, nor around the
//! crash, so slurmstepd is given the remedy to print.
//!
//! Tests: `libpmix_bugs::a_connects_answer_comes_after_libpmix_has_given_up_on_it`, and the others there.

use crate::version::Version;
use crate::{channel::send, pmix::server::Server};
use fenceline_common::channel::{KnownBug, Notice};
use fenceline_common::{step::Kind, step::Proc, step::ProcList};
use std::time::{Duration, Instant};

/// The engine's timeout is this much shorter than libpmix's, so that the engine has withdrawn the call and
/// answered before libpmix's timer fires.
const HEAD_START: Duration = Duration::from_millis(300);

/// How long libpmix keeps a call for its answer.
pub enum Lifetime {
    UntilAnswered,
    /// The timer fires no sooner than this. Only libpmix's own thread can tell that it has not.
    Until(Instant),
    /// The timer may fire at any moment after the upcall has returned.
    Unknown,
}

fn has_connect_bugs(version: Version) -> bool {
    version.is_among(Version(4, 2, 0), Version(6, 1, 0))
}

fn has_group_bugs(version: Version) -> bool {
    version.is_among(Version(4, 2, 0), Version(4, 2, 2))
}

fn times_out_by_itself(version: Version, kind: &Kind) -> bool {
    match kind {
        Kind::Fence | Kind::Disconnect | Kind::Barrier(_) | Kind::Ring => false,
        Kind::Connect => has_connect_bugs(version),
        Kind::Construct(_) | Kind::Destruct(_) => has_group_bugs(version),
    }
}

/// The time that the engine is given, so that its answer comes first.
pub fn engine_timeout(version: Version, kind: &Kind, timeout: Duration) -> Duration {
    if times_out_by_itself(version, kind) { timeout - HEAD_START } else { timeout }
}

/// Call during the upcall. `lost_member` is whether the loss of a rank has caused it.
pub fn lifetime(
    server: &Server,
    kind: &Kind,
    procs: &ProcList,
    timeout: Option<Duration>,
    lost_member: bool,
) -> Lifetime {
    let Some(timeout) = timeout.filter(|_| has_connect_bugs(server.libpmix.version)) else {
        return Lifetime::UntilAnswered;
    };
    match kind {
        Kind::Fence | Kind::Connect if lost_member => Lifetime::Unknown,
        Kind::Connect => {
            // libevent counts from when its loop woke, which was after the last member's call had come.
            let step = server.step.id;
            let passed = server.clients.time_since_last_data(|rank| procs.names(Proc { step, rank }));
            Lifetime::Until(Instant::now() + timeout.saturating_sub(passed))
        }
        _ => Lifetime::UntilAnswered,
    }
}

/// Call during the upcall of a collective that has a timeout.
pub fn warn_of_endless_loop(server: &Server, kind: &Kind, procs: &ProcList, timeout: Duration) {
    let step = server.step.id;
    let mut members = server.step.local_ranks().iter().filter(|&&rank| procs.names(Proc { step, rank }));
    if !times_out_by_itself(server.libpmix.version, kind) || members.nth(1).is_none() {
        return;
    }
    let (call, fixed) =
        if *kind == Kind::Connect { ("PMIx_Connect", "7") } else { ("a group's call", "4.2.3") };
    let remedy = format!(
        "this libpmix can loop for ever once several ranks of a node give PMIX_TIMEOUT to {call}: \
        leave the timeout out, or use libpmix {fixed} or later"
    );
    send(Notice::KnownBug(KnownBug::Spins(remedy, timeout)));
}

/// The crash comes before any upcall, so slurmstepd is given the remedy when the server starts.
pub fn warn_of_group_crash(version: Version) {
    if has_group_bugs(version) {
        let remedy = "this libpmix crashes if a group's PMIX_TIMEOUT passes: \
            if the job gives one, leave it out, or use libpmix 4.2.3 or later";
        send(Notice::KnownBug(KnownBug::Crashes(remedy.into())));
    }
}
