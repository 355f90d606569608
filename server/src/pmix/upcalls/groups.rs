//! Group construction and destruction.

use crate::pmix::buffer::{Unpacked, pack_entries};
use crate::pmix::info::{self, Directives, Infos, Value};
use crate::pmix::server::{Server, with_server};
use crate::pmix::tickets::Callback;
use crate::pmix::workarounds::relative_ranks;
use crate::{channel::send, sys};
use bytes::Bytes;
use fenceline_common::step::{Failure, Kind};
use fenceline_common::{Collective, Request, channel::Notice};
use std::ffi::{CStr, c_char, c_void};

const KNOWN: &[&CStr] = &[
    sys::PMIX_GROUP_ASSIGN_CONTEXT_ID,
    sys::PMIX_GROUP_INFO,
    sys::PMIX_GROUP_ENDPT_DATA,
    sys::PMIX_GROUP_LOCAL_ONLY,
    sys::PMIX_EMBED_BARRIER,
];
/// Directives that add members which only some of the callers name. They are refused even when optional, because
/// ignoring them would make another group than was asked for.
const JOINING_LATER: [&CStr; 2] = [c"pmix.grp.add", c"pmix.grp.btstrp"];
const GROUP_INFO_ARRAY: &CStr = c"pmix.grp.infoarray";

pub unsafe extern "C" fn group(
    operation: sys::pmix_group_operation_t,
    name: *mut c_char,
    procs: *const sys::pmix_proc_t,
    proc_count: usize,
    info: *const sys::pmix_info_t,
    info_count: usize,
    callback: sys::pmix_info_cbfunc_t,
    context: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (name, procs, directives) =
            unsafe { (info::c_str(name), info::slice(procs, proc_count), Directives::new(info, info_count)) };
        let name = String::from_utf8(name.to_bytes().into())
            .unwrap_or_else(|_| name.to_bytes().escape_ascii().to_string());
        let kind = match operation {
            sys::PMIX_GROUP_CONSTRUCT => Kind::Construct(name.into()),
            sys::PMIX_GROUP_DESTRUCT => Kind::Destruct(name.into()),
            _ => return sys::PMIX_ERR_NOT_SUPPORTED,
        };
        if let Some(warning) = server.clients.version_mismatch() {
            send(Notice::Warning(warning.clone()));
        }
        let (mut call, _) = server.collective(kind, procs, directives, KNOWN);
        if JOINING_LATER.iter().any(|key| directives.get(key).is_some()) {
            call.refusal = Some(Failure::Unsupported);
        }
        if operation == sys::PMIX_GROUP_CONSTRUCT {
            // libpmix files members' information under the context id, and drops it without one.
            call.wants_context_id = directives.flag(sys::PMIX_GROUP_ASSIGN_CONTEXT_ID)
                || directives.get(sys::PMIX_GROUP_INFO).is_some();
            call.data = server.member_data(&call, directives).into();
        } else if directives.flag(sys::PMIX_GROUP_LOCAL_ONLY) && server.tickets.holds(context) {
            // libpmix 4.2.3 to 5.0.11 make this upcall twice, and only the first may be answered.
            return sys::PMIX_SUCCESS;
        }
        server.request(Callback::Group(callback, procs.to_vec()), context, Request::Collective(call))
    })
}

impl Server {
    /// libpmix 4 and 5 hand over a group's data as one packed object; later ones as an entry for each rank.
    fn packs_group_data(&self) -> bool {
        self.libpmix.version.major() <= 5
    }

    fn member_data(&self, call: &Collective, directives: Directives<'_>) -> Bytes {
        if self.packs_group_data() {
            let mut data = directives
                .get(sys::PMIX_GROUP_ENDPT_DATA)
                .and_then(|entry| entry.bytes())
                .unwrap_or_default();
            if !relative_ranks::can_share_data(self, &call.procs) {
                data = relative_ranks::without_rank_data(self, data);
            }
            return Bytes::copy_from_slice(data);
        }
        let shared = [sys::PMIX_GROUP_INFO, GROUP_INFO_ARRAY, sys::PMIX_PROC_DATA];
        let is_shared =
            |entry: &info::Entry<'_>| shared.contains(&entry.key()) || packed_data(*entry).is_some();
        pack_entries(self.libpmix, directives.iter().filter(is_shared)).unwrap_or_default()
    }

    /// What libpmix wants back from a construction.
    pub fn group_results(
        &self,
        members: Vec<sys::pmix_proc_t>,
        data: &[u8],
        context_id: Option<u64>,
    ) -> Infos {
        let mut results =
            Infos::default().with(sys::PMIX_GROUP_MEMBERSHIP, Value::Procs(self.expand_wildcards(members)));
        if let Some(id) = context_id {
            results.add(sys::PMIX_GROUP_CONTEXT_ID, Value::Size(id as usize));
        }
        if data.is_empty() {
            return results;
        } else if self.packs_group_data() {
            return results.with(sys::PMIX_GROUP_ENDPT_DATA, Value::OwnedByLibpmix(data.into()));
        }
        let unpacked = Unpacked::new(self.libpmix, data);
        let mut endpoints = Infos::default();
        let mut packed = Vec::new();
        for entry in unpacked.directives().iter() {
            match packed_data(entry) {
                Some(bytes) => packed.extend_from_slice(bytes),
                None if entry.key() == sys::PMIX_PROC_DATA => {
                    endpoints.borrow(sys::PMIX_GROUP_ENDPT_DATA, entry)
                }
                None => results.borrow(entry.key(), entry),
            }
        }
        if !packed.is_empty() {
            results.add(sys::PMIX_GROUP_ENDPT_DATA, Value::OwnedByLibpmix(packed));
        }
        if !endpoints.entries().is_empty() {
            // SAFETY: the entries' values live in the results, which libpmix is done with later.
            self.register_soon(endpoints, |info, count, done, context| unsafe {
                self.libpmix.PMIx_server_register_resources(info, count, done, context)
            });
        }
        results.hold(unpacked);
        results
    }

    /// Replaces this step's wildcard by its ranks, because clients number a group's members by their places in
    /// the list.
    fn expand_wildcards(&self, members: Vec<sys::pmix_proc_t>) -> Vec<sys::pmix_proc_t> {
        let is_whole_step = |proc: &sys::pmix_proc_t| {
            proc.rank == sys::RANK_WILDCARD
                && info::text_in(&proc.nspace).to_bytes() == self.step.namespace.as_bytes()
        };
        let ranks = |proc: &sys::pmix_proc_t| {
            if is_whole_step(proc) { 0..=self.step.layout.size() - 1 } else { proc.rank..=proc.rank }
        };
        members.iter().flat_map(|proc| ranks(proc).map(|rank| sys::pmix_proc_t { rank, ..*proc })).collect()
    }
}

/// Members' data in the packed form of libpmix 4 and 5. An unknown release may use this form or the later one,
/// so both are passed on.
fn packed_data(entry: info::Entry<'_>) -> Option<&[u8]> {
    entry.bytes().filter(|_| entry.key() == sys::PMIX_GROUP_ENDPT_DATA)
}
