use crate::step::{App, Rank, StepId, settings::SpawnPrefix};
use serde::{Deserialize, Serialize};

// A program's options travel among its variables, where the last value counts. Open MPI and MPICH pass on no
// info key that they do not know, so their `env` key is the one way in which a user can give all of these.
/// The command that the program is to run behind, such as `apptainer exec image.sif`.
pub const PREFIX_VARIABLE: &str = "SLURM_PMIX_SPAWN_PREFIX";
/// A binding policy, as Open MPI's `bind_to` takes it.
pub const BIND_VARIABLE: &str = "SLURM_PMIX_SPAWN_BIND";
/// Whether each line of output starts with its rank.
pub const LABEL_VARIABLE: &str = "SLURM_PMIX_SPAWN_LABEL";

/// Tells a PMI client that its step was spawned.
pub const PMI_SPAWNED: &str = "PMI_SPAWNED";
/// What a PMI spawn puts for its children travels among the first program's variables, with this before each key.
pub const PMI_PRESET_PREFIX: &str = "PMI_PREPUT_";

/// Behind a launch prefix, this word is followed by the program's directory and then its own command line.
pub const END_OF_PREFIX: &str = "fenceline-spawn";

/// The value of srun's `--cpu-bind` for a policy such as `core:overload-allowed`.
pub fn cpu_bind(policy: &str) -> Option<&'static str> {
    match policy.split(':').next()?.trim().to_ascii_lowercase().as_str() {
        "none" => Some("none"),
        "hwthread" => Some("threads"),
        "core" => Some("cores"),
        "socket" | "package" => Some("sockets"),
        "numa" => Some("ldoms"),
        _ => None,
    }
}

/// One application to start. Its texts are bytes, which reach the child unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<u8>,
    /// Starts with the program's own name.
    pub argv: Vec<Vec<u8>>,
    /// `NAME=value`.
    pub environment: Vec<Vec<u8>>,
    pub directory: Vec<u8>,
    pub count: u32,
    /// Nodes to choose from, each perhaps with `:slots`. Empty for all.
    pub hosts: String,
}

impl Program {
    /// Without any launch prefix.
    fn command_line(&self) -> String {
        let end = self.argv.iter().position(|word| word == END_OF_PREFIX.as_bytes());
        let own =
            end.filter(|_| self.variable(PREFIX_VARIABLE).is_some()).and_then(|end| self.argv.get(end + 2..));
        String::from_utf8_lossy(&own.unwrap_or(&self.argv).join(&b' ')).into()
    }

    /// Adds the site's or the job's launch prefix. The last value of a variable counts.
    pub fn add_prefix(&mut self, prefix: Option<&SpawnPrefix>) {
        let Some(prefix) = prefix else { return };
        let place = if prefix.is_forced { self.environment.len() } else { 0 };
        self.environment.insert(place, format!("{PREFIX_VARIABLE}={}", prefix.text).into());
    }

    /// The last value that the program's own variables give to `name`. An empty one counts as none.
    pub fn variable(&self, name: &str) -> Option<&[u8]> {
        let pairs = self.environment.iter().rev();
        let mut values = pairs.filter_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        values.find(|value| !value.trim_ascii().is_empty())
    }
}

/// What a spawned step is told of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpawnPlan {
    pub parent_step: StepId,
    /// The spawning rank's namespace and number.
    pub parent: (String, u32),
    pub programs: Vec<Program>,
    pub oversubscribe: bool,
}

/// A step that has started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawned {
    pub step: StepId,
    pub namespace: String,
}

impl SpawnPlan {
    pub fn apps(&self) -> Vec<App> {
        let mut end = 0u32;
        let app = |program: &Program| {
            let ranks = end..end.saturating_add(program.count);
            end = ranks.end;
            App { ranks: ranks.into(), command: Some(program.command_line()) }
        };
        self.programs.iter().map(app).collect()
    }

    /// An MPI library gives its children a port, and waits there for them.
    pub fn parent_waits(&self) -> bool {
        let mut variables = self.programs.iter().flat_map(|program| &program.environment);
        variables.any(|variable| variable.starts_with(b"OMPI_PARENT_PORT=")) || !self.pmi_presets().is_empty()
    }

    pub fn pmi_presets(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let variables = self.programs.iter().take(1).flat_map(|program| &program.environment);
        let pair = |variable: &Vec<u8>| {
            let mut parts =
                variable.strip_prefix(PMI_PRESET_PREFIX.as_bytes())?.splitn(2, |&byte| byte == b'=');
            Some((parts.next()?.into(), parts.next()?.into()))
        };
        variables.filter_map(pair).collect()
    }

    /// Programs take the ranks in turn.
    pub fn program_of(&self, rank: Rank) -> Option<&Program> {
        let mut end = 0u32;
        self.programs.iter().find(|program| {
            end = end.saturating_add(program.count);
            rank.0 < end
        })
    }
}
