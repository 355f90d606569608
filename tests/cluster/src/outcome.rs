//! What srun printed and returned, and assertions about it.

use std::fmt;

/// Displays as the whole transcript, for the message of a failed assertion.
#[must_use = "assert something about the outcome"]
pub struct Outcome {
    pub command: String,
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Every one of `ranks` printed `rank N ok` once, and srun succeeded without complaint.
    #[track_caller]
    pub fn assert_ok(&self, ranks: usize) -> &Self {
        self.assert_code(0).assert_quiet().assert_ranks_ok(0..ranks)
    }

    /// Exactly these ranks, given in order, printed `rank N ok`.
    #[track_caller]
    pub fn assert_ranks_ok(&self, ranks: impl IntoIterator<Item = usize>) -> &Self {
        let mut ok: Vec<usize> = (self.stdout.lines())
            .filter_map(|line| line.strip_prefix("rank ")?.strip_suffix(" ok")?.parse().ok())
            .collect();
        ok.sort_unstable();
        assert_eq!(ok, Vec::from_iter(ranks), "the ranks that said ok{self}");
        self
    }

    #[track_caller]
    pub fn assert_code(&self, code: i32) -> &Self {
        assert_eq!(self.code, code, "srun's exit code{self}");
        self
    }

    #[track_caller]
    pub fn assert_failed(&self) -> &Self {
        assert_ne!(self.code, 0, "srun succeeded{self}");
        self
    }

    /// Nothing is on stderr, but for srun's notes that the job waited for its turn.
    #[track_caller]
    pub fn assert_quiet(&self) -> &Self {
        let queueing = ["queued and waiting for resources", "has been allocated resources"];
        let expected = |line: &str| queueing.iter().any(|note| line.ends_with(note));
        assert!(self.stderr.lines().all(expected), "stderr is not empty{self}");
        self
    }

    /// Fenceline printed nothing, though Slurm or the ranks may have.
    #[track_caller]
    pub fn assert_unreported(&self) -> &Self {
        assert!(self.reports().is_empty(), "expected no line from Fenceline{self}");
        self
    }

    /// Fenceline printed exactly one line, which has all of `fragments`.
    #[track_caller]
    pub fn assert_report(&self, fragments: &[&str]) -> &Self {
        let [report] = self.reports()[..] else {
            panic!("expected one line from Fenceline{self}");
        };
        for fragment in fragments {
            assert!(report.contains(fragment), "the report lacks {fragment:?}{self}");
        }
        self
    }

    /// One line of stdout has all of `fragments`. A run of spaces counts as one.
    #[track_caller]
    pub fn assert_line(&self, fragments: &[&str]) -> &Self {
        let mut lines = self.stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        let found = lines.any(|line| fragments.iter().all(|fragment| line.contains(fragment)));
        assert!(found, "no line has {fragments:?}{self}");
        self
    }

    /// The lines that Fenceline printed on stderr.
    pub fn reports(&self) -> Vec<&str> {
        self.stderr.lines().filter(|line| line.contains("fenceline: ")).collect()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, code, stdout, stderr } = self;
        write!(f, "\n$ {command}\n--- stdout\n{stdout}--- stderr\n{stderr}--- exit code {code}")
    }
}
