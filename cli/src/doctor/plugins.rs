//! Which plugin each `--mpi` name leads to. Slurm tries the directories of `PluginDir` in turn, and
//! passes in silence over a file that does not load or was built for another version.

use super::findings::Findings;
use crate::slurm::{Libslurm, Version, conf::Conf};
use fenceline::ffi::abi::FENCELINE_ABI;
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL, RTLD_NOW};
use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::{env, mem::ManuallyDrop};

const OUR_TYPE: &str = "mpi/pmix_rs";
const RESTART: &str = "then restart slurmctld and slurmd";

pub struct Plugin {
    file: PathBuf,
    pub library: ManuallyDrop<Library>,
    pub kind: String,
    pub built_for: Version,
}

pub fn directories(conf: &Conf, libslurm: &Libslurm) -> Vec<PathBuf> {
    conf.value("PluginDir")
        .map_or_else(|| vec![libslurm.directory.clone()], |list| env::split_paths(list).collect())
}

/// Returns the files of our glue that Slurm would load.
pub fn examine(conf: &Conf, findings: &mut Findings) -> Vec<PathBuf> {
    let (libslurm, version) = match (Libslurm::open(), Version::installed()) {
        (Ok(libslurm), Some(version)) => (libslurm, version),
        (Err(error), _) => {
            findings.fault("slurm", format!("{error:#}"), "put Slurm's programs on PATH");
            return Vec::new();
        }
        (_, None) => {
            findings.fault("slurm", "srun -V gives no version", "run it, and mend what it says");
            return Vec::new();
        }
    };
    findings.ok(
        "slurm",
        format!("version {version}; MpiDefault is {}", conf.value("MpiDefault").unwrap_or("none")),
    );

    let directories = directories(conf, &libslurm);
    examine_directories(&directories, &libslurm.directory, findings);

    let mut passed_over = Vec::new();
    let trial = resolve("pmix_rs", &directories, version, &mut passed_over, findings);
    let default = resolve("pmix", &directories, version, &mut passed_over, findings);
    let home = our_directory();
    let setting = |ours: &Path| {
        let others = directories.iter().filter(|directory| **directory != home && *directory != ours);
        let list: Vec<_> =
            [ours].into_iter().chain(others.map(PathBuf::as_path)).map(Path::to_string_lossy).collect();
        format!("set PluginDir={} in slurm.conf, {RESTART}", list.join(":"))
    };
    let remedy =
        |ours| if passed_over.is_empty() { setting(ours) } else { "mend the plugin, as above".into() };
    let with_link = Some(home.join("default")).filter(|directory| directory.is_dir()).unwrap_or(home.clone());

    match &trial {
        Some(plugin) => findings.ok("--mpi=pmix_rs", plugin.describe()),
        None => findings.fault("--mpi=pmix_rs", "no plugin in PluginDir loads", remedy(&home)),
    }
    match &default {
        Some(plugin) if plugin.kind == OUR_TYPE => findings.ok("--mpi=pmix", plugin.describe()),
        Some(plugin) => findings.warn("--mpi=pmix", plugin.describe(), remedy(&with_link)),
        None => findings.warn("--mpi=pmix", "no plugin in PluginDir loads", remedy(&with_link)),
    }
    let mut ours: Vec<_> = trial.iter().chain(&default).filter(|plugin| plugin.kind == OUR_TYPE).collect();
    ours.dedup_by_key(|plugin| &plugin.file);
    for glue in &ours {
        examine_library(&glue.file.with_file_name("libfenceline.so"), findings);
    }
    ours.into_iter().map(|glue| glue.file.clone()).collect()
}

/// This program is installed beside the plugin.
pub fn our_directory() -> PathBuf {
    env::current_exe().ok().and_then(|program| Some(program.parent()?.into())).unwrap_or_default()
}

fn examine_directories(directories: &[PathBuf], slurms_own: &Path, findings: &mut Findings) {
    for directory in directories.iter().filter(|directory| !directory.is_dir()) {
        let text = format!("\"{}\" is not a directory, so Slurm rejects slurm.conf", directory.display());
        findings.fault(
            "PluginDir",
            text,
            "install its plugins on this host too, or take it out of PluginDir",
        );
    }
    let has_slurms_plugins = |directory: &PathBuf| directory.join("select_cons_tres.so").exists();
    if !directories.iter().any(has_slurms_plugins) {
        let remedy = format!("add :{} to its end", slurms_own.display());
        findings.fault("PluginDir", "it lacks the directory of Slurm's own plugins", remedy);
    }
}

/// Finds the plugin that Slurm would load for `--mpi=NAME`. `passed_over` lists the unusable files that have been
/// reported, so that one which serves two names is reported once.
fn resolve(
    name: &str,
    directories: &[PathBuf],
    slurm: Version,
    passed_over: &mut Vec<PathBuf>,
    findings: &mut Findings,
) -> Option<Plugin> {
    let files = directories
        .iter()
        .filter_map(|directory| directory.join(format!("mpi_{name}.so")).canonicalize().ok());
    for file in files {
        let problem = match Plugin::load(&file) {
            Ok(plugin) if plugin.built_for == slurm => return Some(plugin),
            Ok(plugin) => format!("{} was built for Slurm {}, not {slurm}", file.display(), plugin.built_for),
            Err(error) => format!("{} does not load ({error})", file.display()),
        };
        if !passed_over.contains(&file) {
            let remedy = if file.ends_with("mpi_pmix_rs.so") {
                format!(
                    "install the package for Slurm {slurm}, or run fenceline-rebuild-glue SLURM_SOURCE; {RESTART}"
                )
            } else {
                format!("install that plugin from Slurm {slurm}, or remove it")
            };
            findings.fault("plugin", format!("{problem}, so Slurm passes over it"), remedy);
            passed_over.push(file);
        }
    }
    None
}

impl Plugin {
    pub fn load(file: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: srun opens the same file in the same way, and Slurm fixes the two symbols' types.
        unsafe {
            let library = ManuallyDrop::new(Library::open(Some(file), RTLD_LAZY)?);
            let kind =
                CStr::from_ptr(*library.get::<*const c_char>(b"plugin_type")?).to_string_lossy().into();
            let built_for = Version(**library.get::<*const u32>(b"plugin_version")?);
            Ok(Self { file: file.into(), library, kind, built_for })
        }
    }

    fn describe(&self) -> String {
        let whose =
            if self.kind == OUR_TYPE { "Fenceline".into() } else { format!("Slurm's own {}", self.kind) };
        format!("{whose}, from {}", self.file.display())
    }
}

fn examine_library(file: &Path, findings: &mut Findings) {
    const REMEDY: &str = "install all of Fenceline again, from one release";
    // SAFETY: the glue opens it in the same way, and `fenceline.h` gives the function's type.
    let abi = unsafe {
        Library::open(Some(file), RTLD_NOW | RTLD_LOCAL)
            .map(ManuallyDrop::new)
            .and_then(|library| Ok(library.get::<extern "C" fn() -> u32>(b"fenceline_abi")?()))
    };
    match abi {
        Ok(FENCELINE_ABI) => findings.ok("library", file.display()),
        Ok(other) => {
            findings.fault(
                "library",
                format!("{} has ABI {other}, not {FENCELINE_ABI}", file.display()),
                REMEDY,
            );
        }
        Err(error) => findings.fault("library", error, REMEDY),
    }
}
