//! Brings the rank programs of `tests/programs/` into a cluster.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cluster::Cluster;
use crate::subject::repository;

const CFLAGS: &str = "-O1 -g -Wall -Wextra -Werror -D_GNU_SOURCE -pthread";

/// libpmix's own headers do not pass -Wextra in every version.
const PMIX_FLAGS: &str = "$(pkg-config --cflags --libs pmix | sed 's/\\(^\\| \\)-I/ -isystem /g')";

impl Cluster {
    /// The path, in this cluster, of a program from `tests/programs/`.
    ///
    /// A name with an extension is a script. Any other is compiled from `NAME.c` on first use,
    /// against the cluster's own libraries: MPI if the name starts with `mpi_`, otherwise PMIx.
    pub fn program(&self, name: &str) -> String {
        let program = self.programs().join(name);
        let path = program.display().to_string();
        if !program.exists() {
            let (compiler, libraries) =
                if name.starts_with("mpi_") { ("mpicc", "") } else { ("gcc", PMIX_FLAGS) };
            self.on("head", &format!("umask 022; {compiler} {CFLAGS} -o {path} {path}.c {libraries}"));
        }
        path
    }

    /// Compiles `NAME.c` into a shared library that depends on the cluster's own libpmix.
    pub(crate) fn compile_library(&self, name: &str, flags: &str, library: &Path) {
        let (source, library) = (self.programs().join(name), library.display());
        let compile = format!("gcc {CFLAGS} {flags} -shared -fPIC -o {library} {}.c", source.display());
        self.on(
            "head",
            &format!("umask 022; mkdir -p $(dirname {library}); {compile} -Wl,--no-as-needed {PMIX_FLAGS}"),
        );
    }

    fn programs(&self) -> PathBuf {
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
        programs
    }
}
