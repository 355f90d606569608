//! Hosts libpmix's server. It meets the rest of the code only through the engine's inputs and outputs.

mod answers;
mod buffer;
mod describe;
mod dictionary;
mod environment;
mod fence_data;
mod front_door;
mod heap;
mod info;
mod libevent;
mod library;
mod loan;
mod namespace;
mod packed;
mod repeats;
mod server;
mod single_file;
mod sockets;
mod store;
mod tickets;
mod topology;
mod upcalls;
mod version;

pub use describe::Description;
pub use library::Libpmix;
pub use loan::Loan;
pub use namespace::namespace_of;
pub use server::{Server, ServerConfig};
pub use version::Version;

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
