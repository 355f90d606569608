//! libpmix's `lost_connection` leaves a dead rank out of collectives at once, and tells of the death a moment
//! later. A fence in between would pass for complete. By then libpmix has shut the rank's socket down, which a
//! copy of the socket shows.
//!
//! Versions: 4.2.0 to 7.0.0. With any other release the server keeps no copies of the sockets.
//! Test: `lost_rank::a_death_that_libpmix_sees_together_with_the_last_arrival`.

use crate::pmix::server::Server;
use fenceline_common::step::{Proc, ProcList};

pub fn has_dropped_member(server: &Server, procs: &ProcList) -> bool {
    let step = server.step.id;
    server.step.local_ranks().len() > 1
        && server.clients.any_shut_down(|rank| procs.names(Proc { step, rank }))
}
