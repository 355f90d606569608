//! The builds of libpmix that a cluster can offer to its jobs.

use crate::cluster::Cluster;

/// An entry of `PMIxLibrary`. Each lies outside the loader's search path.
#[derive(Clone, Copy, Debug)]
pub enum Libpmix {
    /// conda-forge's build of this version.
    Conda(&'static str),
    /// The suite's own libpmix, wrapped by `tests/programs/libfaulty.c`, which fails on request.
    Faulty,
    /// The suite's own libpmix, wrapped by `tests/programs/librenamed.c`, which reports this version.
    Renamed(&'static str),
}

impl Libpmix {
    /// Its path under the cluster's directory.
    pub(crate) fn file(self) -> String {
        format!("{}/lib/libpmix.so.2", self.prefix())
    }

    fn prefix(self) -> String {
        match self {
            Self::Conda(version) => format!("libpmix-{version}"),
            Self::Faulty => "faulty-libpmix".into(),
            Self::Renamed(version) => format!("renamed-libpmix-{version}"),
        }
    }
}

impl Cluster {
    /// The path of a libpmix in this cluster. It is installed on first use.
    #[track_caller]
    pub fn libpmix(&self, libpmix: Libpmix) -> String {
        let path = self.dir().join(libpmix.file());
        if !path.exists() {
            match libpmix {
                Libpmix::Conda(_) => {
                    // scripts/setup-extras installs the library so that it looks for its components under /run.
                    let link = format!("ln -s {} /run/", self.extra(&libpmix.prefix()));
                    for node in self.nodes() {
                        self.on(&node, &link);
                    }
                }
                Libpmix::Faulty => self.compile_library("libfaulty", "", &path),
                Libpmix::Renamed(version) => {
                    self.compile_library("librenamed", &format!("'-DVERSION=\"{version}\"'"), &path);
                }
            }
        }
        path.display().to_string()
    }

    /// The version of the suite's own libpmix, such as `5.0.7`.
    pub fn libpmix_version(&self) -> String {
        let version = self.run("pkg-config --modversion pmix");
        version.chars().take_while(|&c| c.is_ascii_digit() || c == '.').collect()
    }

    /// The id, on its host, of the only PMIx server of a node.
    #[track_caller]
    pub fn server(&self, node: &str) -> u32 {
        let [server] = self.servers(node)[..] else { panic!("{node} does not have exactly one server") };
        server
    }

    /// The ids of a node's PMIx servers. The kernel cuts a process's name to 15 characters.
    pub fn servers(&self, node: &str) -> Vec<u32> {
        let found = self.on(node, "pgrep -x fenceline-serve || true");
        found.lines().map(|id| id.parse().unwrap()).collect()
    }
}
