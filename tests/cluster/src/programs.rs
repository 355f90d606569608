//! Brings the rank programs of `tests/programs/` into a cluster.

use std::fs;

use crate::cluster::Cluster;
use crate::subject::repository;

const CFLAGS: &str = "-O1 -g -Wall -Wextra -Werror -D_GNU_SOURCE -pthread";

impl Cluster {
    /// The path, in this cluster, of a program from `tests/programs/`.
    ///
    /// A name with an extension is a script. Any other is compiled from `NAME.c` on first use,
    /// against the cluster's own libraries: MPI if the name starts with `mpi_`, otherwise PMIx.
    pub fn program(&self, name: &str) -> String {
        let programs = self.dir().join("programs");
        if !programs.exists() {
            let sources = repository().join("tests/programs");
            fs::create_dir(&programs).unwrap();
            for source in fs::read_dir(sources).unwrap().map(Result::unwrap) {
                if source.path().is_file() {
                    fs::copy(source.path(), programs.join(source.file_name())).unwrap();
                }
            }
            self.on("head", &format!("chmod -R 755 {}", programs.display()));
        }

        let program = programs.join(name);
        let path = program.display().to_string();
        if !program.exists() {
            // libpmix's own headers do not pass -Wextra in every version.
            let (compiler, libraries) = if name.starts_with("mpi_") {
                ("mpicc", "")
            } else {
                ("gcc", "$(pkg-config --cflags --libs pmix | sed 's/\\(^\\| \\)-I/ -isystem /g')")
            };
            self.on("head", &format!("umask 022; {compiler} {CFLAGS} -o {path} {path}.c {libraries}"));
        }
        path
    }
}
