//! The two places where a step makes its files.

use super::findings::Findings;
use crate::slurm::conf::Conf;
use fenceline::step::{Settings, StepId, hostlist};
use fenceline::transport::socket_name;
use nix::sys::statvfs::{FsFlags, statvfs};
use std::os::unix::fs::MetadataExt;
use std::{fs, io::ErrorKind, path::Path};

/// The size of `sockaddr_un`'s `sun_path`, less the final NUL.
const LONGEST_SOCKET_PATH: usize = 107;
/// Slurm's largest job id, and its default limit on a job's steps.
const LARGEST_STEP: (u32, StepId) = (0x3ff_ffff, StepId(40_000));
/// libpmix keeps a step's data in files of several MiB each.
const LEAST_ROOM: u64 = 64 << 20;

pub fn examine(conf: &Conf, settings: &Settings, node: &str, host: &str, findings: &mut Findings) {
    let expand = |path: &str| path.replace("%n", node).replace("%h", host);
    let spool = expand(conf.value("SlurmdSpoolDir").unwrap_or("/var/spool/slurmd"));
    let spool = Path::new(&spool);
    if !spool.exists() && !is_listed(conf, node) {
        return findings
            .ok("directories", format!("not examined: {node} is not a compute node (see --node)"));
    }
    examine_one("spool", spool, "SlurmdSpoolDir", findings);
    let socket = spool.join(socket_name(LARGEST_STEP.0, LARGEST_STEP.1));
    if socket.as_os_str().len() > LONGEST_SOCKET_PATH {
        let text = format!("{} would pass a socket's limit of {LONGEST_SOCKET_PATH} bytes", socket.display());
        findings.fault("spool", text, "choose a shorter SlurmdSpoolDir");
    }
    match &settings.scratch_base {
        Some(base) if settings.scratch_base_from_job => {
            examine_one("scratch", base, "SLURM_PMIX_TMPDIR", findings)
        }
        Some(base) => examine_one("scratch", base, "PMIxCliTmpDirBase", findings),
        None => {
            examine_one("scratch", expand(conf.value("TmpFS").unwrap_or("/tmp")).as_ref(), "TmpFS", findings)
        }
    }
}

fn is_listed(conf: &Conf, node: &str) -> bool {
    let lists = conf.entries.iter().filter(|entry| entry.key.eq_ignore_ascii_case("NodeName"));
    lists.filter_map(|entry| hostlist::expand(&entry.value)).flatten().any(|name| name == node)
}

fn examine_one(topic: &'static str, directory: &Path, key: &str, findings: &mut Findings) {
    match trouble(directory) {
        None => findings.ok(topic, format!("{} ({key})", directory.display())),
        Some((text, remedy)) => {
            findings.fault(
                topic,
                format!("{} {text}", directory.display()),
                format!("{remedy}, or change {key}"),
            );
        }
    }
}

/// What is wrong, and its remedy.
fn trouble(directory: &Path) -> Option<(String, String)> {
    let closed =
        |path: &&Path| fs::metadata(path).is_ok_and(|about| about.is_dir() && about.mode() & 0o011 == 0);
    if let Some(closed) = directory.ancestors().find(closed) {
        return Some(("is out of the ranks' reach".into(), format!("run chmod a+x {}", closed.display())));
    }
    let (text, remedy) = match statvfs(directory).map_err(std::io::Error::from) {
        Err(error) if error.kind() == ErrorKind::NotFound => ("does not exist".into(), "create it"),
        Err(error) => (format!("cannot be examined: {error}"), "mend the path"),
        Ok(_) if !directory.is_dir() => ("is not a directory".into(), "replace it with one"),
        Ok(system) if system.flags().contains(FsFlags::ST_RDONLY) => {
            ("is on a read-only file system".into(), "mount it for writing")
        }
        // A file system without a size limit reports zero blocks.
        Ok(system)
            if system.blocks() > 0
                && system.blocks_free().saturating_mul(system.fragment_size()) < LEAST_ROOM =>
        {
            (format!("has less than {} MiB free", LEAST_ROOM >> 20), "make room")
        }
        Ok(_) => return None,
    };
    Some((text, remedy.into()))
}
