//! Software from outside Debian, brought into a cluster.

use std::process::Command;

use crate::cluster::Cluster;
use crate::subject::repository;

impl Cluster {
    /// The path, in this cluster, of what `scripts/setup-extras NAME` installs: `NAME` in [`Cluster::dir`].
    /// The test fails if it cannot be installed.
    #[track_caller]
    pub fn extra(&self, name: &str) -> String {
        let copy = self.dir().join(name);
        if !copy.exists() {
            let setup = Command::new(repository().join("scripts/setup-extras")).arg(name).output().unwrap();
            let complaint = String::from_utf8_lossy(&setup.stderr);
            assert!(setup.status.success(), "cannot install {name}:\n{complaint}");
            let source = String::from_utf8(setup.stdout).unwrap();
            let copied = |how| {
                let copying = Command::new("cp").args([how, "-T", source.trim()]).arg(&copy).output();
                copying.unwrap().status.success()
            };
            assert!(copied("-al") || copied("-a"), "cannot copy {name}");
        }
        copy.display().to_string()
    }
}
