//! Tries each libpmix that the site offers, with the program that would load it for a job.

use super::findings::Findings;
use anyhow::{Context, Result, bail};
use fenceline::step::{Settings, text::one_line};
use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const TOPIC: &str = "libpmix";
const NOBODY: u32 = 65534;
const TRIAL_TIME: Duration = Duration::from_secs(30);

/// What `fenceline-server try` prints.
struct Trial {
    version: String,
    is_seen: bool,
    knows_owners: bool,
    file: String,
}

/// `directory` holds the plugin.
pub fn examine(directory: &Path, settings: &Settings, findings: &mut Findings) {
    for program in ["fenceline-server", "fenceline-topology"].map(|name| directory.join(name)) {
        if !program.is_file() {
            let text = format!("{} is missing", program.display());
            return findings.fault("server", text, "install all of Fenceline again, from one release");
        }
    }
    let listed = settings.libraries.iter().map(|path| Some(path.as_path()));
    let mut knows_owners = true;
    for (place, library) in listed.chain(settings.libraries.is_empty().then_some(None)).enumerate() {
        match try_library(directory, library, settings) {
            Ok(trial) => {
                knows_owners &= trial.knows_owners;
                report(&trial, place == 0, findings);
            }
            Err(error) => findings.fault(
                TOPIC,
                format!("{}{error:#}", library.map(|path| format!("{}: ", path.display())).unwrap_or_default()),
                "install libpmix on every compute node (Debian: libpmix2; Red Hat: pmix), where all users can \
                read it, and name it with PMIxLibrary in mpi.conf",
            ),
        }
    }
    if !knows_owners {
        let text = "the kernel does not tell who owns a connection, so a user who reads a step's environment can join it";
        findings.warn("server", text, "load the tcp_diag module");
    }
    if !fs::read_to_string("/proc/sys/user/max_net_namespaces").is_ok_and(|most| most.trim() != "0") {
        let text =
            "the kernel makes no network namespaces, so other users of a node can reach libpmix's own port";
        findings.warn(
            "server",
            text,
            "raise the sysctl user.max_net_namespaces to at least one for each step",
        );
    }
}

fn report(trial: &Trial, is_default: bool, findings: &mut Findings) {
    let role =
        if is_default { "the default".into() } else { format!("SLURM_PMIX_LIBRARY={}", trial.version) };
    let text = format!("version {}, from {} ({role})", trial.version, trial.file);
    if trial.is_seen {
        findings.ok(TOPIC, text);
    } else {
        let text =
            format!("{text}, starts, but this Fenceline has not seen it and works around none of its bugs");
        findings.warn(TOPIC, text, "run fenceline check with it, and see docs/versions.md");
    }
}

fn try_library(directory: &Path, library: Option<&Path>, settings: &Settings) -> Result<Trial> {
    let scratch = tempfile::tempdir().context("cannot make a temporary directory")?;
    let server = directory.join("fenceline-server");
    let mut command = Command::new(&server);
    command.arg("try").args(library).envs(settings.site_env.iter().cloned()).current_dir(&scratch);
    // The trial runs as an ordinary user, as a job's server does, so it also shows that users can read the file.
    if nix::unistd::geteuid().is_root() {
        chown(&scratch, Some(NOBODY), Some(NOBODY))?;
        command.uid(NOBODY).gid(NOBODY);
    }
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("an ordinary user cannot run {}", server.display()))?;
    let deadline = Instant::now() + TRIAL_TIME;
    while child.try_wait()?.is_none() {
        if Instant::now() > deadline {
            child.kill()?;
            bail!("its server does not start within {} s", TRIAL_TIME.as_secs());
        }
        thread::sleep(Duration::from_millis(5));
    }
    let output = child.wait_with_output()?;
    let (printed, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    match printed.lines().last().unwrap_or_default().splitn(4, ' ').collect::<Vec<_>>()[..] {
        [version, seen, owners, file] if output.status.success() => Ok(Trial {
            version: version.into(),
            is_seen: seen == "seen",
            knows_owners: owners == "owners",
            file: file.into(),
        }),
        _ => {
            bail!("{}", errors.lines().last().map_or(output.status.to_string(), |line| one_line(line, 1000)))
        }
    }
}
