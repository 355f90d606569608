//! The limits on what a job or a peer can make a root daemon hold. `docs/security.md` lists them.

const MIB: u64 = 1 << 20;

/// One message between nodes. Less `HEADER_BYTES`, it bounds one rank's data in a direct modex.
pub const FRAME_BYTES: u64 = 256 * MIB;
/// The part of a message that is not rank data.
pub const HEADER_BYTES: u64 = 16 * MIB;
/// All nodes' data in one collective. libpmix counts a reply's bytes in 32 bits.
pub const COLLECTIVE_BYTES: u64 = 2048 * MIB;
/// Collectives that other nodes have entered and this one has not, with their early chunks, stall monitors,
/// refusals and held messages.
pub const EARLY_ROUNDS: usize = 65_536;
/// What all of those hold together.
pub const EARLY_BYTES: u64 = 2048 * MIB;
/// Requests from other nodes that wait here for a rank's data or for a name.
pub const WAITING_REQUESTS: usize = 1 << 20;
/// The keys and values of the requests for names among those.
pub const WAITING_NAME_BYTES: u64 = 64 * MIB;
/// What a node keeps of the descriptions of the job's other steps.
pub const OTHER_STEPS_BYTES: u64 = 256 * MIB;
/// Other steps whose end a node remembers.
pub const ENDED_STEPS: usize = 1 << 20;
/// Connections that have not yet proved themselves, on each listener.
pub const UNAUTHENTICATED_CONNECTIONS: usize = 256;
/// Proved connections of one slurmstepd. Traffic for further peers goes through Slurm.
pub const CONNECTIONS: usize = 4096;
/// Peers that one slurmstepd keeps a link's state for.
pub const PEERS: usize = 65_536;
/// What has come of unfinished frames, on all of a slurmstepd's links together.
pub const UNFINISHED_BYTES: u64 = 2048 * MIB;
/// Unfinished deliveries from Slurm, which the job's owner can send without the secret.
pub const FORWARDED_BYTES: usize = 1056 << 20;
/// Messages that one peer has yet to take or acknowledge.
pub const QUEUED_MESSAGES: usize = 1 << 21;
/// What those messages hold. It is twice a collective's data, all of which may be for one peer.
pub const QUEUED_BYTES: u64 = 4096 * MIB;
/// Batches that wait to go through a third node, or to be passed on for others. Further ones are dropped, and
/// their senders try again.
pub const QUEUED_DETOURS: usize = 16;
/// Calls of one kind that wait for srun or the controller; further ones are refused, and reports dropped.
pub const QUEUED_CALLS: usize = 4096;
/// Answers to gets that a node keeps for others; it keeps no more.
pub const SNAPSHOT_BYTES: u64 = 64 * MIB;
/// Nodes that one report describes; it counts the rest.
pub const REPORTED_NODES: usize = 64;
/// Collectives in the longest cycle of waits that is found.
pub const CYCLE_LENGTH: usize = 1024;
/// Ranks of one step.
pub const RANKS: u32 = 1 << 24;
/// The names that one step has published, with their values.
pub const NAME_BYTES: u64 = 8 * MIB;
/// One event's information, and one call's log text.
pub const EVENT_BYTES: usize = 1 << 20;
/// The arguments and environments of one spawn. They reach the nodes in one variable.
pub const SPAWN_BYTES: usize = 102_400;
/// Calls of a node's ranks that wait for their answers.
pub const PENDING_CALLS: usize = 1 << 21;
/// What those calls hold.
pub const PENDING_CALL_BYTES: u64 = 4096 * MIB;
/// Messages that the node's PMIx server has yet to read.
pub const SERVER_QUEUE_BYTES: u64 = 4096 * MIB;
/// Local ranks' data that a node keeps for when its PMIx server has ended; it keeps no more.
pub const SAVED_BYTES: u64 = 2048 * MIB;
/// Requests for stacks or ranks' details that a node works on; further ones get an empty answer.
pub const SURVEYS: usize = 8;
/// The different stacks in one answer. The ranks of further ones are listed as not sampled.
pub const STACKS_BYTES: u64 = 2 * MIB;
/// Frames of one stack.
pub const STACK_FRAMES: usize = 128;
