//! Finds what a step left behind.

use crate::cluster::Cluster;
use crate::wait::wait_for;

/// The processes of an idle host, and those that the search for leftovers runs itself.
const PROCESSES: &[&str] =
    &["tini", "sleep", "munged", "slurmctld", "slurmscriptd", "slurmd", "timeout", "sh", "ps"];

/// How the names of slurmd's own files start, and that of Fenceline's topology cache.
const SPOOL_FILES: &[&str] = &["cred_state", "conf-cache", "hwloc_topo", "fenceline."];

impl Cluster {
    /// Waits until no host has a process, socket, file or directory that belongs to a step.
    #[track_caller]
    pub fn assert_clean(&self) {
        for host in self.nodes().chain(["head".into()]) {
            wait_for(|| match &self.leftovers(&host)[..] {
                [] => Ok(()),
                left => Err(format!("{host} still has {left:?}")),
            });
        }
    }

    fn leftovers(&self, host: &str) -> Vec<String> {
        let processes = self.on(host, "ps -e -o user:16= -o comm=");
        let processes = processes.lines().filter(|line| {
            let (user, name) = line.split_once(' ').unwrap_or_default();
            let name = name.trim();
            user != "root" || !PROCESSES.contains(&name)
        });
        let spool = self.on(host, &format!("ls -A {}", self.spool(host).display()));
        let spool = spool.lines().filter(|name| !SPOOL_FILES.iter().any(|kept| name.starts_with(kept)));
        let scratch = self.on(host, "find /tmp /dev/shm -ignore_readdir_race -mindepth 1 -maxdepth 1");
        processes.chain(spool).chain(scratch.lines()).map(String::from).collect()
    }
}
