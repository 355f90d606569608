//! Every duration that shapes the server's behaviour, with its reason.

use std::time::Duration;

/// A client that has not sent its whole handshake after this time is refused.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
/// A release of libpmix that Fenceline does not know may have another handshake, whose end cannot be recognised.
/// What has arrived after this time is relayed as it is.
pub const UNKNOWN_HANDSHAKE_TIME: Duration = Duration::from_secs(2);
/// The pause before the next `accept` after one has failed, as it does when descriptors run out.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// The margin for two coarse clocks: the kernel's count of a socket's idle time, and the one that libevent reads.
pub const CLOCK_TICKS: Duration = Duration::from_millis(20);
/// On a shared file system, another node's slurmstepd may have made the directory as root, and not yet
/// changed its owner to the job's user. This is how long to wait for that.
pub const HANDOVER_TIME: Duration = Duration::from_secs(1);
/// A PMI barrier that has waited this long for a rank which is connected through PMIx will wait for ever. A task
/// that runs one kind of program after the other lags behind its neighbours by far less.
pub const PROTOCOL_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// When the tasks are first examined for an MPI program that does not connect. A short one runs for a few times this.
pub const FIRST_LOOK: Duration = Duration::from_millis(10);
/// The tasks' age doubles from one look to the next, up to this. A container has started by then.
pub const LAST_LOOK: Duration = Duration::from_secs(10);
/// A rank's recent CPU use is measured over this time. The kernel counts in hundredths of a second.
pub const CPU_SAMPLE_TIME: Duration = Duration::from_millis(250);
/// A rank gets this long to stop for a sample of its stack. One in disk wait never does.
pub const STOP_TIME: Duration = Duration::from_secs(2);
pub const STOP_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Tools can find a step after this time, or once a rank has connected. A shorter step leaves no file to remove.
pub const RENDEZVOUS_DELAY: Duration = Duration::from_secs(1);
/// A rank that polls for an answer sleeps many times in this time.
pub const POLLING_SAMPLE_TIME: Duration = Duration::from_millis(20);
