//! One throw-away cluster, on top of `scripts/cluster`.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, thread};

use crate::job::Job;
use crate::libpmix::Libpmix;
use crate::outcome::Outcome;
use crate::subject::{Suite, is_stock, repository, variable};

/// The configuration of a cluster that has not started yet.
#[must_use]
pub struct Builder {
    nodes: usize,
    plugin: Option<PathBuf>,
    package: Option<PathBuf>,
    variables: BTreeMap<&'static str, String>,
    files: Vec<(String, String)>,
    libraries: Vec<Libpmix>,
}

impl Builder {
    /// Adds a line to slurm.conf, in place of the default for its key.
    pub fn slurm_conf(self, line: &str) -> Self {
        self.append("SLURM_EXTRA", line, '\n')
    }

    pub fn mpi_conf(self, line: &str) -> Self {
        self.append("MPI_CONF", line, '\n')
    }

    /// Adds an entry to `PMIxLibrary` in mpi.conf.
    pub fn libpmix(mut self, libpmix: Libpmix) -> Self {
        self.libraries.push(libpmix);
        self
    }

    /// Adds options to the NodeName line.
    pub fn node_options(self, options: &str) -> Self {
        self.append("NODE_EXTRA", options, ' ')
    }

    pub fn cpus(mut self, cpus: usize) -> Self {
        self.variables.insert("CPUS", cpus.to_string());
        self
    }

    /// Confines jobs with cgroups and gives each its own /tmp. It works only inside `scripts/guest`.
    pub fn cgroups(mut self) -> Self {
        self.variables.insert("CGROUPS", "1".into());
        self
    }

    /// Puts munge's socket in /run/munge on every host, where libpmix looks for it.
    pub fn munge_at_default_path(mut self) -> Self {
        self.variables.insert("MUNGE_DEFAULT", "1".into());
        self
    }

    /// Puts a file such as topology.conf beside slurm.conf.
    pub fn conf_file(mut self, name: &str, text: &str) -> Self {
        self.files.push((name.into(), text.into()));
        self
    }

    /// Takes the plugin from this directory instead of the one that `make plugin` fills.
    pub fn plugin(mut self, directory: &Path) -> Self {
        self.plugin = Some(directory.into());
        self
    }

    /// Installs a Debian package in a throw-away copy of the root, and adds nothing to `PluginDir`.
    pub fn package(mut self, deb: &Path) -> Self {
        (self.plugin, self.package) = (None, Some(deb.into()));
        self
    }

    /// The daemons and the PMIx server overwrite what they free, so that a later use of it shows.
    /// The server inherits no variable, so this sets `PMIxEnv`, which the test then cannot use.
    pub fn scrambling_freed_memory(mut self) -> Self {
        let tunables = "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0";
        self.variables.insert("GLIBC_TUNABLES", tunables.into());
        self.mpi_conf(&format!("PMIxEnv=\"GLIBC_TUNABLES={tunables}\""))
    }

    pub fn start(mut self) -> Cluster {
        let suite = Suite::current().name();
        let root = output(Command::new(repository().join("scripts/suite-root")).arg(suite));
        if let Some(plugin) = &self.plugin {
            assert!(plugin.is_dir(), "run make plugin SUITE={suite} first");
        }

        let cluster = Cluster::reserve(self.nodes);
        if !self.libraries.is_empty() {
            let path = |libpmix: &Libpmix| cluster.dir.join(libpmix.file()).display().to_string();
            let paths: Vec<_> = self.libraries.iter().map(path).collect();
            self = self.mpi_conf(&format!("PMIxLibrary={}", paths.join(",")));
        }
        let files = std::env::temp_dir().join(format!("{}.conf", cluster.name));
        fs::create_dir(&files).unwrap();
        for (name, text) in &self.files {
            write_readable(&files.join(name), text);
        }
        let mut up = script(&cluster.name);
        if let Some(deb) = &self.package {
            let plain = up;
            up = Command::new(repository().join("packaging/with-deb"));
            up.env_clear().envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
            up.envs(variable("FENCELINE_CACHE").map(|cache| ("FENCELINE_CACHE", cache)));
            up.arg(suite).arg(deb).arg(plain.get_program()).stdin(Stdio::null());
        }
        up.args(["up", &self.nodes.to_string()]).args(&self.plugin);
        up.env("ROOT", root.trim()).env("CONF_FILES", &files);
        let result = up.envs(&self.variables).output().unwrap();
        fs::remove_dir_all(files).unwrap();
        assert!(
            result.status.success(),
            "the cluster did not start:\n{}",
            String::from_utf8_lossy(&result.stderr)
        );
        for libpmix in self.libraries {
            cluster.libpmix(libpmix);
        }
        cluster
    }

    fn append(mut self, variable: &'static str, text: &str, separator: char) -> Self {
        let value = self.variables.entry(variable).or_default();
        value.push_str(text);
        value.push(separator);
        self
    }
}

/// A login host, `head`, and the nodes `n0`, `n1`, … Dropping it takes them down.
pub struct Cluster {
    name: String,
    dir: PathBuf,
    nodes: usize,
    /// A process that takes the cluster down when its input closes, which also happens if this process is killed.
    teardown: Child,
}

impl Cluster {
    pub fn start(nodes: usize) -> Self {
        Self::builder(nodes).start()
    }

    pub fn builder(nodes: usize) -> Builder {
        Builder {
            nodes,
            plugin: (!is_stock()).then(|| Suite::current().plugin()),
            package: None,
            variables: BTreeMap::new(),
            files: Vec::new(),
            libraries: Vec::new(),
        }
    }

    /// Prepares `srun --mpi=pmix OPTIONS`. The options are split at white space.
    pub fn srun(&self, options: &str) -> Job<'_> {
        Job::new(self).args(options)
    }

    /// Runs a shell command on the login host as the jobs' user. It must succeed.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        output(self.script().arg("run").args(SHELL).arg(command))
    }

    /// Runs a shell command on a host as root. It must succeed.
    #[track_caller]
    pub fn on(&self, host: &str, command: &str) -> String {
        output(self.script().args(["on", host]).args(SHELL).arg(command))
    }

    /// Runs a shell command on the login host as any user, whether it succeeds or not.
    pub fn attempt(&self, user: &str, command: &str) -> Outcome {
        let result = self.script().args(["as", user]).args(SHELL).arg(command).output().unwrap();
        Outcome {
            command: command.into(),
            code: result.status.code().expect("scripts/cluster was killed"),
            stdout: String::from_utf8_lossy(&result.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&result.stderr).into_owned(),
        }
    }

    /// Restarts slurmctld on `head`, or a node's slurmd.
    pub fn restart(&self, host: &str) {
        let (daemon, pid_file, answers) = match host {
            "head" => ("slurmctld", "slurmctld.pid".into(), "squeue"),
            node => ("slurmd", format!("{node}/slurmd.pid"), "scontrol show slurmd"),
        };
        let pid_file = self.dir().join(pid_file);
        let script = format!(
            "pid=$(cat {}); kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done
             {daemon}; until {answers}; do sleep 0.1; done",
            pid_file.display()
        );
        self.on(host, &script);
    }

    /// `scripts/cluster`, aimed at this cluster.
    pub fn script(&self) -> Command {
        script(&self.name)
    }

    pub fn nodes(&self) -> impl Iterator<Item = String> + use<> {
        (0..self.nodes).map(|index| format!("n{index}"))
    }

    /// Holds the configuration and the logs. Paths under it are the same on every host.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Where commands start. Every host sees it and every user may write to it.
    pub fn work(&self) -> PathBuf {
        self.dir.join("work")
    }

    pub fn spool(&self, node: &str) -> PathBuf {
        self.dir.join(node).join("spool")
    }

    /// What slurmd and slurmstepd have logged on a node.
    pub fn log(&self, node: &str) -> String {
        let log = fs::read(self.dir.join(node).join("slurmd.log")).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    /// Writes an executable file to the work directory, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.work().join(name);
        write_readable(&path, text);
        path.display().to_string()
    }

    fn reserve(nodes: usize) -> Self {
        let prefix = variable("CLUSTER").unwrap_or_else(|| "test".into());
        let name = format!("{prefix}-{}-{}", process::id(), serial());
        let teardown = Command::new("sh")
            .args(["-c", r#"read -r _; exec "$0" down"#])
            .arg(repository().join("scripts/cluster"))
            .env("CLUSTER", &name)
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let dir = output(script(&name).arg("dir")).trim().into();
        Self { name, dir, nodes, teardown }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            for node in self.nodes().take(8) {
                let log = self.log(&node);
                let lines: Vec<_> = log.lines().collect();
                let tail = &lines[lines.len().saturating_sub(12)..];
                eprintln!("--- the end of {node}'s log\n{}", tail.join("\n"));
            }
        }
        // `wait` closes the teardown's input first.
        let down = self.teardown.wait().is_ok_and(|status| status.success());
        assert!(down || thread::panicking(), "{} is still up", self.name);
    }
}

const SHELL: [&str; 5] = ["timeout", "--kill-after=5", "120", "sh", "-ec"];

/// A number that no other caller in this process gets.
pub(crate) fn serial() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The caller's environment stays out, so that its Slurm, PMIx and Python settings change no test.
fn script(name: &str) -> Command {
    let mut command = Command::new(repository().join("scripts/cluster"));
    command.env_clear().env("CLUSTER", name);
    command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command.env("HOME", "/root");
    command.stdin(Stdio::null());
    command
}

fn write_readable(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

#[track_caller]
fn output(command: &mut Command) -> String {
    let result = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&result.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&result.stderr);
    assert!(result.status.success(), "{command:?}: {}\n{stdout}{stderr}", result.status);
    stdout
}
