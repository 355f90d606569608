//! The PMIx server of one step on one node. It runs as the job's user, and holds libpmix and everything
//! that parses what a rank sends. `docs/architecture.md` shows how it fits with slurmstepd.

mod acceptor;
mod channel;
mod cleanup;
mod clients;
mod crash;
mod descriptors;
mod durations;
mod heap;
mod inspect;
mod pmi;
mod pmix;
mod process;
mod process_map;
mod rendezvous;
mod scratch;
mod serve;
mod singletons;
mod stacks;
mod store;
mod topology;
mod trial;
mod version;

pub use cleanup::remove_leftovers;
pub use pmix::library::Libpmix;
pub use serve::serve;
pub use stacks::serve_request as sample_stacks;
pub use topology::discover_as_xml;
pub use trial::try_library;

/// libpmix's and hwloc's C interface, from their headers.
#[allow(
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    dead_code,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/pmix.rs"));

    // The header spells these as expressions, which bindgen does not follow.
    pub const RANK_UNDEF: u32 = u32::MAX;
    pub const RANK_WILDCARD: u32 = u32::MAX - 1;
    pub const RANK_LOCAL_NODE: u32 = u32::MAX - 2;
    pub const RANK_LOCAL_PEERS: u32 = u32::MAX - 4;
}
