//! libpmix's calls into its host. Each copies its arguments, stores its callback under a ticket, sends
//! slurmstepd a request, and returns. They run on libpmix's thread, where no blocking PMIx call
//! may be made.

pub mod clients;
mod collectives;
mod events;
mod groups;
mod modex;
mod names;
mod query;
mod spawn;
mod tools;

use crate::sys;

/// The table of upcalls. libpmix copies as many slots as its own version has, so empty ones follow ours.
#[repr(C)]
pub struct Table {
    pub slots: sys::pmix_server_module_t,
    later_slots: [usize; 64],
}

/// libpmix answers `PMIX_ERR_NOT_SUPPORTED` for an empty slot.
pub fn table() -> Table {
    let slots = sys::pmix_server_module_t {
        client_connected: Some(clients::connected),
        client_finalized: Some(clients::finalized),
        abort: Some(clients::abort),
        tool_connected: Some(tools::connected),
        job_control: Some(tools::control_job),
        fence_nb: Some(collectives::fence),
        connect: Some(collectives::connect),
        disconnect: Some(collectives::disconnect),
        direct_modex: Some(modex::direct_modex),
        group: Some(groups::group),
        publish: Some(names::publish),
        lookup: Some(names::lookup),
        unpublish: Some(names::unpublish),
        notify_event: Some(events::notify),
        register_events: Some(events::register),
        log: Some(events::log),
        query: Some(query::query),
        spawn: Some(spawn::spawn),
        ..Default::default()
    };
    Table { slots, later_slots: [0; 64] }
}
