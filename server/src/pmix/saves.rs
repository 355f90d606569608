//! Copies each rank's data to slurmstepd, which serves it when this process has ended with the node's last
//! task. A client waits only 2 s for its finalize, so the first copy is made at the rank's first commit.

use super::{Server, info, namespace, sys, upcalls::with_server};
use crate::channel::tell;
use bytes::Bytes;
use fenceline_common::{channel::Notice, step::Rank};
use std::{
    collections::HashMap,
    ffi::{c_char, c_void},
    hash::{DefaultHasher, Hasher},
};

/// For each rank that has connected, a digest of its saved data, once it has committed.
pub type Saves = HashMap<Rank, Option<u64>>;

impl Server {
    /// A step of one node is over when its server is, so nothing is saved for it.
    pub(super) fn save_at_first_commit(&self, rank: Rank) {
        let mut saves = self.saves.lock().unwrap();
        if self.step.layout.nodes().len() > 1 && !saves.contains_key(&rank) {
            saves.insert(rank, None);
            drop(saves);
            self.save(rank);
        }
    }

    /// The rank's client has finalized or gone. `then` runs on libpmix's thread when its data is saved.
    pub(super) fn save_finally(&self, rank: Rank, then: impl FnOnce() + Send + 'static) {
        // libpmix works in order, so a commit that came before this has been saved by the first of these steps.
        self.on_progress_thread(move |server| {
            if server.saves.lock().unwrap().get(&rank).is_some_and(Option::is_some) {
                server.save(rank);
            }
            server.on_progress_thread(move |_| {
                tell(Notice::SavedAll(rank));
                then();
            });
        });
    }

    /// libpmix holds the request until the rank's first commit.
    fn save(&self, rank: Rank) {
        unsafe extern "C" fn read(
            status: sys::pmix_status_t,
            data: *mut c_char,
            length: usize,
            rank: *mut c_void,
        ) {
            // SAFETY: the data is valid during the call.
            let (rank, data) = (Rank(rank.addr() as u32), unsafe { info::slice(data.cast::<u8>(), length) });
            with_server(|server| {
                let mut digest = DefaultHasher::new();
                digest.write(data);
                let digest = Some(digest.finish());
                if status == sys::PMIX_SUCCESS
                    && server.saves.lock().unwrap().insert(rank, digest) != Some(digest)
                {
                    tell(Notice::Saved(rank, Bytes::copy_from_slice(data)));
                }
            });
        }
        let proc = namespace::proc(&self.step.namespace, rank.0);
        // SAFETY: libpmix copies the name, and the context is only a number.
        unsafe { self.libpmix.PMIx_server_dmodex_request(&proc, Some(read), rank.index() as *mut c_void) };
    }
}
