//! A task that connects as a tool has its rank's name. When that connection closes, even after a finalize, libpmix's
//! `lost_connection` drops the rank from the collectives that its node is gathering, although the task may be about
//! to start its MPI program. So libpmix's end of such a connection is left open.
//!
//! Versions: 4.2.0 to 7.0.0.
//! Test: `tools::a_task_connects_as_a_tool`.

use crate::version::Version;
use std::{collections::VecDeque, net::TcpStream, sync::Arc};

/// With one for each rank, this many more are kept. Each costs the server two descriptors.
const SPARE: usize = 8;

pub struct ToolConnections {
    kept: VecDeque<Arc<TcpStream>>,
    most: usize,
}

impl ToolConnections {
    pub fn new(version: Version, local_ranks: usize) -> Self {
        let is_needed = version.is_among(Version(4, 2, 0), Version(7, 0, 0));
        Self { kept: VecDeque::new(), most: if is_needed { local_ranks + SPARE } else { 0 } }
    }

    pub fn keep_open(&mut self, upstream: Arc<TcpStream>) {
        self.kept.push_back(upstream);
        if self.kept.len() > self.most {
            self.kept.pop_front();
        }
    }
}
