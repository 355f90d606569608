//! One run of srun.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::Duration;

use crate::cluster::{Cluster, serial};
use crate::outcome::Outcome;
use crate::subject::is_stock;
use crate::wait::{time_since, wait_for};

/// The exit code of `timeout` when its time is up.
const TIMED_OUT: i32 = 124;

/// An srun command that has not started yet.
#[must_use]
pub struct Job<'a> {
    cluster: &'a Cluster,
    user: String,
    seconds: u32,
    environment: Vec<String>,
    launcher: Vec<String>,
    arguments: Vec<String>,
}

impl<'a> Job<'a> {
    pub(crate) fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            user: "nobody".into(),
            seconds: 60,
            environment: Vec::new(),
            launcher: Vec::new(),
            arguments: Vec::new(),
        }
    }

    pub fn arg(mut self, argument: &str) -> Self {
        self.arguments.push(argument.into());
        self
    }

    /// Adds arguments, split at white space.
    pub fn args(self, arguments: &str) -> Self {
        arguments.split_whitespace().fold(self, Self::arg)
    }

    /// Adds a program from `tests/programs/` (see [`Cluster::program`]) and its arguments.
    pub fn program(self, name: &str, arguments: &str) -> Self {
        let path = self.cluster.program(name);
        self.arg(&path).args(arguments)
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push(format!("{name}={value}"));
        self
    }

    /// Runs as `alice` or `bob` instead of `nobody`.
    pub fn user(mut self, user: &str) -> Self {
        self.user = user.into();
        self
    }

    /// How long srun may take before the test fails; a minute by default.
    pub fn limit(mut self, seconds: u32) -> Self {
        self.seconds = seconds;
        self
    }

    /// Runs as a step in an allocation that `salloc OPTIONS` makes.
    pub fn within(mut self, options: &str) -> Self {
        let salloc = format!("salloc --quiet {options}");
        self.launcher = salloc.split_whitespace().map(Into::into).collect();
        self
    }

    #[track_caller]
    pub fn run(self) -> Outcome {
        self.spawn().wait()
    }

    /// Starts srun and returns at once.
    pub fn spawn(self) -> Running {
        let files = self.cluster.work().join(format!("srun-{}", serial()));
        let witness = self.cluster.program("witness.sh");
        let child = (self.cluster.script())
            .args(["as", &self.user, "env"])
            .arg(format!("SLURM_TASK_PROLOG={witness}"))
            .arg(format!("SLURM_TEST_WITNESS={}.witness", files.display()))
            .args(&self.environment)
            .args(["timeout", "--kill-after=5", &self.seconds.to_string()])
            .args(&self.launcher)
            .args(["srun", "--mpi=pmix"])
            .args(&self.arguments)
            .stdout(File::create(files.with_extension("out")).unwrap())
            .stderr(File::create(files.with_extension("err")).unwrap())
            .spawn()
            .unwrap();
        let words = [self.environment, self.launcher, vec!["srun".into()], self.arguments];
        Running { child, files, command: words.concat().join(" ") }
    }
}

/// An srun that has started.
#[must_use]
pub struct Running {
    child: Child,
    files: PathBuf,
    command: String,
}

impl Running {
    /// Waits until `count` lines of srun's output contain `text`, and returns them.
    #[track_caller]
    pub fn wait_for_lines(&self, count: usize, text: &str) -> Vec<String> {
        wait_for(|| {
            let (stdout, stderr) = (self.read("out"), self.read("err"));
            let lines = stdout.lines().filter(|line| line.contains(text));
            let lines: Vec<_> = lines.map(String::from).collect();
            if lines.len() < count {
                return Err(format!("fewer than {count} lines say {text:?}:\n{stdout}{stderr}"));
            }
            Ok(lines)
        })
    }

    /// Waits for Fenceline's first line on srun's stderr.
    #[track_caller]
    pub fn wait_for_report(&self) -> String {
        wait_for(|| {
            let stderr = self.stderr();
            let report = stderr.lines().find(|line| line.contains("fenceline: "));
            report.map(String::from).ok_or(format!("Fenceline has said nothing:\n{stderr}"))
        })
    }

    /// Waits for Fenceline's first line, which must be on srun's stderr within `limit` of a fault.
    ///
    /// `fault_time` is when the fault happened, as `date +%s.%N` prints it. All hosts of a cluster share a clock.
    #[track_caller]
    pub fn assert_reported_within(&self, limit: Duration, fault_time: &str) {
        let report = self.wait_for_report();
        let delay = time_since(fault_time);
        eprintln!("measured: {delay:.2?} from the fault to the line, for {}", self.command);
        assert!(delay < limit, "the line came {delay:?} after the fault: {report}\n$ {}", self.command);
    }

    /// What srun has printed on stderr so far.
    pub fn stderr(&self) -> String {
        self.read("err")
    }

    /// Waits for srun, which must end within its limit and through the plugin under test.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        let status = self.child.wait().unwrap();
        let outcome = Outcome {
            code: status.code().expect("scripts/cluster was killed"),
            stdout: self.read("out"),
            stderr: self.read("err"),
            command: self.command.clone(),
        };
        assert_ne!(outcome.code, TIMED_OUT, "srun hung{outcome}");
        self.assert_served(&outcome);
        outcome
    }

    /// Slurm silently falls back to its own plugin, so a task prolog, `witness.sh`, records which plugin served
    /// each task.
    #[track_caller]
    fn assert_served(&self, outcome: &Outcome) {
        let witnesses = self.read("witness");
        if is_stock() {
            assert!(!witnesses.contains("fenceline"), "stock did not serve this job{outcome}");
        } else if witnesses.is_empty() {
            assert!(!outcome.reports().is_empty(), "no task started, and Fenceline did not say why{outcome}");
        } else {
            assert!(!witnesses.contains("other"), "Fenceline did not serve this job{outcome}");
        }
    }

    fn read(&self, extension: &str) -> String {
        read_lossy(&self.files.with_extension(extension))
    }
}

fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
