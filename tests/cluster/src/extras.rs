//! Software from outside Debian, brought into a cluster.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::cluster::Cluster;
use crate::subject::repository;

const NO_INSTALLER: i32 = 3;

impl Cluster {
    /// The path, in this cluster, of what `scripts/setup-extras NAME` installs. Without the installer
    /// that it needs, this says so and returns `None`; in CI it fails.
    pub fn extra(&self, name: &str) -> Option<String> {
        let setup = Command::new(repository().join("scripts/setup-extras"))
            .arg(name)
            .stderr(Stdio::inherit())
            .output()
            .unwrap();
        if setup.status.code() == Some(NO_INSTALLER) && std::env::var_os("CI").is_none() {
            // The test harness would swallow `eprintln!`.
            std::io::stderr().write_all(format!("NOT RUN: a test needs {name}\n").as_bytes()).unwrap();
            return None;
        }
        assert!(setup.status.success(), "cannot install {name}");
        let (source, copy) = (String::from_utf8(setup.stdout).unwrap(), self.dir().join(name));
        let copied =
            |how| Command::new("cp").args([how, "-T", source.trim()]).arg(&copy).status().unwrap().success();
        assert!(copied("-al") || copied("-a"), "cannot copy {name}");
        Some(copy.display().to_string())
    }
}
