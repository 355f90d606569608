//! Copies each rank's data to slurmstepd, which serves it when this process has ended with the node's last
//! task. A client waits only 2 s for its finalize, so the first copy is made at the rank's first commit.

use super::server::{Server, with_server};
use super::{info, namespace};
use crate::{channel::send, sys};
use bytes::Bytes;
use fenceline_common::{channel::Notice, step::Rank};
use std::{
    ffi::{c_char, c_void},
    hash::{DefaultHasher, Hasher},
};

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

    /// Call this when the rank has finalized or gone. `then` runs on libpmix's thread once its data is saved.
    pub(super) fn save_finally(&self, rank: Rank, then: impl FnOnce() + Send + 'static) {
        // libpmix runs its queue in order. So when the outer closure runs, an earlier first commit has been
        // saved, and when the inner one runs, so has the latest data.
        self.on_progress_thread(move |server| {
            if server.saves.lock().unwrap().get(&rank).is_some_and(Option::is_some) {
                server.save(rank);
            }
            server.on_progress_thread(move |_| {
                send(Notice::SavedAll(rank));
                then();
            });
        });
    }

    /// Sends slurmstepd the rank's data if it has changed. Before the rank's first commit, libpmix holds the
    /// request back.
    fn save(&self, rank: Rank) {
        unsafe extern "C" fn read(
            status: sys::pmix_status_t,
            data: *mut c_char,
            length: usize,
            rank: *mut c_void,
        ) {
            let rank = Rank(rank.addr() as u32);
            // SAFETY: the data is valid during the call.
            let data = unsafe { info::slice(data.cast::<u8>(), length) };
            with_server(|server| {
                let mut digest = DefaultHasher::new();
                digest.write(data);
                let digest = Some(digest.finish());
                if status == sys::PMIX_SUCCESS
                    && server.saves.lock().unwrap().insert(rank, digest) != Some(digest)
                {
                    send(Notice::Saved(rank, Bytes::copy_from_slice(data).into()));
                }
            });
        }
        let proc = namespace::proc(&self.step.namespace, rank.0);
        // SAFETY: libpmix copies the name, and the context is only a number.
        unsafe { self.libpmix.PMIx_server_dmodex_request(&proc, Some(read), rank.index() as *mut c_void) };
    }
}
